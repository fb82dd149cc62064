"""A forward pass keeps only what the expected gradients need. Asking for more runs it again, and nobody can tell."""

import gc
import weakref

import numpy as np
import pytest
from plain_networks import total_gradient

from trainctl import Module
from trainctl.nn.binding import Binding

LAYERS = [
    {"type": "conv1d", "name": "trunk", "channels": 6, "kernel": 2, "padding": 1, "activation": "gelu"},
    {"type": "dropout", "rate": 0.3},
    {"type": "lstm", "name": "cell", "hidden_size": 4},
    "global_max_pool",
    "batch_norm",
    {"type": "dense", "units": 3},
]
RANDOM = np.random.default_rng(0)
X, DY, LENGTHS = RANDOM.normal(size=(5, 7, 3)), RANDOM.normal(size=(5, 3)), np.array([7, 1, 4, 2, 6])
STATE = RANDOM.normal(size=(2, 1, 5, 4)).astype(np.float32)


@pytest.fixture
def passes(monkeypatch):
    counted, forward = [], Binding.forward
    monkeypatch.setattr(Binding, "forward", lambda *arguments: counted.append(1) or forward(*arguments))
    return counted


def results(module):
    gradients = [total_gradient(parameter) for parameter in module.parameters.values()]
    return np.concatenate([*gradients, module.input_grads["data"], *module.state_dict().values()], axis=None)


@pytest.mark.parametrize("train_mode", [False, True])
def test_gradients_that_are_asked_for_afterwards_are_those_of_the_pass_that_ran(train_mode, passes):
    early, late = Module(LAYERS, (None, 3)), Module(LAYERS, (None, 3))
    early.bind(inputs_need_grad=True)
    early.forward(X, LENGTHS, train_mode=train_mode, initial_state={"cell": tuple(STATE)})
    early.backward(DY)

    late.bind({"trunk.*": "null", "cell.*": "null"})
    x, lengths, state = X.copy(), LENGTHS.copy(), STATE.copy()
    late.forward(x, lengths, train_mode=train_mode, initial_state={"cell": tuple(state)})
    x[:], lengths[:], state[:], late.seed = np.nan, 1, np.nan, 7
    late.bind("write", inputs_need_grad=True)
    passes.clear()
    late.backward(DY)
    assert len(passes) == 1
    np.testing.assert_allclose(results(late), results(early), atol=1e-6)  # running statistics included


def test_a_loop_runs_a_pass_again_only_once(passes):
    module = Module(LAYERS, (None, 3))
    for _ in range(4):
        module.forward(X, LENGTHS)
        module.backward(DY)
    assert len(passes) == 4 + 1


def test_a_pass_can_be_differentiated_again_in_any_way(passes):
    module = Module(LAYERS, (None, 3), loss="mse")
    module.bind(inputs_need_grad=True)
    module.forward(X, LENGTHS, train_mode=True)
    module.backward(DY)
    first, for_input = results(module), module.input_grads["data"]
    module.backward(labels=DY)
    np.testing.assert_array_equal(module.input_gradients(DY)["data"], for_input)
    module.backward(DY)
    np.testing.assert_array_equal(results(module), first)
    assert len(passes) == 1


def test_a_module_that_is_dropped_frees_its_memory_at_once():
    module = Module(LAYERS, (None, 3), threads=2)
    module.forward(X, LENGTHS, train_mode=True)
    module.backward(DY)
    weight = weakref.ref(module.parameters["trunk.weight"])
    gc.disable()
    try:
        del module
        assert weight() is None
    finally:
        gc.enable()
