"""A network's outputs, each a layer with a loss, and how they are named."""

from collections.abc import Sequence

from trainctl.core.errors import OUTPUT, ConfigError
from trainctl.core.settings.base import NonNegative, Settings
from trainctl.core.wording import listed, quoted, suggestion
from trainctl.nn.layers import Layer
from trainctl.nn.layers.wiring import layer_names
from trainctl.nn.losses import Contrastive, Loss


class OutputLoss(Settings, frozen=True, kw_only=True):
    """A layer whose result has a loss. Without `layer`, the last one."""

    layer: str | None = None
    loss: Loss
    weight: NonNegative = 1.0


def output_names(outputs: Sequence[OutputLoss]) -> list[str]:
    """Several go by their layers' names."""
    return [OUTPUT] if len(outputs) == 1 else [str(output.layer) for output in outputs]


def score_name(output: str, score: str) -> str:
    return score if output == OUTPUT else f"{output}_{score}"


def output_layers(outputs: Sequence[OutputLoss]) -> dict[str, str] | None:
    """For a Network. One loss may read two layers."""
    if outputs and isinstance(loss := outputs[0].loss, Contrastive):
        return {layer: layer for layer in loss.layers}
    pairs = zip(output_names(outputs), outputs, strict=True)
    return {name: output.layer for name, output in pairs if output.layer} or None


def check_outputs(outputs: Sequence[OutputLoss], layers: Sequence[Layer]) -> None:
    """As far as it can be done without the data."""
    names, taken = layer_names(layers), set[str]()
    for place, output in enumerate(outputs):
        named, key = [output.layer] if output.layer else [], ("outputs", place, "layer")
        if isinstance(output.loss, Contrastive):
            if len(outputs) > 1 or named:
                raise ConfigError("contrastive reads two layers and stands alone. Give it as `loss`.", key[:2])
            named, key = list(output.loss.layers), ("loss", "layers")  # type: ignore[assignment]
        elif len(outputs) > 1 and not named:
            raise ConfigError("needs `layer`, the name of the layer that gives this output.", key[:2])
        for layer in named:
            if layer.partition(".")[0] not in names:
                advice = suggestion(layer, names) or f" The layers are {listed(names, 30, quotes=False)}."
                raise ConfigError(f"There is no layer {quoted(layer)}.{advice}", key)
            if layer == OUTPUT and (len(outputs) > 1 or len(named) > 1):
                raise ConfigError(f"One of several outputs cannot be named {OUTPUT}. Rename that layer.", key)
            if layer in taken:
                raise ConfigError(f"{layer} already gives an earlier output. Give each a layer of its own.", key)
            taken.add(layer)
    if outputs and not any(output.weight for output in outputs):
        raise ConfigError("Every output has the weight 0, so there is nothing to learn.", ("outputs",))
