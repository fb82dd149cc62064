"""From a Config back to YAML."""

import contextlib
import functools
from typing import Any

import yaml

from trainctl.config.schema import Config
from trainctl.config.yaml_reader import MAX_FILE_BYTES
from trainctl.core.settings.convert import to_plain
from trainctl.core.settings.paths import readable
from trainctl.core.settings.scalars import parse_number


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


def dump_line(value: Any) -> str:
    """Any plain value as YAML, on one line."""
    return yaml.dump(
        [value], Dumper=_Dumper, sort_keys=False, default_flow_style=True, allow_unicode=True, width=2**31
    )[1:-2]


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
