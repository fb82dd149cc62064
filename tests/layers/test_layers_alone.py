"""Every layer gives each example what it would get alone, unpadded, whatever lies in the padding."""

import numpy as np
import pytest

from trainctl import Module
from trainctl.gradcheck.library import sample_case
from trainctl.gradcheck.point import draw_point
from trainctl.nn.layers import Layer

SAMPLES = [
    sample_case(name, sample)
    for name, layer in Layer.by_tag().items()
    if layer.__module__.startswith("trainctl.")
    for sample in layer.samples()
]


def batch_of(examples, ragged, junk):
    if not ragged:
        return np.stack(examples)
    first = examples[0]
    batch = np.full((len(examples), 12, *first.shape[1:]), junk if first.dtype.kind == "f" else 10**9, first.dtype)
    for row, example in zip(batch, examples, strict=True):
        row[: len(example)] = example
    return batch


def assert_real_part(padded, alone):
    np.testing.assert_allclose(padded[: len(alone)], alone, rtol=1e-5, atol=1e-5)
    assert not padded[len(alone) :].any()


@pytest.mark.parametrize("junk", [np.nan, 3e38])  # a maximum would pass over NaN, but not over the other
@pytest.mark.parametrize("case", SAMPLES, ids=lambda case: case.name)
def test_outputs_and_gradients_are_those_of_each_example_alone(case, junk):
    point, network = draw_point(case, np.random.default_rng(0)), case.network
    module = Module(network, threads=2)
    module.load_state_dict(point.tensors)
    module.bind("write", inputs_need_grad=True)
    ragged = {name: list(map(len, point.inputs[name])) for name, shape in network.inputs.items() if shape.ragged}
    outputs = module.forward(
        {name: batch_of(examples, name in ragged, junk) for name, examples in point.inputs.items()}, ragged or None
    )
    weights = np.full_like(outputs, junk)
    for row, target in zip(weights, point.targets, strict=True):
        row[: len(target)] = target
    module.backward(weights)
    input_grads, together = module.input_grads, parameter_gradients(module)

    summed = dict.fromkeys(together, 0)
    for index, target in enumerate(point.targets):
        alone = module.forward({name: examples[index][None] for name, examples in point.inputs.items()})
        assert_real_part(outputs[index], alone[0])
        module.backward(target[None])
        for name, gradient in module.input_grads.items():
            assert_real_part(input_grads[name][index], gradient[0])
        summed = {name: summed[name] + gradient for name, gradient in parameter_gradients(module).items()}
    for name, gradient in together.items():
        np.testing.assert_allclose(gradient, summed[name], rtol=0, atol=1e-5 * np.abs(gradient).max(), err_msg=name)


def parameter_gradients(module):
    return {name: p.grad.to_dense() if p.is_sparse else p.grad.copy() for name, p in module.parameters.items()}


def test_junk_in_the_padding_changes_no_bit_in_training():
    layers = [
        {"type": "conv1d", "channels": 6, "kernel": 4, "padding": "same"},
        {"type": "dropout", "rate": 0.3},
        {"type": "avg_pool1d", "size": 3, "stride": 2, "padding": 1},
        {"type": "gru", "hidden_size": 4, "num_layers": 2, "bidirectional": True, "dropout": 0.3},
        "last_step",
        "batch_norm",
    ]
    random, lengths, results = np.random.default_rng(0), [1, 9, 4, 2], []
    examples, weights = [random.normal(size=(length, 3)) for length in lengths], random.normal(size=(4, 8))
    for junk in (0, np.nan, np.inf):
        module = Module(layers, (None, 3), threads=1)
        outputs = module.forward(batch_of(examples, True, junk), lengths, train_mode=True)
        module.backward(weights)
        arrays = [outputs, *parameter_gradients(module).values(), *module.state_dict().values()]
        assert all(np.isfinite(array).all() for array in arrays)
        results.append(b"".join(array.tobytes() for array in arrays))
    assert results[0] == results[1] == results[2]


@pytest.mark.parametrize(
    ("layer", "dims", "first"),
    [
        ({"type": "max_pool2d", "size": 2}, (1, 2, 2), [1, 0, 0, 0]),
        ({"type": "max_pool1d", "size": 3, "padding": 1}, (2, 1), [1, 0]),
        ("global_max_pool", (3, 1), [1, 0, 0]),
        ({"type": "activation", "function": "relu"}, (2,), [0, 0]),
    ],
)
def test_a_tie_goes_to_the_first_and_relu_is_flat_at_zero(layer, dims, first):
    module = Module([layer], dims)
    outputs = module.forward(np.zeros((1, *dims)))
    assert module.input_gradients(np.ones_like(outputs))["data"].ravel().tolist() == first
