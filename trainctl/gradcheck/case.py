"""One thing to check: a small network, and how to draw its data."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from trainctl.core.examples import Array
from trainctl.core.settings.convert import convert
from trainctl.core.shapes import Shape
from trainctl.nn.layers import Layer
from trainctl.nn.losses import Loss
from trainctl.nn.network import DEFAULT_INPUT, Network

TOLERANCE = 1e-4
MOSTLY_ZEROS = 0.9  # enough for a dense layer to choose the product that skips them


@dataclass(frozen=True)
class Case:
    name: str
    operator: str  # a layer's or a loss's type, or "network"
    network: Network
    loss: Loss | None = None  # without one, the outputs are summed with random weights
    class_labels: bool = False
    tensors: Mapping[str, Array] = field(default_factory=dict)  # those that are not given are drawn
    zeros: float = 0.0  # the share of the inputs that are zero
    initial_state: bool = False  # recurrent layers start from a random state
    sampled: bool = False  # large tensors may be sampled
    tolerance: float = TOLERANCE


def input_names(count: int) -> tuple[str, ...]:
    """No layer can have these names."""
    return (DEFAULT_INPUT,) if count == 1 else tuple(f"{DEFAULT_INPUT}.{number + 1}" for number in range(count))


def network_of(layers: list[Any], inputs: Mapping[str, Shape]) -> Network:
    return Network(convert(layers, tuple[Layer, ...], ("network",)), inputs)


def loss_cases(loss: Loss, output: Shape, name: str, sampled: bool = False) -> list[Case]:
    """One for each form of label that the loss takes. A `scale` layer gives it a parameter to write and add to."""
    network = network_of([{"type": "scale", "per_feature": True}], {DEFAULT_INPUT: output})
    forms = {"": loss.targets == "classes"}
    if loss.type_name == "sigmoid_cross_entropy":
        forms = {", a label per output": False} | ({} if output.kind == "image" else {", class labels": True})
    return [Case(name + form, loss.type_name, network, loss, ids, sampled=sampled) for form, ids in forms.items()]
