"""The cases of a bare `grad-check`: every registered layer's samples, every loss, and the ways of wiring layers."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

from trainctl.core.errors import TrainctlError, UsageError
from trainctl.core.settings.convert import convert
from trainctl.core.settings.suggestions import quote, suggest
from trainctl.core.shapes import Shape
from trainctl.gradcheck.case import MOSTLY_ZEROS, Case, input_names, loss_cases, network_of
from trainctl.nn.layers import Layer
from trainctl.nn.layers.base import IMAGE, SEQUENCE, VECTOR, Sample
from trainctl.nn.layers.recurrent import Recurrent
from trainctl.nn.losses import Loss
from trainctl.nn.network import DEFAULT_INPUT

_TOKENS = Shape("tokens", (5,), ragged=True, vocabulary=9)
_SHORT_SEQUENCE = Shape("sequence", (4, 3), ragged=True)
_LOSS_SETTINGS: dict[str, dict[str, Any]] = {
    "softmax_cross_entropy": {"label_smoothing": 0.2, "class_weight": {"0": 3.0, "2": 0.25}},
    "huber": {"delta": 0.4},
}
_WIRINGS: dict[str, tuple[Shape, list[Any]]] = {
    "shared weights": (
        VECTOR,
        [
            {"type": "dense", "name": "first", "units": 11, "activation": "tanh"},
            {"type": "dense", "units": 11, "share": "first"},
        ],
    ),
    "a table tied to the output": (
        _TOKENS,
        [
            {"type": "embedding", "name": "table", "output_dim": 4, "sparse_grad": True},
            {"type": "dense", "units": 9, "share": "table"},
        ],
    ),
    "a sparse table read twice": (
        _TOKENS,
        [
            {"type": "embedding", "name": "first", "output_dim": 3, "sparse_grad": True},
            {"type": "embedding", "name": "again", "output_dim": 3, "inputs": ["data"], "share": "first"},
            {"type": "multiply", "inputs": ["first", "again"]},
        ],
    ),
    "forks": (
        VECTOR,
        [
            {"type": "dense", "name": "trunk", "units": 11, "activation": "relu"},
            {"type": "dropout", "name": "branch", "rate": 0.3},
            {"type": "add", "name": "sum", "inputs": ["trunk", "branch", "data"]},
            {"type": "multiply", "name": "square", "inputs": ["sum", "sum"]},
            {"type": "concat", "inputs": ["square", "trunk"]},
        ],
    ),
    "a convolutional stack": (
        IMAGE.with_features(1),
        [
            {"type": "conv2d", "channels": 3, "kernel": 3, "padding": 1, "activation": "relu"},
            {"type": "max_pool2d", "size": 2},
            "batch_norm",
            {"type": "dense", "units": 2},
        ],
    ),
    "pooling over a convolution in time": (
        SEQUENCE,
        [{"type": "conv1d", "channels": 3, "kernel": 2, "padding": 2, "activation": "tanh"}, "global_max_pool"],
    ),
    "pooling over a recurrent layer": (
        _SHORT_SEQUENCE,
        [
            {"type": "lstm", "hidden_size": 3},
            {"type": "activation", "function": "tanh"},
            "global_max_pool",
            {"type": "dropout", "rate": 0.3},
            {"type": "dense", "units": 2},
        ],
    ),
    "the last step of both directions": (
        _SHORT_SEQUENCE,
        [{"type": "gru", "hidden_size": 2, "bidirectional": True}, "last_step"],
    ),
}


def _title(type_name: str, settings: dict[str, Any], shapes: Sequence[Shape]) -> str:
    shown = ", ".join(f"{key}: {json.dumps(value)}" for key, value in settings.items()).replace('"', "")
    return f"{type_name}{f' {{{shown}}}' if shown else ''} on {', '.join(map(str, shapes))}"


def sample_case(type_name: str, sample: Sample) -> Case:
    names = input_names(len(sample.inputs))
    layer = {"type": type_name, "inputs": list(names), **sample.settings}
    network = network_of([layer], dict(zip(names, sample.inputs, strict=True)))
    is_slow = isinstance(network.layers[0], Recurrent)  # its reference is a Python loop over steps
    return Case(_title(type_name, sample.settings, sample.inputs), type_name, network, sampled=is_slow)


def _layer_cases(type_name: str, layer: type[Layer]) -> Iterator[Case]:
    try:
        samples = layer.samples()
    except NotImplementedError:
        samples = []
    if not samples:
        raise TrainctlError(f"The layer {type_name} cannot be checked: give {layer.__name__} a samples() method.")
    yield from (sample_case(type_name, sample) for sample in samples)
    if issubclass(layer, Recurrent):
        settings = {"hidden_size": 2, "num_layers": 2, "bidirectional": True}
        case = sample_case(type_name, Sample(settings, (_SHORT_SEQUENCE,)))
        yield replace(case, name=f"{case.name}, from a given state", initial_state=True)
    if type_name == "dense":
        case = sample_case(type_name, Sample({"units": 35}, (VECTOR.with_features(19),)))
        yield replace(case, name=f"{case.name}, mostly zeros", zeros=MOSTLY_ZEROS)
        # Large enough for threads to split it by inputs, and for the product to work in blocks.
        yield replace(sample_case(type_name, Sample({"units": 67}, (VECTOR.with_features(531),))), sampled=True)


def _loss_cases(type_name: str) -> Iterator[Case]:
    samples: list[tuple[dict[str, Any], Shape]] = [({}, VECTOR), (_LOSS_SETTINGS.get(type_name, {}), SEQUENCE)]
    if type_name != "softmax_cross_entropy":
        samples += [({}, VECTOR.with_features(1)), ({}, Shape("image", (2, 3, 2)))]
    for settings, shape in samples:
        loss = convert({"type": type_name, **settings}, Loss, ("loss",))
        yield from loss_cases(loss, shape, _title(type_name, settings, [shape]))


def _wiring_cases() -> Iterator[Case]:
    for name, (shape, layers) in _WIRINGS.items():
        network = network_of(layers, {DEFAULT_INPUT: shape})
        yield Case(f"{name} ({', '.join(layer.type_name for layer in network.layers)})", "network", network)


def library_cases(only: Sequence[str] = ()) -> list[Case]:
    """`only` narrows them to some operators."""
    operators = {name: _layer_cases(name, layer) for name, layer in sorted(Layer.members().items())}
    operators |= {name: _loss_cases(name) for name in Loss.members()} | {"network": _wiring_cases()}
    if unknown := [name for name in only if name not in operators]:
        advice = suggest(unknown[0], operators) or f"They are {', '.join(operators)}."
        raise UsageError(f"There is no operator {quote(unknown[0])}. {advice}")
    return [case for name, cases in operators.items() if name in only or not only for case in cases]
