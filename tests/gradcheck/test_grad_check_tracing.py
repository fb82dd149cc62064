"""The gradients that tracing finds in a reference are the slopes of that reference."""

import math

import numpy as np
import pytest

from trainctl.core.errors import TrainctlError
from trainctl.gradcheck.library import sample_case
from trainctl.gradcheck.point import draw_point, joined
from trainctl.gradcheck.reference import EPOCH, Reference
from trainctl.gradcheck.updates import arithmetic
from trainctl.gradcheck.updates.traced import Tape, Traced, recomputed
from trainctl.nn.layers import Layer, attention
from trainctl.nn.layers.activation import reference_activation
from trainctl.nn.layers.base import Mode
from trainctl.nn.reference import reference_forward

SAMPLES = [
    sample_case(name, sample)
    for name, layer in Layer.by_tag().items()
    if layer.__module__.startswith("trainctl.")
    for sample in layer.samples()
]


@pytest.mark.parametrize("case", SAMPLES, ids=lambda case: case.name)
def test_every_layer(case, monkeypatch):
    monkeypatch.setattr(attention, "_SCORES_AT_ONCE", 50)  # several blocks of queries
    random, tape = np.random.default_rng(0), Tape()
    point = draw_point(case, random)
    tensors = {name: Traced(values.astype(float), tape, True) for name, values in point.tensors.items()}
    numbers = {
        name: [Traced(x.astype(float), tape, True) for x in point.inputs[name]] for name in case.network.number_inputs
    }
    mode = Mode(True, point.seed, EPOCH, range(len(point)), argmax=arithmetic.argmax, recomputed=recomputed)
    outputs = reference_forward(case.network, tensors, point.inputs | numbers, mode)
    tape.backward(outputs, point.targets)

    monkeypatch.undo()
    reference = Reference(case, point, True, frozenset())
    np.testing.assert_allclose(joined([y.value for y in outputs]), reference.base.outputs, atol=1e-12)
    for name, parts in (numbers | {name: [tensor] for name, tensor in tensors.items()}).items():
        gradient = joined([np.zeros(part.shape) if part.gradient is None else part.gradient for part in parts])
        direction = random.normal(size=(1, gradient.size)) / math.sqrt(gradient.size)
        np.testing.assert_allclose(direction @ gradient, reference.slopes({name: direction}), rtol=1e-6, atol=1e-7)


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x[0] @ x.T @ x @ x[1][:, None],
        lambda x: (x @ x[2]) ** 3,
        lambda x: 2.0**x / abs(x),
        lambda x: x[[0, 0, 2]].var(1) + x[x[:, 0] > -9].mean(1),
    ],
)
def test_what_a_new_layer_may_use(function):
    x, direction = np.random.default_rng(0).normal(size=(2, 3, 4))
    traced = Traced(x, tape := Tape(), True)
    tape.backward([y := function(traced)], [np.ones(y.shape)])
    slope = (function(x + 1e-6 * direction) - function(x - 1e-6 * direction)).sum() / 2e-6
    assert (traced.gradient * direction).sum() == pytest.approx(slope, rel=1e-6)


@pytest.mark.parametrize("function", [np.asarray, np.arctan, np.cumsum, lambda x: np.add(x, 1, out=x)])
def test_a_gradient_is_never_lost_in_silence(function):
    with pytest.raises(TrainctlError, match="has no gradient"):
        function(Traced(np.ones(3), Tape(), True))


def test_the_references_gelu_is_exact():
    x = np.r_[np.linspace(-9, 9, 4001), 1e-20, 1e6, -1e6]
    wanted = [each * (1 + math.erf(each / math.sqrt(2))) / 2 for each in x]
    np.testing.assert_allclose(reference_activation("gelu", x, 0, Mode()), wanted, rtol=1e-13, atol=1e-13)
