"""`extends` and `--set`: changes to a config's tree, made before it is typed."""

import logging
import os
import re
from typing import Any

from trainctl.config.schema import Config
from trainctl.config.tree import MAX_DEPTH, Items, LocatedError, Section, text_of
from trainctl.config.yaml_reader import read_file, read_text
from trainctl.core.settings.annotations import family_of, fields_of, forms_of, shorthand_key
from trainctl.core.settings.paths import readable, system_path
from trainctl.core.settings.scalars import TRUTHS, Scalar, parse_number
from trainctl.core.wording import quoted, suggestion
from trainctl.nn.layers.wiring import given_or_default_names

MAX_EXTENDS = 32
_DATA_ENDINGS = (".csv", ".tsv", ".jsonl", ".npz", ".npy", ".conllu", ".parquet", ".xlsx", ".xls")


def read_config(path: str, chain: tuple[str, ...] = (), referrer: str = "") -> Section:
    """A file's tree with its bases merged in. `chain` is the files that led here, the last one at `referrer`."""
    key = ("extends",) if referrer else ()
    if not referrer and path.lower().endswith(_DATA_ENDINGS):
        raise LocatedError(path, f"is data, not a config. `trainctl init --data {path}` writes a config for it.")
    try:
        if os.path.realpath(path) in map(os.path.realpath, chain):
            raise LocatedError(referrer, f"these configs form a cycle: {' -> '.join((*chain, path))}.", key)
        if len(chain) > MAX_EXTENDS:
            raise LocatedError(referrer, f"more than {MAX_EXTENDS} configs extend one another.", key)
        tree = read_file(path)
    except OSError as error:
        advice = "" if referrer or os.path.exists(path) else " `trainctl init` writes a starter config."
        if not referrer and os.path.isdir(os.path.join(path, "checkpoints")):
            advice = f" To continue that run: trainctl train --resume {path}"
        raise LocatedError(referrer, f"cannot read {path}: {error.strerror}.{advice}", key) from None
    if tree is None:
        raise LocatedError(path, "is empty. A config needs data, network, loss and optimizer.")
    if not isinstance(tree, Section):
        raise LocatedError(f"{path}:1", "a config is a mapping, with the keys data, network, loss and optimizer.")
    merged = with_base(tree, (*chain, path))
    merged.files = (*merged.files, path)
    return merged


def with_base(tree: Section, chain: tuple[str, ...] = ()) -> Section:
    if "extends" not in tree:
        return tree
    base, place = tree.pop("extends"), tree.places.pop("extends")
    path = os.fspath(base) if isinstance(base, os.PathLike) else text_of(base)
    if not path or "\0" in path:
        raise LocatedError(place, "must be the path of one config.", ("extends",))
    path = os.path.join(os.path.dirname(chain[-1]) if chain else "", os.path.expanduser(system_path(path)))
    return _merge(read_config(path, chain, place), tree, Config, place)


def apply_override(tree: Section, override: str) -> Section:
    """A copy of the tree with `KEY=VALUE` set."""
    place = f"--set {override if len(override) <= 80 else override[:77] + '...'}"
    dotted_key, equals, text = override.partition("=")
    text = text.strip() or text  # a delimiter may be a space or a tab
    parts = re.sub(r"\[(\d+)\]", r".\1", readable(dotted_key).strip()).split(".")
    if not equals or not all(parts) or len(parts) > MAX_DEPTH:
        raise LocatedError(place, "write KEY=VALUE with a dotted key, as in train.epochs=3.")
    if parts[0] == "extends":
        raise LocatedError(place, "extends can only be set in a file.")
    return _set(tree, parts, _read_value(text, place), Config, place)


def value_of(text: str) -> Any:
    """A value of --set as JSON would have it."""

    def plain(node: Any) -> Any:
        if isinstance(node, dict):
            return {key: plain(item) for key, item in node.items()}
        if isinstance(node, list):
            return list(map(plain, node))
        number = parse_number(node.text)
        typed = None if node.is_null else number if number is not None else TRUTHS.get(node.text, node.text)
        return node.text if node.quoted else typed

    return plain(_read_value(text, "--set"))


def _read_value(text: str, place: str) -> Any:
    """Only lists, mappings and quotes are YAML. Anything else stands as typed, such as *.bias or #."""
    return read_text(readable(text), lambda _: place, "") if text.startswith(tuple("[{\"'")) else Scalar(text)


