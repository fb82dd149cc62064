"""The rule for a model's JSON files: each field is honoured, known to be harmless, or refused by name."""

import json
from collections.abc import Collection, Mapping
from typing import Any, NoReturn, TypeVar

import msgspec

from trainctl.core.errors import ConfigError

Fields = dict[str, Any]
Allowed = Mapping[str, tuple[Any, ...]]  # by field: the only values that are implemented
_Struct = TypeVar("_Struct", bound=msgspec.Struct)


def names(text: str) -> frozenset[str]:
    return frozenset(text.split())


def renamed(fields: Fields, new_names: Mapping[str, str]) -> Fields:
    """A field that has one of the new names already is dropped: the model's own code does not read it."""
    return {new_names.get(name, name): value for name, value in fields.items() if name not in new_names.values()}


def check_fields(fields: Fields, known: Collection[str], allowed: Allowed, model: str, file: str) -> None:
    """`known` are honoured or harmless. A field that is null says nothing."""
    for name, value in fields.items():
        if value is None:
            continue
        if name in allowed:
            if value not in allowed[name]:
                only = f", but only {', '.join(map(shown, allowed[name]))} is implemented"
                refuse(model, file, name, value, only)
        elif name not in known:
            refuse(model, file, name, value, ", which is not implemented and may change the model's output")


def read_fields(
    fields: Fields, kind: type[_Struct], harmless: Collection[str], allowed: Allowed, model: str, file: str
) -> _Struct:
    """The struct's own fields are the ones that are honoured."""
    check_fields(fields, {*kind.__struct_encode_fields__, *harmless}, allowed, model, file)
    try:
        return msgspec.convert({name: value for name, value in fields.items() if value is not None}, kind)
    except msgspec.ValidationError as problem:
        raise unusable(model, file, problem) from None


def refuse(model: str, file: str, name: str, value: object, reason: str) -> NoReturn:
    name = shown(name).strip('"')
    raise ConfigError(
        f"{model} has {name}: {shown(value)} in its {file}{reason}. Choose another model; or, to run this one without "
        f"the field, give the pretrained layer `ignore_fields: [{name}]`.",
        ("model",),
    )


def unusable(model: str, file: str, problem: object) -> ConfigError:
    return ConfigError(f"{model} has a {file} that trainctl cannot use: {problem}.", ("model",))


def shown(value: object) -> str:
    return json.dumps(value)[:80]
