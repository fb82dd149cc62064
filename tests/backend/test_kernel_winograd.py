"""Winograd's convolution against a plain one in float64, element by element."""

import numpy as np
import pytest
from compiled import conv, names, normal, noting_programs
from numpy.lib.stride_tricks import sliding_window_view
from plain_networks import assert_close

from trainctl import Module
from trainctl.backend.switches import switched

ALL_THREE = {"Winograd", "WinogradWeightGradient", "WinogradInputGradient"}


def patches(x, padding, dilation=(1, 1)):
    """(examples, channels, H, W, 3, 3)."""
    padded, spans = np.pad(x, [(0, 0), (0, 0), *padding]).astype(np.float64), [2 * step + 1 for step in dilation]
    return sliding_window_view(padded, spans, (2, 3))[..., :: dilation[0], :: dilation[1]]


@pytest.mark.parametrize(("threads", "sharing"), [(1, "examples"), (3, "operations")])
@pytest.mark.parametrize(
    ("shape", "filters", "padding", "dilation"),
    [
        ((3, 32, 8, 8), 32, (1, 1), (1, 1)),
        ((2, 17, 23, 19), 19, (1, 1), (1, 1)),  # no whole vector or tile at the end; two chunks, with the weights kept
        ((7, 40, 18, 21), 33, (0, 2), (1, 1)),
        ((5, 20, 14, 11), 70, (3, 0), (1, 1)),  # more padding than the filter reaches
        ((9, 133, 19, 20), 71, (1, 1), (1, 1)),  # three blocks of channels, and three chunks
        ((7, 70, 4, 4), 150, (1, 1), (1, 1)),  # the weights outweigh the images
        ((21, 129, 3, 5), 65, (1, 1), (1, 1)),
        ((3, 35, 23, 30), 37, (2, 2), (2, 2)),
        ((4, 48, 31, 27), 51, (4, 1), (4, 3)),  # the last tiles interleave with fewer than the others
        ((2, 70, 37, 16), 70, (0, 5), (5, 1)),
    ],
)
def test_all_three_passes(shape, filters, padding, dilation, threads, sharing):
    module = Module(
        [conv(filters, name="c", padding=list(padding), dilation=list(dilation))], shape[1:], threads=threads
    )
    module.bind("add", inputs_need_grad=True)
    weight, bias = module.parameters["c.weight"], module.parameters["c.bias"]
    bias.data, weight.grad[...] = normal(filters), 3
    x, margins = normal(*shape), [(size, size) for size in padding]
    with switched(sharing=sharing), noting_programs() as programs:
        y = module.forward(x, train_mode=True)
        module.backward(dy := normal(*y.shape))
    assert names(programs) > ALL_THREE

    seen, back = patches(x, margins, dilation), patches(dy, [(2 * step,) * 2 for step in dilation], dilation)
    assert_close(y, np.einsum("nchwij,fcij->nfhw", seen, weight.data, optimize=True) + bias.data[:, None, None], 5e-6)
    assert_close(weight.grad, 3 + np.einsum("nchwij,nfhw->fcij", seen, dy, optimize=True), 1e-5)
    padded = np.einsum("nfhwij,fcij->nchw", back, weight.data[..., ::-1, ::-1], optimize=True)
    assert_close(
        module.input_grads["data"], padded[:, :, padding[0] :, padding[1] :][..., : shape[2], : shape[3]], 5e-6
    )


@pytest.mark.parametrize("use_bias", [False, True])
def test_a_patch_of_zeros_gives_exactly_the_bias(use_bias):
    """So a ReLU on an empty background passes no gradient, as in the direct form."""
    x = normal(4, 35, 17, 15) * (np.random.default_rng(0).random((4, 1, 17, 15)) < 0.05)
    x[:, :-1, ::2] = 0  # some pixels have only their last channel
    module = Module([conv(21, name="c", padding=1, activation="relu", use_bias=use_bias)], x.shape[1:])
    bias = normal(21) * use_bias
    if use_bias:
        module.parameters["c.bias"].data = bias
    with noting_programs() as programs:
        y = module.forward(x)
    seen = patches(x, [(1, 1)] * 2)
    sums = np.einsum("nchwij,fcij->nhwf", seen, module.parameters["c.weight"].data, optimize=True)
    assert "Winograd" in names(programs)
    assert_close(np.moveaxis(y, 1, -1), np.maximum(sums + bias, 0))
    assert (np.moveaxis(y, 1, -1)[~seen.any((1, 4, 5))] == np.maximum(bias, 0)).all()


def test_nan_stays_in_its_own_example():
    x = normal(5, 32, 7, 9)
    x[2, 31, 6, 8] = np.nan
    with noting_programs() as programs:
        y = Module([conv(32, padding=1, activation="relu")], x.shape[1:], threads=1).forward(x)
    assert "Winograd" in names(programs)
    assert np.isnan(y).any((1, 2, 3)).tolist() == [False, False, True, False, False]
    assert np.isnan(y[2, :, 5:, 7:]).all()


def test_ties_go_to_the_first_when_the_input_gradient_shows_them():
    x, gradients = np.ones((2, 32, 14, 14), np.float32), []
    for off in ([], ["winograd"]):
        module = Module([conv(32), {"type": "max_pool2d", "size": 2}], x.shape[1:])
        module.bind("write", inputs_need_grad=True)
        with switched(rewrites_off=frozenset(off)):
            module.backward(normal(*module.forward(x).shape))
        gradients.append(module.input_grads["data"])
    assert_close(*gradients)
