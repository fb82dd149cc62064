"""A shape error names the layer, what it got and what it needed."""

import numpy as np
import pytest

from trainctl import Module
from trainctl.core.errors import ConfigError, DataError
from trainctl.core.shapes import Shape
from trainctl.gradcheck.case import network_of
from trainctl.nn.layers import Layer

BUILT_IN = {name: layer for name, layer in Layer.by_tag().items() if layer.__module__.startswith("trainctl.")}
VECTOR, IMAGE, STEPS = Shape("vector", (6,)), Shape("image", (4, 5, 3)), Shape("sequence", (3, 4))
RAGGED, TOKENS = Shape("sequence", (8, 4), ragged=True), Shape("tokens", (8,), ragged=True, vocabulary=9)


def error_of(layer, *shapes, before=()):
    inputs = {f"in{number}": shape for number, shape in enumerate(shapes)}
    with pytest.raises(ConfigError) as caught:
        network_of([*before, {"name": "culprit", "inputs": list(inputs), **layer}], inputs | {"data": VECTOR})
    assert "Layer culprit " in str(caught.value)
    assert caught.value.key[:2] == ("network", len(before))  # which gives the file and line
    return str(caught.value)


def test_a_block_leaves_the_kind_of_its_input_to_its_layers():
    with pytest.raises(ConfigError, match=r"Layer outer\.0\.conv2d1 .*image") as caught:
        network_of(
            [{"type": "block", "name": "outer", "layers": [{"type": "conv2d", "channels": 2, "kernel": 1}]}],
            {"data": VECTOR},
        )
    assert caught.value.key[:4] == ("network", 0, "layers", 0)


@pytest.mark.parametrize("type_name", sorted(BUILT_IN.keys() - {"block"}))
def test_an_input_of_the_wrong_kind(type_name):
    layer = BUILT_IN[type_name]
    sample = layer.samples()[0]
    refused = [shape for shape in (VECTOR, IMAGE, RAGGED, TOKENS) if shape.kind not in layer.accepts]
    assert refused
    for shape in refused:
        message = error_of({"type": type_name, **sample.settings}, *[shape] * len(sample.inputs))
        assert all(part in message for part in (type_name, str(shape), *layer.accepts))


@pytest.mark.parametrize(
    ("layer", "shapes", "shown"),
    [
        ({"type": "conv2d", "channels": 2, "kernel": 4}, [IMAGE], ["4 × 4", "image (2, 2, 0)"]),
        ({"type": "conv2d", "channels": 2, "kernel": 2, "dilation": [5, 1]}, [IMAGE], ["6 × 2", "image (2, 0, 2)"]),
        ({"type": "conv1d", "channels": 2, "kernel": 4}, [STEPS], ["window of 4", "sequence (0, 2)"]),
        ({"type": "conv2d", "channels": 3, "kernel": 1, "groups": 3}, [IMAGE], ["3 groups", "4 channels"]),
        ({"type": "conv1d", "channels": 3, "kernel": 1, "groups": 3}, [RAGGED], ["3 groups", "4 channels"]),
        *(({"type": f"{kind}_pool2d", "size": 4}, [IMAGE], ["4 × 4", "image (4, 1, 0)"]) for kind in ("max", "avg")),
        *(({"type": f"{kind}_pool1d", "size": 4}, [STEPS], ["sequence (0, 4)"]) for kind in ("max", "avg")),
        ({"type": "add"}, [VECTOR, VECTOR.with_features(7)], []),
        ({"type": "add"}, [STEPS, Shape("sequence", (4, 4))], []),
        ({"type": "multiply"}, [VECTOR, IMAGE], []),
        ({"type": "multiply"}, [RAGGED, RAGGED.with_features(1)], []),
        ({"type": "concat"}, [IMAGE, Shape("image", (4, 3, 5))], []),
        ({"type": "concat"}, [RAGGED, VECTOR], []),
        ({"type": "reshape", "shape": [7, 9]}, [IMAGE], ["(7, 9)", "63", "60"]),
        ({"type": "transpose", "axes": [1, 0]}, [IMAGE], ["[1, 0]", "[0, 1, 2]"]),
        ({"type": "flatten"}, [RAGGED], ["a fixed length"]),
        ({"type": "reshape", "shape": [32]}, [RAGGED], ["a fixed length"]),
        ({"type": "transpose", "axes": [1, 0]}, [RAGGED], ["a fixed length"]),
    ],
)
def test_sizes_that_do_not_fit(layer, shapes, shown):
    message = error_of(layer, *shapes)
    assert all(str(part) in message for part in [*shapes, *shown]), message


def test_a_table_smaller_than_the_vocabulary():
    message = error_of({"type": "embedding", "input_dim": 5, "output_dim": 2}, TOKENS)
    assert "input_dim 5" in message and "9 entries" in message


@pytest.mark.parametrize("type_name", ["dense", "layer_norm", "batch_norm", "scale"])
def test_sharing_a_tensor_of_another_shape(type_name):
    layer = {"type": type_name, **{"dense": {"units": 2}, "scale": {"per_feature": True}}.get(type_name, {})}
    message = error_of(layer | {"share": "owner"}, VECTOR.with_features(7), before=[layer | {"name": "owner"}])
    assert "owner.weight" in message
    assert all(shape in message for shape in (["(2, 6)", "(2, 7)"] if type_name == "dense" else ["(6,)", "(7,)"]))


@pytest.mark.parametrize("layer", [{"type": "conv1d", "channels": 2, "kernel": 3}, {"type": "max_pool1d", "size": 3}])
def test_an_example_too_short_for_a_window_is_named(layer):
    module = Module([layer | {"name": "culprit"}], (None, 4))
    with pytest.raises(DataError, match=r"Example 2 .* too short for layer culprit: its 2 steps"):
        module.forward(np.zeros((3, 5, 4)), [5, 2, 3])


def test_joined_sequences_of_different_lengths_are_named():
    layers = [{"type": "max_pool1d", "size": 2}, {"type": "add", "name": "culprit", "inputs": ["max_pool1d1", "data"]}]
    with pytest.raises(DataError, match=r"Example 1 .* gives layer culprit sequences of 2 and 5 steps"):
        Module(layers, (None, 4)).forward(np.zeros((1, 5, 4)))
