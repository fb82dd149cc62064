"""A config before it is typed: mappings, lists and scalars that remember where they were written."""

from collections.abc import Mapping
from typing import Any

from trainctl.core.errors import ConfigError
from trainctl.core.settings.base import Settings
from trainctl.core.settings.convert import Key, dotted, to_plain
from trainctl.core.settings.scalars import Scalar

MAX_DEPTH = 32


class Section(dict[str, Any]):
    """`places` says where each key stands, such as "config.yaml:12"."""

    def __init__(self) -> None:
        super().__init__()
        self.places: dict[str, str] = {}
        self.files: tuple[str, ...] = ()  # of a whole config: those that it was read from

    def put(self, name: str, value: Any, place: str) -> None:
        self[name] = value
        self.places[name] = place

    def copy(self) -> "Section":
        twin = Section()
        twin.update(self)
        twin.places.update(self.places)
        twin.files = self.files
        return twin


class Items(list[Any]):
    def __init__(self) -> None:
        super().__init__()
        self.places: list[str] = []

    def add(self, value: Any, place: str) -> None:
        self.append(value)
        self.places.append(place)

    def copy(self) -> "Items":
        twin = Items()
        twin.extend(self)
        twin.places.extend(self.places)
        return twin


class LocatedError(ConfigError):
    """Its message already starts with the place."""

    def __init__(self, place: str, problem: str, key: Key = ()) -> None:
        super().__init__(": ".join(filter(None, (place, dotted(key), problem))), key)


def from_python(value: Any, depth: int = 0) -> Any:
    """The tree of a config given as dicts and lists. It has no places, and its scalars keep their Python types."""
    if depth > MAX_DEPTH:
        raise ConfigError(f"The config is nested more than {MAX_DEPTH} deep.")
    if isinstance(value, Settings):
        value = to_plain(value)
    if isinstance(value, Mapping):
        section = Section()
        for name, item in value.items():
            section.put(str(name), from_python(item, depth + 1), "")
        return section
    if isinstance(value, list | tuple):
        items = Items()
        for item in value:
            items.add(from_python(item, depth + 1), "")
        return items
    return value


def text_of(node: Any) -> str | None:
    if isinstance(node, Scalar):
        return None if node.is_null else node.text
    return node if isinstance(node, str) else None


def place_of(node: Any, key: Key) -> str:
    """Where the key stands or, if it was not written, the nearest enclosing one."""
    place = ""
    for part in key:
        if isinstance(node, Section) and part in node:
            node, place = node[str(part)], node.places[str(part)]
        elif isinstance(node, Items) and isinstance(part, int) and 0 <= part < len(node):
            node, place = node[part], node.places[part]
        else:
            break
    return place
