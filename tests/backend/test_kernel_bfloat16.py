"""Products in bfloat16 against NumPy on rounded operands: by the CPU's instruction, or else by its emulation."""

import logging

import numpy as np
import pytest
from compiled import conv, dense, names, normal, noting_programs
from plain_networks import assert_close, total_gradient

from trainctl import Module
from trainctl.backend.cpu import precision
from trainctl.backend.jit.target import host_target
from trainctl.backend.switches import switched


@pytest.fixture(autouse=True)
def on_any_cpu():
    with switched(emulate_bfloat16=not host_target().has_bfloat16):
        yield


def rounded(values):
    """To 8 significant bits, ties to even."""
    fraction, exponent = np.frexp(np.asarray(values, np.float64))
    return np.ldexp(np.round(fraction * 256) / 256, exponent).astype(np.float32)


def results(layer, x, precision, threads=1, lengths=None):
    """In float32, the operands are rounded beforehand, so one layer gives what it must in bfloat16."""
    prepare = rounded if precision == "float32" else np.asarray
    module = Module([layer], x.shape[1:] if lengths is None else (None, x.shape[2]), threads=threads)
    module.precision = precision
    module.bind("write", inputs_need_grad=True)
    for name, parameter in module.parameters.items():
        parameter.data = prepare(parameter.data) if name.endswith("weight") else normal(*parameter.shape)
    with switched(rewrites_off=frozenset(["winograd"])):
        y = module.forward(prepare(x), lengths, train_mode=True)
        module.backward(prepare(normal(*y.shape)))
    (weight,) = (total_gradient(p) for name, p in module.parameters.items() if name.endswith("weight"))
    return y, weight, module.input_grads["data"]


@pytest.mark.parametrize(
    ("rows", "width", "units"),
    [(1, 1, 1), (1, 70, 33), (2, 3, 5), (7, 17, 9), (33, 64, 1), (19, 1, 65), (790, 45, 530), (1041, 1033, 21)],
)
def test_dense_products_equal_numpys_on_rounded_operands(rows, width, units):
    module = Module([dense(units, name="fc", activation=None)], (width,), threads=1)
    module.precision = "bfloat16"
    module.bind("add", inputs_need_grad=True)
    weight, bias, x, dy = *module.parameters.values(), normal(rows, width), normal(rows + 1, units)[1:]
    bias.data, weight.grad[...] = normal(units), 3
    y = module.forward(x, train_mode=True)
    module.backward(dy)
    w, x, rounded_dy = (rounded(values).astype(np.float64) for values in (weight.data, x, dy))
    assert_close(y, x @ w.T + bias.data, 2e-6)
    assert_close(weight.grad, 3 + rounded_dy.T @ x, 2e-6)
    assert_close(module.input_grads["data"], rounded_dy @ w, 2e-6)
    assert_close(bias.grad, dy.sum(0))


@pytest.mark.parametrize(("threads", "sharing"), [(1, "examples"), (3, "operations")])
@pytest.mark.parametrize(
    ("layer", "shape"),
    [
        (dense(270, activation="relu"), (50, 1100)),
        (conv(19, 7, stride=2, padding=3), (3, 17, 19, 21)),
        (conv(70, 3, padding=1, activation="relu"), (3, 67, 13, 12)),
        (conv(34, [2, 3], groups=2, dilation=2), (2, 38, 9, 11)),
        (conv(33, 1), (2, 40, 5, 3)),
    ],
)
def test_patches_and_divided_products(layer, shape, threads, sharing):
    with switched(sharing=sharing):
        pairs = zip(*(results(layer, normal(*shape), kind, threads) for kind in ("bfloat16", "float32")), strict=True)
    for actual, expected in pairs:
        assert_close(actual, expected, 2e-6)


def test_ties_round_to_even_and_nan_and_infinity_go_through():
    near_one = 1 + np.array([1, 3, 1.01, 0.99, 2.99]) / 256
    x = np.float32([*near_one, *-near_one, 3.4e38, np.inf, -np.inf, 0, 0])
    x[-1:].view(np.uint32)[0] = 0xFFFFFFFF  # a NaN that rounding up would wrap around
    x[-2:-1].view(np.uint32)[0] = 0x7F800001  # and one that cutting off would make infinite
    module = Module([dense(1, activation=None)], (1,), init="ones")
    module.precision = "bfloat16"
    nearest = 1 + np.array([0, 4, 2, 0, 2]) / 256
    expected = [*nearest, *-nearest, np.inf, np.inf, -np.inf, np.nan, np.nan]
    np.testing.assert_array_equal(module.forward(x[:, None], train_mode=True)[:, 0], expected)


def test_asking_for_the_inputs_gradient_changes_no_forward_pass():
    module, x = Module([conv(64, padding=1), {"type": "max_pool2d", "size": 2}], (64, 8, 8)), normal(2, 64, 8, 8)
    module.precision = "bfloat16"
    module.input_gradients(y := module.forward(x, train_mode=True))
    assert np.array_equal(module.forward(x, train_mode=True), y)


def test_a_narrow_convolution_stays_float32():
    module, x = Module([conv(15)], (40, 5, 6)), normal(2, 40, 5, 6)
    module.precision = "bfloat16"
    assert np.array_equal(module.forward(x, train_mode=True), module.forward(x))


def test_eval_mode_stays_float32():
    module, x = Module([dense(9)], (40,)), normal(5, 40)
    before = module.forward(x)
    module.precision = "bfloat16"
    assert np.array_equal(module.forward(x), before)
    assert 1e-4 < np.abs(module.forward(x, train_mode=True) - before).max() < 2e-2


def test_no_choice_of_kernel_depends_on_how_the_window_is_cut():
    layers = [conv(32, padding=1, activation="relu"), conv(32, padding=1), conv(16, 1), "global_max_pool", dense(40)]
    x, gradients = normal(9, 3, 4, 4), []
    for size in (9, 1):
        module = Module(layers, x.shape[1:], threads=1)
        module.precision = "bfloat16"
        module.bind("add")
        with noting_programs() as programs:
            for first in range(0, len(x), size):
                module.backward(np.ones_like(module.forward(x[first : first + size], train_mode=True)))
        assert "winograd" in names(programs)
        gradients.append(np.concatenate([p.grad for p in module.parameters.values()], axis=None))
    assert_close(*gradients)


@pytest.mark.parametrize(
    ("has_instruction", "error", "arithmetic", "message"),
    [(False, 0, "float32", "has no bfloat16"), (True, 0, "native", ""), (True, 1e-5, "float32", "gave wrong results")],
)
def test_the_instruction_is_checked_against_its_emulation(
    monkeypatch, caplog, has_instruction, error, arithmetic, message
):
    tried = precision._tried
    monkeypatch.setattr(type(host_target()), "has_bfloat16", has_instruction)
    monkeypatch.setattr(
        precision, "_tried", lambda kind, values: tried("emulated", values) + error * (kind == "native")
    )
    monkeypatch.setattr(precision, "_has_sound_instruction", precision._has_sound_instruction.__wrapped__)
    with switched(emulate_bfloat16=False), caplog.at_level(logging.WARNING):
        assert precision.arithmetic_for("bfloat16") == arithmetic
    assert message in caplog.text
    assert bool(message) == bool(caplog.text)


def test_the_check_multiplies_both_halves_of_each_pair():
    values = normal(5, 1024)
    low, high, other_low, other_high = rounded(values[:4])
    assert_close(precision._tried("emulated", values), values[4] + low * other_low + high * other_high, 1e-6)
