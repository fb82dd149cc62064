"""Compares a Module with its layers' float64 NumPy versions: outputs by element, gradients along random directions."""

import numpy as np

from trainctl import Module
from trainctl.nn.layers.base import Mode
from trainctl.nn.reference import reference_forward

TOLERANCE = 2e-5  # of the largest output, or of a gradient's norm
STEP = 1e-6


def assert_close(actual, expected, tolerance=TOLERANCE):
    expected = np.asarray(expected, np.float64)
    assert np.shape(actual) == expected.shape
    np.testing.assert_allclose(actual, expected, rtol=0, atol=tolerance * np.abs(expected).max(), equal_nan=False)


def quarters(random, shape):
    """Multiples of 1/4, whose products add up exactly in float32, in any order."""
    return (random.integers(-4, 5, shape) / 4).astype(np.float32)


def total_gradient(parameter):
    """Dense, and summed over the contexts."""
    return sum(part if isinstance(part, np.ndarray) else part.to_dense() for part in parameter.list_grad())


def unpadded(values, lengths):
    values = values.astype(np.float64) if values.dtype.kind == "f" else values
    return list(values) if lengths is None else [row[:length] for row, length in zip(values, lengths, strict=True)]


def plain_outputs(module, tensors, x, lengths, train_mode=False, initial_state=None):
    """As in a training pass with `epoch=1`. The network's one input is `data`."""
    mode = Mode(train_mode, module.seed, 1, range(len(x)), initial_state=initial_state or {})
    tensors = {name: np.asarray(values, np.float64) for name, values in tensors.items()}
    return reference_forward(module.network, tensors, {"data": unpadded(x, lengths)}, mode)


def assert_slope(name, gradient, point, function, random):
    """One wrong element among n shows as long as its error is above √n × TOLERANCE of a typical one."""
    for _ in range(2):
        direction = random.normal(size=point.shape)
        slope = (function(point + STEP * direction) - function(point - STEP * direction)) / (2 * STEP)
        allowed = TOLERANCE * np.linalg.norm(gradient) + 1e-6
        assert abs(np.sum(gradient * direction) - slope) <= allowed, name


def randomize(module, random, exact=False):
    """With `exact`, and inputs in quarters, sums are exact and never zero, so that no rounding flips a ReLU."""
    for name, values in module.state_dict(copy=False).items():
        if exact:
            values[...] = quarters(random, values.shape) + name.endswith("bias") / 32
        elif name.endswith("running_var"):
            values[...] = random.uniform(0.5, 2, values.shape)
        else:
            values[...] = random.normal(size=values.shape) / np.sqrt(values[0].size)


def check_network(layers, x, lengths=None, *, threads=1, train_mode=True, exact=False, initial_state=None):
    """The second of two passes is checked, so that nothing left in the buffers goes unseen."""
    random = np.random.default_rng(x.size)
    module = Module(layers, x.shape[1:] if lengths is None else (None, *x.shape[2:]), threads=threads, seed=5)
    module.bind("add", inputs_need_grad=True)
    randomize(module, random, exact)
    options = {"train_mode": train_mode, "initial_state": initial_state, "epoch": 1}
    dy = random.normal(size=module.forward(x[::-1], lengths, **options).shape).astype(np.float32)
    module.backward(dy[::-1])
    earlier = {name: total_gradient(parameter).astype(np.float64) for name, parameter in module.parameters.items()}
    tensors = {name: values.astype(np.float64) for name, values in module.state_dict().items()}
    y = module.forward(x, lengths, **options)
    module.backward(dy)

    def flat_outputs(tensors, x):
        return np.concatenate(plain_outputs(module, tensors, x, lengths, train_mode, initial_state), axis=None)

    real_y, real_dy = (np.concatenate(unpadded(values, module.output_lengths), axis=None) for values in (y, dy))
    assert_close(real_y, flat_outputs(tensors, x))
    assert np.count_nonzero(y) == np.count_nonzero(real_y)
    for name, parameter in module.parameters.items():
        added = total_gradient(parameter) - earlier[name]
        assert_slope(name, added, tensors[name], lambda w, n=name: flat_outputs(tensors | {n: w}, x) @ real_dy, random)
    if x.dtype.kind == "f":
        assert_slope("data", module.input_grads["data"], x, lambda x: flat_outputs(tensors, x) @ real_dy, random)
    return module
