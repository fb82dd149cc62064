"""From a file or a mapping to a checked Config."""

import contextlib
import functools
import os
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import msgspec

from trainctl.config.checks import check_config
from trainctl.config.merging import apply_override, layer_names, read_config, with_base
from trainctl.config.schema import Config
from trainctl.config.tree import Items, LocatedError, Section, from_python, place_of
from trainctl.core.errors import ConfigError, UsageError
from trainctl.core.settings.convert import convert, to_plain
from trainctl.core.settings.scalars import NULLS, TRUTHS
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
    overrides = [overrides] if isinstance(overrides, str) else overrides
    for override in overrides:
        key, _, value = (part.strip() for part in override.partition("="))
        if key in _TAKES_THE_PLACE_OF and value not in NULLS and not _refits(tree, overrides):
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
            raise LocatedError(f"--set {override[:80]}", f"only these keys can be set here: {keys}.")
    keys_set = list(tree["data"])
    for key, value in {"source": format, "train": {"images": "-"} if format == "idx" else "-"}.items():
        tree["data"].put(key, value, "")
    with _locating(tree, ""):
        return convert(tree["data"], DataSettings, ("data",)), keys_set


def _refits(tree: Section, overrides: Sequence[str]) -> bool:
    """Whether `train.refit` is on, in which case `data.folds` and `data.validation` may both be set."""
    train = functools.reduce(apply_override, [text for text in overrides if text.startswith("train")], tree).get(
        "train"
    )
    return isinstance(train, Section) and TRUTHS.get(str(to_plain(train.get("refit"))).lower(), False)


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
