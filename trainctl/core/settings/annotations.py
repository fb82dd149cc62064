"""A setting's annotation, unpacked into the forms that it allows. Conversion and the JSON Schema both read these."""

import functools
import types
import typing
from typing import Annotated, Any, Literal, get_args, get_origin

import msgspec

from trainctl.core.settings.base import Choice

Kind = Literal["none", "literal", "bool", "int", "float", "str", "list", "mapping", "settings", "any"]
SCALAR_KINDS: dict[Any, Kind] = {type(None): "none", bool: "bool", int: "int", float: "float", str: "str", Any: "any"}
BOUNDS = {"ge": "at least", "gt": "above", "le": "at most", "lt": "below"}


class Form(msgspec.Struct, frozen=True):
    """One alternative of a union."""

    kind: Kind
    arguments: tuple[Any, ...] = ()  # a literal's values; a list's item types; a mapping's two; a settings class
    limits: dict[str, Any] = {}  # from msgspec.Meta: ge, lt, min_length, pattern, path…

    @property
    def is_open_list(self) -> bool:
        return self.kind == "list" and self.arguments[-1] is ...

    def __str__(self) -> str:
        if self.kind == "literal":
            return ", ".join(map(str, self.arguments))
        if self.kind in ("int", "float"):
            return "a whole number" if self.kind == "int" else "a number"
        if self.kind == "list":
            return "a list" if self.is_open_list else f"a list of {len(self.arguments)}"
        if self.kind == "str":
            return "a path" if self.limits.get("path") else "text"
        return {"none": "null", "bool": "true or false"}.get(self.kind, "a mapping (key: value)")


def forms_of(annotation: Any, limits: dict[str, Any] | None = None) -> list[Form]:
    limits = limits or {}
    origin, arguments = get_origin(annotation), get_args(annotation)
    if origin is Annotated:
        for meta in arguments[1:]:
            if isinstance(meta, msgspec.Meta):
                names = (*BOUNDS, "min_length", "max_length", "pattern", "description")
                limits = limits | {name: getattr(meta, name) for name in names if getattr(meta, name) is not None}
                limits |= meta.extra or {}
        return forms_of(arguments[0], limits)
    if origin in (typing.Union, types.UnionType):
        return [form for argument in arguments for form in forms_of(argument, limits)]
    if origin is Literal:
        return [Form("literal", arguments, limits)]
    if origin is tuple:
        return [Form("list", arguments, limits)]
    if origin is list:
        return [Form("list", (arguments[0], ...), limits | {"mutable": True})]
    if origin is dict:
        return [Form("mapping", arguments, limits)]
    if isinstance(annotation, type) and issubclass(annotation, msgspec.Struct):
        return [Form("settings", (annotation,), limits)]
    return [Form(SCALAR_KINDS[type(None) if annotation is None else annotation], (), limits)]


@functools.cache
def fields_of(settings: Any) -> dict[str, msgspec.structs.FieldInfo]:
    """By the key that a config uses."""
    return {entry.encode_name: entry for entry in msgspec.structs.fields(settings)}


def family_of(settings: Any, offered_only: bool = True) -> dict[str, Any]:
    """The classes that `type` chooses among, by name; empty for plain settings."""
    if not issubclass(settings, Choice):
        return {}
    return settings.by_tag(offered_only) or {settings.__struct_config__.tag: settings}


def shorthand_key(settings: Any) -> str | None:
    """The key that a lone scalar stands for: `adam` is `{type: adam}`, and `mnist` is `{source: mnist}`."""
    if issubclass(settings, Choice):
        return "type"
    return next((key for key in ("type", "source", "path") if key in fields_of(settings)), None)
