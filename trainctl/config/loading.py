"""From a file or a mapping to a checked Config, and back to YAML."""

import contextlib
import functools
import os
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import msgspec
import yaml

from trainctl.config.checks import check_config
from trainctl.config.merging import apply_override, layer_names, read_config, with_base
from trainctl.config.schema import Config
from trainctl.config.tree import Items, LocatedError, Section, from_python, place_of
from trainctl.config.yaml_reader import MAX_FILE_BYTES
from trainctl.core.errors import ConfigError, UsageError
from trainctl.core.settings.convert import convert, to_plain
from trainctl.core.settings.paths import readable
from trainctl.core.settings.scalars import NULLS, parse_number
from trainctl.data.settings import DataSettings

_TAKES_THE_PLACE_OF = {"data.folds": "data.validation", "data.validation": "data.folds"}


class LoadedConfig(msgspec.Struct, frozen=True):
    config: Config
    path: str  # as it was given; "" for a mapping
    _tree: Section

    @property
    def files(self) -> tuple[str, ...]:
        """The config's file and its bases."""
        return self._tree.files

    def locating(self) -> contextlib.AbstractContextManager[None]:
        """Gives a ConfigError from a later stage the file and line of its key."""
        return _locating(self._tree, self.path)


def load_config(
    source: str | os.PathLike[str] | Mapping[str, Any] | Config, overrides: Sequence[str] = ()
) -> LoadedConfig:
    """Read, extend, override, type and check a config. No other file is opened, so a path may not exist."""
    if isinstance(source, str | os.PathLike):
        path = os.fspath(source)
        tree = read_config(path)
    elif isinstance(source, Mapping | Config):
        path = ""
        tree = with_base(from_python(source))
    else:
        raise UsageError(f"A config is a path or a mapping, not {type(source).__name__}.")
    for override in [overrides] if isinstance(overrides, str) else overrides:
        key, _, value = (part.strip() for part in override.partition("="))
        if key in _TAKES_THE_PLACE_OF and value not in NULLS:
            tree = apply_override(tree, f"{_TAKES_THE_PLACE_OF[key]}=null")
        tree = apply_override(tree, override)
    with _locating(tree, path):
        config = convert(tree, Config)
        check_config(config)
    return LoadedConfig(config, path, tree)


def load_data_overrides(
    format: str, overrides: Sequence[str], allowed: Sequence[str]
) -> tuple[DataSettings, list[str]]:
    """The `data` section that --set alone gives, and its keys that were set. All must be among `allowed`."""
    tree = Section()
    for override in overrides:
        tree = apply_override(tree, override)
        data = tree.get("data")
        if list(tree) != ["data"] or not isinstance(data, Section) or not set(data) <= set(allowed):
            keys = ", ".join(f"data.{key}" for key in allowed)
            raise LocatedError(f"--set {override[:80]}", f"a trained model's settings are fixed, except {keys}.")
    keys_set = list(tree["data"])
    for key, value in {"source": format, "train": {"images": "-"} if format == "idx" else "-"}.items():
        tree["data"].put(key, value, "")
    with _locating(tree, ""):
        return convert(tree["data"], DataSettings, ("data",)), keys_set


def _layer_names(tree: Section) -> list[str]:
    network = tree.get("network")
    return layer_names(network if isinstance(network, Items) else [network])


@contextlib.contextmanager
def _locating(tree: Section, path: str) -> Iterator[None]:
    try:
        yield
    except LocatedError:
        raise
    except ConfigError as error:
        shown = list(error.key)
        if shown[:1] == ["network"] and len(shown) > 1:
            names = dict[str | int, str](enumerate(_layer_names(tree)))
            shown[1] = names.get(shown[1]) or shown[1]  # as --set spells it
        located = LocatedError(place_of(tree, error.key) or path, getattr(error, "problem", str(error)), tuple(shown))
        located.key = error.key
        raise located from None


class _Dumper(yaml.SafeDumper):
    def represent_str(self, data: str) -> yaml.ScalarNode:
        data = readable(data)
        # Quoted where our reader would see a number that YAML 1.1 does not, or would tidy a space away.
        quoted = parse_number(data) is not None or not data.isprintable()
        return self.represent_scalar("tag:yaml.org,2002:str", data, style='"' if quoted else None)


class _OneLine(dict[str, Any]):
    """A mapping that is written in braces, even if it holds a list."""


_Dumper.add_representer(str, _Dumper.represent_str)
_Dumper.add_representer(_OneLine, lambda dumper, line: dumper.represent_mapping("tag:yaml.org,2002:map", line, True))


def dump_config(config: Config) -> str:
    """YAML with every default written out, which loads back as an equal Config from any folder."""
    return _dump(to_plain(config))


def dump_briefly(plain: dict[str, Any]) -> str:
    """YAML with a line for each layer."""
    layers = [_OneLine(layer) if isinstance(layer, dict) else layer for layer in plain["network"]]
    return _dump(plain | {"network": layers})


@functools.lru_cache(1)  # a run asks before loading its data, and again before it writes
def is_dumped_config(text: str) -> bool:
    """Whether trainctl may have written this: every section is there, with no comment or style of a person's."""
    with contextlib.suppress(yaml.YAMLError):
        plain = yaml.load(text, getattr(yaml, "CSafeLoader", yaml.SafeLoader)) if len(text) < MAX_FILE_BYTES else None
        if isinstance(plain, dict) and plain.keys() >= {"seed", "params", "train", "init", "kvstore"}:
            dumpers = (_dump, dump_briefly) if isinstance(plain.get("network"), list) else (_dump,)
            return any(dump(plain).split() == text.split() for dump in dumpers)
    return False


def _dump(plain: dict[str, Any]) -> str:
    return yaml.dump(plain, Dumper=_Dumper, sort_keys=False, default_flow_style=None, allow_unicode=True, width=120)
