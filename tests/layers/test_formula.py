"""The formula layer: values and slopes beside float64, the usual traps, its names, and its errors."""

import math

import numpy as np
import onnxruntime
import pytest
import yaml
from trained_runs import run_command

import trainctl
from trainctl import Module
from trainctl.core.errors import ConfigError


def formula(expression, **settings):
    return {"type": "formula", "expression": expression, **settings}


def values_and_slopes(expression, x):
    x = np.atleast_2d(np.array(x, np.float32))
    module = Module([formula(expression)], x.shape[1:])
    y = module.forward(x)
    return y, module.input_gradients(np.ones_like(y))["data"]


def by_selector(expressions):
    """One expression for all, so that one kernel serves: `which` chooses, and the others must leave no trace."""
    whole = " + ".join(f"where(which == {place}, {each}, 0)" for place, each in enumerate(expressions))
    module = None

    def run(expression, x):
        nonlocal module
        module = module or Module([formula(whole, inputs=["x", "which"])], {"x": (1,), "which": (1,)})
        x = np.array(x, np.float32)[:, None]
        y = module.forward({"x": x, "which": np.full_like(x, list(expressions).index(expression))})
        return y[:, 0], module.input_gradients(np.ones_like(y))["x"][:, 0]

    return run


WIDE = np.geomspace(1e-30, 1e30, 601)
SIGNED = np.concatenate([-np.geomspace(1e-6, 4, 300), np.geomspace(1e-6, 4, 300)])
SMOOTH = {  # the function, its slope, and where
    "log(x)": (np.log, np.reciprocal, [*WIDE, 1, 1.0001, 0.9999]),
    "exp(x)": (np.exp, np.exp, np.linspace(-80, 88.5, 601)),
    "sin(x)": (np.sin, np.cos, [*SIGNED, *np.geomspace(4, 1e6, 300)]),
    "cos(x)": (np.cos, lambda x: -np.sin(x), [*SIGNED, *np.geomspace(4, 1e6, 300)]),
    "erf(x)": (np.vectorize(math.erf), lambda x: 2 / math.sqrt(math.pi) * np.exp(-x * x), SIGNED),
    "x ** -3": (lambda x: x**-3, lambda x: -3 * x**-4, SIGNED),
    "x ** (which - 3)": (lambda x: x**3, lambda x: 3 * x**2, [*SIGNED, 0]),
    "x ** 1.5": (lambda x: x**1.5, lambda x: 1.5 * x**0.5, [*np.abs(SIGNED), 0]),
}
smooth = by_selector(SMOOTH)


@pytest.mark.parametrize("expression", SMOOTH)
def test_functions_have_their_values_and_slopes(expression):
    function, slope, points = SMOOTH[expression]
    x = np.array(points, np.float32).astype(np.float64)
    values, slopes = smooth(expression, points)
    np.testing.assert_allclose(values, function(x), rtol=5e-6)
    np.testing.assert_allclose(slopes, slope(x), rtol=5e-6)


def test_what_is_not_a_finite_number_shows():
    np.testing.assert_array_equal(smooth("log(x)", [-1, 0])[0], [np.nan, -np.inf])
    np.testing.assert_array_equal(smooth("exp(x)", [89, 1000, -1000])[0], [np.inf, np.inf, 0])
    assert np.isnan(smooth("x ** 1.5", [-1])[0]).all()


def test_kinks_and_branches_that_are_not_taken():
    cases = {  # at -4, 0 and 4
        "where(x > 0, sqrt(x), x ** 2)": ([16, 0, 2], [-8, 0, 0.25]),
        "maximum(x, 0)": ([0, 0, 4], [0, 1, 1]),
        "minimum(0, x)": ([-4, 0, 0], [1, 0, 0]),
        "minimum(1 / x, 0.125)": ([-0.25, 0.125, 0.125], [-0.0625, 0, 0]),
        "maximum(0, sqrt(x + 0.25 * x * x * x + 16))": ([np.nan, 4, 6], None),
        "abs(x)": ([4, 0, 4], [-1, 0, 1]),
        "(x >= 0) - (x != 4)": ([-1, 0, 1], [0, 0, 0]),
    }
    run = by_selector(cases)
    for expression, (values, slopes) in cases.items():
        found = run(expression, [-4, 0, 4])
        np.testing.assert_array_equal(found[0], values, expression)
        assert slopes is None or found[1].tolist() == slopes, expression


