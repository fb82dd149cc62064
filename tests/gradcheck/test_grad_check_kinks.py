"""Differences hold their branches, and only a kink that the reference locates widens a tolerance."""

from dataclasses import replace

import numpy as np
import pytest

from trainctl.core.shapes import Shape
from trainctl.gradcheck import report
from trainctl.gradcheck.case import Case, network_of
from trainctl.gradcheck.point import draw_point
from trainctl.gradcheck.reference import Reference
from trainctl.nn.module import Module


@pytest.mark.parametrize(
    ("layer", "x", "slopes"),
    [
        ({"type": "activation", "function": "relu"}, [3e-6, -3e-6, 1e-12, 0], [1, 0, 1, 0]),
        ({"type": "activation", "function": "leaky_relu"}, [1e-9, -1e-9, 0], [1, 0.01, 0.01]),
        ("global_max_pool", [1, 2, 2, 2 - 1e-6], [0, 1, 0, 0]),
    ],
)
def test_a_difference_keeps_to_the_documented_branch(layer, x, slopes):
    case = Case("kinks", "network", network_of([layer], {"data": Shape("sequence", (len(x), 1))}), examples=1)
    point = draw_point(case, np.random.default_rng(0))
    point = replace(point, inputs={"data": [np.float32(x)[:, None]]}, targets=[np.ones_like(point.targets[0])])
    measured = Reference(case, point, False, frozenset()).slopes({"data": np.eye(len(x))})
    np.testing.assert_allclose(measured, slopes, atol=1e-9)


def check_near_a_kink(monkeypatch, distance):
    """`scale` rounds x·w to 1 + 2⁻¹¹ in float32, and leaves 2⁻²⁴ more in float64."""
    layers = ["scale", {"type": "dense", "units": 1, "activation": "relu"}]
    case, points = Case("tipped", "dense", network_of(layers, {"data": Shape("vector", (1,))}), examples=4000), []

    def draw(*arguments):
        point = draw_point(*arguments)
        point.inputs["data"][0][:] = 1 + 2**-12 + distance
        point.targets[0][:] = 1
        point.tensors.update({"scale1.weight": np.float32([1 + 2**-12]), "dense1.weight": np.float32([[1]])})
        point.tensors["dense1.bias"][:] = -(1 + 2**-11)
        points.append(point)
        return point

    monkeypatch.setattr(report, "draw_point", draw)
    found = report.check_cases([case], ["eval"])
    assert len(points) == 1
    return found


def test_rounding_that_tips_a_kink_is_neither_a_failure_nor_a_pass(monkeypatch):
    found = check_near_a_kink(monkeypatch, 0)
    assert found["passed"] and {check["passed"] for check in found["checks"]} == {None}  # too noisy to count
    assert all(1e-4 < check["max_error"] < check["tolerance"] for check in found["checks"])


@pytest.mark.parametrize(("distance", "factor"), [(0, 2), (0.01, 1.001)])
def test_a_fault_is_not_put_down_to_a_kink(monkeypatch, distance, factor):
    backward = Module.backward
    monkeypatch.setattr(Module, "backward", lambda module, gradient: backward(module, gradient * factor))
    assert not check_near_a_kink(monkeypatch, distance)["passed"]


def test_weights_that_overflow_float32_are_damped():
    layers = [{"type": "rnn", "name": "cell", "hidden_size": 1, "activation": "relu"}]
    case = Case("explodes", "rnn", network_of(layers, {"data": Shape("sequence", (400, 1))}), examples=1)

    def draw(*arguments):
        point = draw_point(*arguments)
        point.tensors["cell.weight_hh_l0"][:] = point.tensors["cell.bias_hh_l0"][:] = 1.5
        return point

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(report, "draw_point", draw)
        assert report.check_cases([case])["passed"]
