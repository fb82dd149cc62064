"""grad-check passes what is right, and fails each fault that is planted in the engine."""

import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import yaml
from click.testing import CliRunner
from safetensors.numpy import load_file
from trainctl.nn.layers.plan import Plan

from trainctl.cli.main import main
from trainctl.core.shapes import Shape
from trainctl.gradcheck import report
from trainctl.gradcheck.case import Case, network_of
from trainctl.gradcheck.differences import Reference
from trainctl.gradcheck.point import draw_point
from trainctl.nn.layers import Layer, dropout
from trainctl.nn.layers.scale import Scale
from trainctl.nn.losses import Loss
from trainctl.nn.module import Module
from trainctl.nn.objective import Objective
from trainctl.nn.parameter import Parameter

SMALL = [
    {"type": "dense", "name": "first", "units": 5, "activation": "tanh"},
    {"type": "dropout", "name": "drop", "rate": 0.3},
    {"type": "dense", "name": "last", "units": 3},
]
WHOLE = "whole network (dense, dropout)"


def run(*arguments, status=0):
    result = CliRunner().invoke(main, list(arguments), catch_exceptions=False)
    assert result.exit_code == status, result.output
    return result


def checked(*arguments, status=0):
    found = json.loads(run("grad-check", *arguments, "--json", status=status).stdout)
    assert found["passed"] is (status == 0)
    return found


def failures(*arguments):
    return [check for check in checked(*arguments, status=1)["checks"] if not check["passed"]]


def values(checks, key):
    return {check[key] for check in checks}


def config(network=SMALL, loss="softmax_cross_entropy", **arrays):
    arrays = {"x": np.random.default_rng(0).normal(size=(6, 4)), "y": np.arange(6) % 3} | arrays
    np.savez("data.npz", **arrays)
    settings = {"data": {"source": "npz", "train": "data.npz"}, "network": network, "loss": loss, "optimizer": "sgd"}
    Path("config.yaml").write_text(yaml.safe_dump(settings | {"train": {"epochs": 1, "threads": 1}}))
    return "config.yaml"


def after_backward(monkeypatch, fault):
    """Calls `fault(parameter, its gradient before the pass)` for each parameter, after each backward pass."""
    real = Module.backward

    def backward(module, *arguments, **options):
        before = {parameter: parameter.grad.copy() for parameter in module.parameters.values()}
        result = real(module, *arguments, **options)
        for parameter, old in before.items():
            fault(parameter, old)
        return result

    monkeypatch.setattr(Module, "backward", backward)


def test_the_whole_library_passes():
    checks = checked()["checks"]
    assert values(checks, "operator") == {*Layer.members(), *Loss.members(), "network"}
    for name in values(checks, "name"):
        own = [(check["mode"], check["grad_req"]) for check in checks if check["name"] == name]
        assert own == [(mode, request) for mode in ("train", "eval") for request in ("write", "add", "null")]
    assert all(check["operator"] in check["name"] for check in checks if check["operator"] != "network")
    assert {check["operator"] for check in checks if check["sampled"]} == {"dense", "lstm", "gru", "rnn"}
    assert 0 < max(values(checks, "max_error")) < 1e-4


def test_a_wrong_backward_is_caught_and_placed(monkeypatch):
    record = Plan.record

    def forgetful(plan, output, inputs, tensors, *ways_back):
        if plan.label[0] == "drop":  # hands the gradient on without its mask
            return record(plan, output, inputs, tensors, lambda back, dy: back.give(inputs[0], dy))
        return record(plan, output, inputs, tensors, *ways_back)

    monkeypatch.setattr(Plan, "record", forgetful)
    failed = failures(config())
    assert values(failed, "name") == {"drop (dropout)", WHOLE}
    assert values(failed, "mode") == {"train"}
    checked("config.yaml", "--mode", "eval")
    shown = run("grad-check", "config.yaml", status=1).stdout
    assert "FAILED drop (dropout), train mode, write: the gradient of data" in shown
    assert "4 of 42 checks failed" in shown


def test_a_gradient_that_is_a_thousandth_too_large_is_caught(monkeypatch):
    def fault(parameter, old):
        if parameter.grad_req == "write" and parameter.name.endswith("bias"):
            parameter.grad[...] *= 1.001

    after_backward(monkeypatch, fault)
    assert "write" in values(failures("--only", "layer_norm"), "grad_req")


def test_one_wrong_element_of_a_sampled_tensor_is_caught(monkeypatch):
    def fault(parameter, old):
        if parameter.name == "wide.weight" and not parameter.is_frozen:
            parameter.grad[1234, 2] += 0.5

    path = config([{"type": "dense", "name": "wide", "units": 3000}], loss="output_sum")
    assert any("are sampled" in note for note in checked(path)["notes"])
    after_backward(monkeypatch, fault)
    failed = [check for check in failures(path) if check["name"] == "wide (dense)" and check["grad_req"] == "write"]
    assert values(failed, "sampled") == {True}


def test_an_add_that_overwrites_is_caught(monkeypatch):
    def fault(parameter, old):
        if parameter.grad_req == "add":
            parameter.grad[...] -= old

    after_backward(monkeypatch, fault)
    assert values(failures("--only", "dense"), "grad_req") == {"add"}


def test_a_write_that_multiplies_the_old_gradient_by_zero_is_caught(monkeypatch):
    after_backward(monkeypatch, lambda parameter, old: np.add(parameter.grad, 0 * old, out=parameter.grad))
    failed = failures("--only", "scale")
    assert values(failed, "grad_req") == {"write"}
    assert all("over NaN" in worst for worst in values(failed, "worst"))


