"""The fields on rotary positions and windows, which config.json has spelled in several ways."""

from collections.abc import Collection, Sequence
from typing import Literal, get_args

from trainctl.pretrained.fields import Fields

LayerType = Literal["full_attention", "sliding_attention"]
NESTED = ("rope_parameters", "rope_scaling")
_LOCAL = "local_"  # before a field of the layers that have a window


def flattened(rope: object, prefix: str = "") -> Fields:
    """One of the NESTED fields, as fields of the config itself, so that each is honoured or refused by name."""
    if not rope:
        return {}
    fields = dict(rope) if isinstance(rope, dict) else {"type": rope}
    if "type" in fields:
        fields.setdefault("rope_type", fields.pop("type"))
    return {prefix + name: value for name, value in fields.items()}


def by_layer_type(config: Fields) -> Fields:
    """For a family whose rope_parameters are given for each type of layer."""
    given = config.get("rope_parameters") or {}
    if not isinstance(given, dict):
        return config | flattened(given)
    others = {f"rope_parameters.{name}": value for name, value in given.items() if name not in get_args(LayerType)}
    full, local = flattened(given.get("full_attention")), flattened(given.get("sliding_attention"), _LOCAL)
    return config | others | full | local | flattened(config.get("rope_scaling"))


def without(config: Fields, ignored: Collection[str], prefix: str = "") -> Fields:
    """Without the fields that have these names when they are flattened."""
    kept = {}
    for name, value in config.items():
        if isinstance(value, dict) and name in (*NESTED, *get_args(LayerType)):
            value = without(value, ignored, _LOCAL * (name == "sliding_attention"))
        if prefix + name not in ignored and not (name == "type" and f"{prefix}rope_type" in ignored):
            kept[name] = value
    return kept


def which_slide(layer_types: Sequence[LayerType] | None, usual: list[bool]) -> list[bool]:
    """For each layer, whether it has a window. `usual` is what the config's older fields say."""
    if layer_types is None:
        return usual
    if len(layer_types) != len(usual):
        raise ValueError("layer_types does not have num_hidden_layers entries")
    return [kind == "sliding_attention" for kind in layer_types]
