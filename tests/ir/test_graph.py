"""Differentiating and pruning graphs. Nothing here is compiled."""

import numpy as np
import pytest
from plain_optimizers import DEFAULTS, PlainTrainer

from trainctl import create_optimizer
from trainctl.core.shapes import Shape
from trainctl.ir.gradients import differentiate_loss
from trainctl.ir.graph import Graph, Value, Weight
from trainctl.ir.operations.data import Input
from trainctl.ir.operations.elementwise import Activation, Add, function_of
from trainctl.ir.operations.losses import SumLoss
from trainctl.ir.operations.product import Product
from trainctl.training.optimizers import Step


def backward_pass(trained):
    """Of z = second(h) + h, with h = tanh(first(x))."""
    graph = Graph(trained=trained)
    x = graph.add(Input("x", y=Value(Shape("vector", (3,)))))
    hidden = graph.add(Activation(graph.add(Product(x, Weight("first", (4, 3)), Weight("bias", (4,)))), "tanh"))
    z = graph.add(Add(graph.add(Product(hidden, Weight("second", (4, 4)))), hidden))
    graph.add(loss := SumLoss(z))
    differentiate_loss(graph, loss)
    return [function_of(operation) or type(operation).__name__ for operation in graph.pruned().operations[6:]]


@pytest.mark.parametrize(
    ("trained", "operations"),
    [
        ([], []),
        (["second"], ["LossGradient", "ProductWeightGradient"]),
        (["bias"], ["LossGradient", "ProductInputGradient", "+", "tanh'", "BiasGradient"]),
    ],
)
def test_pruning_leaves_what_the_trained_weights_need(trained, operations):
    assert backward_pass(trained) == operations


@pytest.mark.parametrize("name", DEFAULTS)
def test_an_optimizers_rule_also_runs_on_arrays(name):
    optimizer, random = create_optimizer(name), np.random.default_rng(0)
    w, state = random.normal(size=5), (0.0,) * len(optimizer.state_names)
    plain = PlainTrainer({"w": w}, name, wd=0.1)
    for t in (1, 2, 3):
        g = random.normal(size=5)
        w, state = optimizer.rule(w, g, state, Step(optimizer.learning_rate, 0.1, t))
        plain.step({"w": g}, 1)
    np.testing.assert_allclose(w, plain.weights["w"], rtol=1e-12)


def test_a_recorded_rule_does_not_depend_on_the_settings_values():
    (one, first), (other, second) = (create_optimizer("adam", beta1=beta).recorded_rule() for beta in (0.5, 0.9))
    assert one == other != create_optimizer("adamw").recorded_rule()[0]
    assert (first[0], second[0]) == (0.5, 0.9)
