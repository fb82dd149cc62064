"""One node's inputs and attributes. MXNet writes each attribute as text, and leaves out those at their default."""

import math
import re
from collections.abc import Sequence

import numpy as np

from trainctl.core.wording import quoted
from trainctl.interop.mxnet.symbol import Node
from trainctl.interop.mxnet.values import Absent, Constant, Flow, Refusal, Value
from trainctl.nn.renaming import Dims

_INTEGER = re.compile(r"([+-]?\d{1,10})L?", re.ASCII)  # Python 2 wrote 3L
_TRUTHS = {"true": True, "1": True, "false": False, "0": False}
# These choose a device, a kernel or a learning rate, or repeat what the inputs show.
_WITHOUT_EFFECT = re.compile(
    r"__.*__|.*(lr|wd)_mult|ctx|ctx_group|force_mirroring|mirror_stage|profiler_scope|workspace|cudnn_(off|tune)|"
    r"num_args|is_int|(min|max)_calib_range"
)


def short_float(number: float) -> float:
    """The shortest spelling of the same float32: 1e-05 for 9.999999747378752e-06."""
    with np.errstate(over="ignore"):
        return float(str(np.float32(number)))


class Call:
    """It notes which attributes were read, so that one which no rule knows cannot pass unseen."""

    def __init__(self, node: Node, inputs: Sequence[Value], is_final: bool) -> None:
        self.op, self.name, self.inputs = node.op, node.name, inputs
        self.is_final = is_final  # it gives the model's output
        self._attributes, self._read = node.attributes, set[str]()

    def value(self, index: int = 0) -> Value:
        if index >= len(self.inputs):
            raise Refusal(f"has {len(self.inputs)} inputs, but needs more. The file is damaged.")
        return self.inputs[index]

    def flow(self, index: int = 0) -> Flow:
        if not isinstance(value := self.value(index), Flow):
            raise Refusal("works on values that do not depend on the input, as an unrolled recurrent cell does.")
        return value

    def constant(self, index: int) -> Constant:
        if isinstance(value := self.value(index), Absent):
            raise Refusal(f"needs {quoted(value.name)}, which is not among the parameters.")
        if not isinstance(value, Constant):
            raise Refusal("takes weights that the graph computes. Only stored ones can be imported.")
        return value

    def ignore(self, *keys: str) -> None:
        self._read.update(keys)

    def unread(self) -> list[str]:
        return [key for key in self._attributes if key not in self._read and not _WITHOUT_EFFECT.fullmatch(key)]

    def unsupported(self, key: str, advice: str = "") -> Refusal:
        return Refusal(f"has {key}={quoted(self._attributes.get(key, ''))}, which cannot be imported. {advice}".strip())

    def refuse(self, *keys: str) -> None:
        """Options that must be off or unset."""
        for key in keys:
            if _TRUTHS.get((self._text(key) or "false").lower(), True):
                raise self.unsupported(key)

    def _text(self, key: str, required: bool = False) -> str | None:
        self._read.add(key)
        text = self._attributes.get(key, "None")
        if text == "None" and required:
            raise Refusal(f"is missing the attribute {key}. The file is damaged.")
        return None if text == "None" else text

    def _damaged(self, key: str, wanted: str) -> Refusal:
        return Refusal(f"has {key}={quoted(self._attributes[key])}, which should be {wanted}. The file is damaged.")

    def choice(self, key: str, known: Sequence[str], required: bool = False) -> str:
        """The first that is known is the default."""
        if (text := self._text(key, required) or known[0]) not in known:
            raise self.unsupported(key, f"Supported values: {', '.join(known)}.")
        return text

    def flag(self, key: str, default: bool = False) -> bool:
        if (text := self._text(key)) is None:
            return default
        if text.lower() not in _TRUTHS:
            raise self._damaged(key, "True or False")
        return _TRUTHS[text.lower()]

    def number(self, key: str, default: float | None = None) -> float:
        """Without a default it is required."""
        text = self._text(key, default is None)
        try:
            number = float(str(default) if text is None else text)
        except ValueError:
            number = math.nan
        if math.isnan(number):
            raise self._damaged(key, "a number")
        return short_float(number)

    def integer(self, key: str, default: int | None = None) -> int:
        """Without a default it is required."""
        self._text(key, default is None)
        numbers = self.integers(key)
        if len(numbers) == 1:
            return numbers[0]
        if numbers or default is None:
            raise self._damaged(key, "a whole number")
        return default

    def bounds(self, key: str) -> tuple[int | None, ...]:
        """From (1, None), [1,None] or a single number. Empty if it is unset."""
        parts = [part.strip() for part in (self._text(key) or "").strip("()[]").split(",", 32)]
        parts = parts if parts[-1] else parts[:-1]
        found = [_INTEGER.fullmatch(part) for part in parts]
        if any(not number and part != "None" for number, part in zip(found, parts, strict=True)):
            raise self._damaged(key, "a list of whole numbers")
        return tuple(int(number[1]) if number else None for number in found)

    def integers(self, key: str) -> Dims:
        if None in (numbers := self.bounds(key)):
            raise self._damaged(key, "a list of whole numbers")
        return tuple(number or 0 for number in numbers)

    def sizes(self, key: str, count: int, default: int) -> Dims:
        """One for each axis of a window."""
        if len(numbers := self.integers(key) or (default,) * count) != count:
            raise self._damaged(key, f"a list of {count}")
        return numbers