def test_the_first_of_equal_maxima_gets_the_gradient():
    x = np.full((3, 37), -2.0)
    x[0, [5, 21, 36]], x[1, [20, 35]] = 1, -1
    values, slopes = values_and_slopes("max(x * 0.3 + 1)", x)
    np.testing.assert_allclose(values, np.repeat([[1.3], [0.7], [0.4]], 37, 1), rtol=1e-6)
    np.testing.assert_allclose(slopes, 37 * 0.3 * np.eye(37)[[5, 20, 0]], rtol=1e-6)


def test_a_feature_whose_branch_is_not_taken_still_counts_in_a_sum_that_is():
    x = np.array([[-1.0, 2, 0.5], [-1, -2, -3]])
    shares = np.exp(x) / np.exp(x).sum(1, keepdims=True)
    taken, squares = (shares * (x > 0)).sum(1, keepdims=True), (x * x).sum(1, keepdims=True)
    _, slopes = values_and_slopes("where(x > 0, sum(x * x) * softmax(x), 0)", x)
    np.testing.assert_allclose(slopes, 2 * x * taken + squares * shares * ((x > 0) - taken), rtol=1e-5)


def test_inputs_keep_their_names_in_a_block_and_weights_start_as_told():
    second = formula("twice - input * w", inputs=["input", "twice"], weights={"w": {"type": "constant", "value": 5}})
    inner = [formula("input * 2", name="twice"), second]
    layers = [{"type": "block", "name": "body", "repeat": 2, "layers": inner}]
    module = Module([*layers, formula("a * 2", inputs=["body.1.formula2"], names=["a"])], (3,))
    assert module.forward(np.array([[1, 2, 3]], np.float32)).tolist() == [[18, 36, 54]]


def test_folds_of_a_formula_that_needs_positive_numbers_are_checked_stored_and_exported(tmp_path):
    x = np.random.default_rng(0).uniform(0.5, 2, (40, 3)).astype(np.float32)
    np.savez(tmp_path / "d.npz", x=x, y=x.sum(1))
    network = [formula("log(data) * sum(w)", weights={"w": "ones"}), {"type": "dense", "units": 1}]
    data = {"source": "npz", "train": "d.npz"}
    config = {"data": data, "network": network, "loss": "mse", "optimizer": "sgd", "train": {"epochs": 1, "threads": 1}}
    path, run, exported = (str(tmp_path / name) for name in ("config.yaml", "run", "m.onnx"))
    (tmp_path / "config.yaml").write_text(yaml.safe_dump(config))
    assert "formula1 (formula)" in run_command("grad-check", path, "--jobs", 1).output
    run_command("train", path, "--out", run, "--set", "data.folds=2")
    run_command("export", run, "--out", exported)
    found = onnxruntime.InferenceSession(exported).run(["output"], {"data": x})[0]
    np.testing.assert_allclose(found, trainctl.load(run).predict(x).outputs, atol=1e-5)


@pytest.mark.parametrize(
    ("layer", "message"),
    [
        (formula("x * gama"), r"unknown name 'gama' at character 5 .*\n    x \* gama\n        \^"),
        (formula("é + sinn(x)", names=["é"]), "unknown function 'sinn' at character 5 .* Did you mean 'sin'"),
        (formula("x +"), r"something is missing\) at character 4"),
        (formula("x ^ 2"), r"x \*\* 2"),
        (formula("x # + 1"), "cannot use '#'"),
        (formula("max(x, 0)"), r"use maximum\(a, b\)"),
        (formula("0 < x < 1"), "chain of comparisons"),
        (formula("x.__class__"), "not arithmetic"),
        (formula("exit(1)"), "unknown function 'exit'"),
        (formula("x * 1e39"), "too large"),
        (formula("x * 1j"), "not arithmetic at character 5"),
        (formula("(" * 5000 + "x" + ")" * 5000), "the limit is 1,000"),
        (formula("(" * 400 + "x" + ")" * 400), "too many nested"),
        (formula("-" * 990 + "x"), "limit of 100 operations|nested too deeply"),
        (formula("sum(" * 9 + "x" + ")" * 9), "limit of 8"),
        (formula("1"), "does not use 'data'"),
        (formula("x", weights={"w": "ones"}), "does not use 'w'"),
        (formula("x", weights={"lambda": "ones"}), "cannot call a weight 'lambda'"),
        (formula("x * w", weights={"w": "least_squares"}), "cannot start a weight"),
        (formula("data", inputs=["data", "data"]), r"names: \[a, b\]"),
        (formula("a", names=["a", "b"]), "2 names for 1 input"),
    ],
)
def test_bad_formulas_are_explained(layer, message):
    with pytest.raises(ConfigError, match=message):
        Module([layer], (3,))