def test_a_null_that_writes_is_caught(monkeypatch):
    monkeypatch.setattr(Parameter, "is_frozen", False)
    assert values(failures("--only", "scale"), "grad_req") == {"null"}


def test_masks_that_depend_on_the_micro_batch_are_caught(monkeypatch):
    drop = dropout.drop

    def by_place(plan, *arguments):
        examples, plan.examples = plan.examples, plan.places
        dropped = drop(plan, *arguments)
        plan.examples = examples
        return dropped

    monkeypatch.setattr(dropout, "drop", by_place)
    failed = failures("--only", "dropout")
    assert (values(failed, "mode"), values(failed, "grad_req")) == ({"train"}, {"add"})


def test_a_wrong_forward_is_caught(monkeypatch):
    right = Scale.reference_example
    monkeypatch.setattr(Scale, "reference_example", lambda *arguments: right(*arguments) + 0.01)
    assert all(worst.startswith("the output") for worst in values(failures("--only", "scale"), "worst"))


def test_an_eval_pass_that_moves_statistics_is_caught(monkeypatch):
    backward = Module.backward

    def drifting(module, gradient):
        backward(module, gradient)
        module.tensors["batch_norm1.running_mean"].data += 1e-3

    monkeypatch.setattr(Module, "backward", drifting)
    failed = [check for check in failures("--only", "batch_norm") if check["grad_req"] == "write"]
    assert values(failed, "mode") == {"eval"}


def test_a_loss_that_ignores_its_class_weights_is_caught(monkeypatch):
    path = config(loss={"type": "softmax_cross_entropy", "class_weight": "balanced"}, y=np.array([0, 0, 0, 0, 1, 2]))
    checked(path)
    monkeypatch.setattr(Objective, "for_module", lambda loss, output: Objective(loss, output))
    assert values(failures(path), "name") == {"loss (softmax_cross_entropy)"}


def test_a_layer_without_samples_is_an_error(monkeypatch):
    monkeypatch.setattr(Scale, "samples", Layer.samples)
    assert "give Scale a samples() method" in run("grad-check", status=1).stderr


def test_differences_step_around_kinks():
    case = Case(
        "relu", "activation", network_of([{"type": "activation", "function": "relu"}], {"data": Shape("vector", (4,))})
    )
    point = draw_point(case, np.random.default_rng(0))
    near = replace(point, inputs={"data": [np.float32([3e-6, -3e-6, 1e-12, 0])] * len(point)})
    slopes = Reference(case, near, False, frozenset()).slopes({"data": np.zeros(4 * len(point))})["data"]
    np.testing.assert_allclose(slopes.values.reshape(-1, 4), np.array(point.targets) * [1, 0, 1, 0], atol=1e-6)


def test_a_point_where_rounding_tips_a_kink_is_drawn_again(monkeypatch):
    network = network_of(
        ["scale", {"type": "dense", "units": 1, "activation": "relu"}], {"data": Shape("vector", (1,))}
    )
    case, points = Case("tipped", "dense", network), []

    def draw(case, random):
        point = draw_point(case, random)
        if not points:  # scale rounds x·w to 1 + 2⁻¹¹ in float32, and leaves 2⁻²⁴ more in float64
            point.inputs["data"][0][:] = 1 + 2**-12
            point.tensors.update({"scale1.weight": np.float32([1 + 2**-12]), "dense1.weight": np.float32([[1]])})
            point.tensors["dense1.bias"][:] = -(1 + 2**-11)
        points.append(point)
        return point

    monkeypatch.setattr(report, "draw_point", draw)
    found = report.check_cases([case])
    assert found["passed"] and len(points) == 2
    assert "passed at random point 2" in found["notes"][0]


def test_a_run_is_checked_at_its_own_weights_without_its_data(monkeypatch):
    run("train", config(), "--out", "run")
    Path("data.npz").unlink()
    loaded, load = [], Module.load_state_dict
    monkeypatch.setattr(
        Module, "load_state_dict", lambda module, tensors: loaded.append(tensors) or load(module, tensors)
    )
    checks = checked("run", "--mode", "eval")["checks"]
    assert values(checks, "mode") == {"eval"} and WHOLE in values(checks, "name")
    np.testing.assert_array_equal(loaded[-1]["last.weight"], load_file("run/model.safetensors")["last.weight"])


def test_a_text_network_with_a_huge_table_a_wide_window_and_an_unused_layer():
    network = [
        {"type": "embedding", "name": "[red]words", "input_dim": 10**9, "output_dim": 3, "sparse_grad": True},
        {"type": "dense", "name": "spare", "units": 2},
        {"type": "conv1d", "inputs": ["[red]words"], "channels": 2, "kernel": 5, "activation": "relu"},
        "global_max_pool",
        {"type": "dense", "units": 3},
    ]
    path = config(network, x=np.arange(48).reshape(6, 8), lengths=np.array([5, 6, 7, 8, 8, 8]))
    shown = run("grad-check", path, "--set", "train.ignore_stale_grad=true").stdout
    assert "[red]words.weight is sampled: the first 1,000 of its 1,000,000,000 rows" in shown
    assert "spare is not checked" in shown and "checks passed" in shown


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["missing.yaml"], "missing.yaml"),
        (["."], "holds no run"),
        (["--only", "lsmt"], "lstm"),
        (["config.yaml", "--only", "dense"], "--only"),
        (["--set", "seed=1"], "--set changes a config"),
        (["config.yaml", "--set", "network.first.units=2000000000"], "of memory"),
    ],
)
def test_bad_usage(arguments, message):
    config()
    assert message in run("grad-check", *arguments, status=2).stderr
