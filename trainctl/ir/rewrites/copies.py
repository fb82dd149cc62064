"""Operations again, on other values."""

from collections.abc import Callable, Iterable
from typing import Any

from msgspec.structs import asdict, replace

from trainctl.ir.graph import Operation, Saved, Value

RowCount = Callable[[Value], int]  # the most that a value has in a micro-batch
Substitutes = dict[Value | Saved, Value | Saved]


def reading(operation: Operation, substitutes: Substitutes, **changes: Any) -> Operation:
    """The same operation, but for the inputs that have substitutes."""

    def substituted(field: Any) -> Any:
        if isinstance(field, Value | Saved):
            return substitutes.get(field, field)
        return tuple(map(substituted, field)) if type(field) is tuple else field

    fields = {name: substituted(field) for name, field in asdict(operation).items() if name not in ("y", "saved")}
    return replace(operation, **fields | changes)


def copies(
    operations: Iterable[Operation], substitutes: Substitutes, like: Callable[[Value], Value]
) -> list[Operation]:
    """Each gives a new value, `like` its old one, which is added to the substitutes."""
    found = []
    for operation in operations:
        found.append(copy := reading(operation, substitutes, y=like(operation.y), saved=Saved()))
        substitutes |= {operation.y: copy.y, operation.saved: copy.saved}
    return found