def _merge(base: Any, change: Any, annotation: Any, base_place: str) -> Any:
    """Mappings merge; anything else replaces."""
    if not isinstance(change, Section):
        return change
    merged = _as_section(base, annotation, base_place)
    if "type" in change:
        _drop_keys_of_old_type(merged, change["type"], annotation, change.places["type"])
    for name, value in change.items():
        # Only what the schema knows is merged, which also bounds the depth.
        inner = _annotation_at(annotation, merged, name)
        if name in merged and inner is not None:
            value = _merge(merged[name], value, inner, merged.places[name])
        merged.put(name, value, change.places[name])
    return merged


def _set(node: Any, parts: list[str], value: Any, annotation: Any, place: str, node_place: str = "") -> Any:
    if not parts:
        return value
    name, rest = parts[0], parts[1:]
    lists = [form for form in forms_of(annotation) if form.kind == "list"]
    if isinstance(node, Items) or (lists and not isinstance(node, Section)):
        items = node.copy() if isinstance(node, Items) else Items()
        if text_of(node):
            items.add(node, node_place)
        index = _index(items, name, place)
        if index == len(items):
            items.add(None, place)
        inner = lists[0].arguments[0] if lists else None
        items[index] = _set(items[index], rest, value, inner, place, items.places[index])
        if not rest:
            items.places[index] = place
        return items
    section = _as_section(node, annotation, node_place)
    if parts == ["type"]:
        _drop_keys_of_old_type(section, value, annotation, place)
    old_place = section.places.get(name, place)
    child = _set(section.get(name), rest, value, _annotation_at(annotation, section, name), place, old_place)
    section.put(name, child, old_place if rest and isinstance(section.get(name), Section | Items) else place)
    return section


def _index(items: Items, word: str, place: str) -> int:
    """By a layer's name, given or default, or by position from 0. The position past the end adds an item."""
    layers = [text_of(item.get("layer")) if isinstance(item, Section) else None for item in items]  # of outputs
    names = [layer or name for layer, name in zip(layers, layer_names(items), strict=True)]
    if word in names:
        return names.index(word)
    if re.fullmatch("[0-9]{1,9}", word) and int(word) <= len(items):
        return int(word)
    if not any(names):
        raise LocatedError(place, f"{quoted(word)} must be a position in the list, from 0 to {len(items)}.")
    advice = f"{suggestion(word, names)} The names are {', '.join(names[:50])}.".strip()
    raise LocatedError(place, f"no item in the list is named {quoted(word)}. {advice}")


def layer_names(items: list[Any]) -> list[str]:
    """What each item is or will be called; "" for those with no type."""
    types_and_names = []
    for item in items:
        kind = (text_of(item.get("type") if isinstance(item, Section) else item) or "").strip().lower()
        given = text_of(item.get("name")) if isinstance(item, Section) else None
        types_and_names.append((kind, given or (None if kind else "")))
    return given_or_default_names(types_and_names)


def _as_section(node: Any, annotation: Any, place: str) -> Section:
    """A copy that may be changed, with `adam` spelled out as `{type: adam}`."""
    if isinstance(node, Section):
        return node.copy()
    section, settings = Section(), _settings_class(annotation)
    if settings and (text_of(node) or isinstance(node, os.PathLike)) and (name := shorthand_key(settings)):
        section.put(name, node, place)
    return section


def _drop_keys_of_old_type(section: Section, new_type: Any, annotation: Any, place: str) -> None:
    """Going from sgd to adam leaves `momentum` behind, which there would otherwise be no way to remove."""
    family = family_of(settings, offered_only=False) if (settings := _settings_class(annotation)) else {}
    old, new = ((text_of(node) or "").lower() for node in (section.get("type"), new_type))
    if old in family and new in family:
        for name in [name for name in fields_of(family[old]) if name in section and name not in fields_of(family[new])]:
            del section[name]
            logging.getLogger("trainctl").info(
                "%s: %s has no %s setting, so the one given for %s is dropped.", place, new, name, old
            )


def _settings_class(annotation: Any) -> Any:
    return next((form.arguments[0] for form in forms_of(annotation) if form.kind == "settings"), None)


def _annotation_at(annotation: Any, section: Section, name: str) -> Any:
    """None for a key that the schema lacks."""
    settings = _settings_class(annotation)
    if settings is None:
        return None
    chosen = family_of(settings).get((text_of(section.get("type")) or "").lower(), settings)
    field = fields_of(chosen).get(name)
    return field.type if field else None
