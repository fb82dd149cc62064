"""The base classes and scalar types of everything that a config can say."""

from typing import Annotated, ClassVar, Literal, Self

import msgspec

Count = Annotated[int, msgspec.Meta(ge=1, le=2**31 - 1)]
Natural = Annotated[int, msgspec.Meta(ge=0, le=2**31 - 1)]
Positive = Annotated[float, msgspec.Meta(gt=0)]
NonNegative = Annotated[float, msgspec.Meta(ge=0)]
Fraction = Annotated[float, msgspec.Meta(ge=0, lt=1)]
GradReq = Literal["write", "add", "null"]


class Settings(msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """A mapping with fixed keys. A rule across keys goes in `__post_init__`, as a ConfigError with a relative key."""


class Choice(Settings, frozen=True, kw_only=True, tag_field="type"):
    """A `{type: x, …}` mapping. A field is annotated with a family's base; a subclass with `tag=` joins it."""

    is_offered: ClassVar[bool] = True  # otherwise only trainctl writes it, and no list of choices has it

    @classmethod
    def by_tag(cls, offered_only: bool = True) -> dict[str, type[Self]]:
        found: dict[str, type[Self]] = {}
        for subclass in cls.__subclasses__():
            tag = subclass.__struct_config__.tag
            # msgspec tags a class that names no tag with the class's name: such a class is only a base.
            if isinstance(tag, str) and tag != subclass.__qualname__.rpartition("<locals>.")[2]:
                found[tag] = subclass
            found |= subclass.by_tag(offered_only)
        return {tag: choice for tag, choice in found.items() if choice.is_offered or not offered_only}

    @property
    def type_name(self) -> str:
        return str(self.__struct_config__.tag)
