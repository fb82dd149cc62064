"""Products and lookups on frozen matrices that are held in bfloat16."""

import numpy as np
import pytest
from compiled import normal, noting_programs
from plain_networks import assert_close

from trainctl import Module
from trainctl.backend.switches import switched
from trainctl.core.bfloat16 import BFLOAT16, widened


def in_bfloat16(*shape):
    return (normal(*shape).view(np.uint32) >> 16).astype(np.uint16).view(BFLOAT16)


def frozen(layer, dims, tensors, threads=1):
    module = Module([layer | {"name": "it"}], dims, threads=threads, init=None)
    module.load_state_dict(tensors)
    module.bind("null", inputs_need_grad=layer["type"] == "dense")
    return module


@pytest.mark.parametrize(
    ("rows", "inputs", "units", "threads"),
    [(1, 37, 7, 1), (1, 150, 45, 3), (5, 19, 3, 1), (23, 533, 277, 1), (20, 261, 590, 3), (200, 40, 33, 3)],
)
def test_a_product_and_its_gradient_before_and_after_the_matrix_is_changed(rows, inputs, units, threads):
    weight, bias, x, dy = in_bfloat16(units, inputs), normal(units), normal(rows, inputs), normal(rows, units)
    layer, plain = {"type": "dense", "units": units, "activation": "relu"}, widened(weight).astype(np.float64)
    module = frozen(layer, (inputs,), {"it.weight": weight, "it.bias": bias}, threads)
    for is_changed in (False, True):
        with switched(sharing="operations"), noting_programs() as programs:
            y = module.forward(x)
            module.backward(dy)
        assert any(kernel.startswith("widening.") for _, kernel in programs[0].listing().calls)
        assert module.tensors["it.weight"].is_bfloat16 != is_changed
        assert_close(y, np.maximum(x @ plain.T + bias, 0))
        assert_close(module.input_grads["data"], (dy * (y > 0)) @ plain)
        module.parameters["it.weight"].data[0] += 1
        plain[0] += 1


def test_a_product_that_rounds_its_operands():
    weight, x = in_bfloat16(270, 300), normal(9, 300)
    found = []
    for values in (weight, widened(weight)):
        module = frozen({"type": "dense", "units": 270, "use_bias": False}, (300,), {"it.weight": values})
        module.precision = "bfloat16"
        with switched(emulate_bfloat16=True):
            found.append(module.forward(x, train_mode=True))
    assert_close(*found)
    assert not np.allclose(found[0], x @ widened(weight).T, rtol=0, atol=1e-3)


def test_a_lookup():
    table, ids = in_bfloat16(9, 37), np.array([[8, 0, 3], [3, 3, 1]])
    module = frozen({"type": "embedding", "input_dim": 9, "output_dim": 37}, (3,), {"it.weight": table})
    np.testing.assert_array_equal(module.forward(ids), widened(table)[ids])
    assert module.tensors["it.weight"].is_bfloat16
    module.parameters["it.weight"].data[3] = 7
    assert (module.forward(ids)[1, :2] == 7).all()
