import numpy as np
import pytest
from plain_networks import assert_close
from plain_optimizers import PlainTrainer
from safetensors.numpy import load, save

from trainctl import DivergenceError, Module, Parameter, StaleGradientError, Trainer, create_optimizer
from trainctl.core.errors import UsageError

UNIT_RATE = {"learning_rate": 1}


def pair(**options):
    return Parameter("a", 3, init="ones", **options), Parameter("b", 2, init="ones", **options)


def step(trainer, gradient=1):
    for parameter in trainer.parameters.values():
        parameter.backward(gradient)
    trainer.step(1)
    return [parameter.data.flat[0] for parameter in trainer.parameters.values()]


def test_minus_two_then_minus_three_then_stale():
    x = Parameter("x", (10,), init="zeros")
    trainer = Trainer([x], "sgd", UNIT_RATE)
    x.backward(2)
    trainer.step(1)
    assert x.data.tolist() == [-2] * 10
    x.lr_mult = 0.5
    x.backward(2)
    trainer.step(1)
    assert x.data.tolist() == [-3] * 10
    with pytest.raises(StaleGradientError, match="gradient of x is stale"):
        trainer.step(1)
    assert x.data.tolist() == [-3] * 10


def test_a_stale_gradient_stops_the_step_before_any_update_or_is_skipped_without_decay():
    a, b = pair()
    trainer = Trainer([a, b], "sgd", UNIT_RATE | {"wd": 0.5})
    a.backward(2)
    with pytest.raises(StaleGradientError, match="gradient of b is"):
        trainer.step(1)
    assert (a.data[0], a.grad[0], trainer.updates) == (1, 2, 0)
    trainer.step(1, ignore_stale_grad=True)
    assert (a.data[0], b.data[0]) == (-1.5, 1)


def test_a_layer_that_the_output_does_not_read_is_stale():
    module = Module([{"type": "scale", "name": "unused"}, {"type": "scale", "inputs": ["data"]}], (1,))
    module.backward(module.forward([[1]]))
    with pytest.raises(StaleGradientError, match=r"unused\.weight"):
        Trainer(module.parameters).step(1)


def test_step_divides_by_n_and_clears():
    a, _ = pair(grad_req="add")
    trainer = Trainer([a], "sgd", UNIT_RATE)
    for expected in (-4, -9):
        for _ in range(5):
            a.backward(100)
        trainer.step(100)
        assert (a.data[0], a.grad[0]) == (expected, 0)


def test_no_targets_make_no_update():
    a, _ = pair()
    trainer = Trainer([a], "sgd", {"wd": 1})
    a.backward(1)
    trainer.step(0)
    assert (a.data[0], a.grad[0], trainer.updates) == (1, 0, 0)


def test_a_gradient_can_be_assigned_and_changed_in_place():
    a, _ = pair(grad_req="add")
    a.backward(100)
    a.grad = [1, 2, 3]
    a.grad *= 2
    Trainer([a], "sgd", UNIT_RATE).step(1)
    assert a.data.tolist() == [-1, -3, -5]


def test_settings_are_read_at_every_step():
    a, b = pair()
    trainer = Trainer([a, b], "sgd", UNIT_RATE | {"wd": 0.5})
    assert step(trainer) == [-0.5, -0.5]
    a.wd_mult, b.lr_mult = 0, 0
    assert step(trainer) == [-1.5, -0.5]
    trainer.learning_rate, b.lr_mult, b.wd_mult = 0.25, 2, 2
    assert step(trainer) == [-1.75, -0.75]
    a.grad_req = "null"
    assert step(trainer, 3) == [-1.75, -1.875]
    assert trainer.optimizer.learning_rate == 0.25


def test_a_frozen_parameter_stands_still_outside_the_norm_and_thaws_with_its_own_count():
    (a, b), settings = pair(), {"learning_rate": 0.1, "wd": 0.1, "clip_global_norm": 3}
    b.grad_req = "null"
    trainer, plain = Trainer([b, a], "adam", settings), PlainTrainer({"a": a.data, "b": b.data}, "adam", **settings)
    for gradient, names in enumerate(["a", "a", "ab", "b", "", "ab"], 1):
        for parameter in (a, b):
            parameter.grad_req = "write"
            parameter.backward(gradient)  # a gradient left from before the freeze must not count either
            parameter.grad_req = "write" if parameter.name in names else "null"
        trainer.step(1)
        plain.step({name: np.full_like(plain.weights[name], gradient) for name in names}, 1)
        assert_close(a.data, plain.weights["a"], 1e-6)
        assert_close(b.data, plain.weights["b"], 1e-6)
    assert list(trainer.parameters) == ["b", "a"]


def test_a_layer_thaws_in_a_module_that_has_already_run():
    module = Module(["scale", "scale"], (1,), loss="output_sum")
    trainer, seen = Trainer(module.parameters, "sgd", {"learning_rate": 0.5}), []
    for request in ("null", "write", "null"):
        module.bind({"scale1.weight": request})
        module.forward([[1]], train_mode=True)
        trainer.step(module.backward().targets)
        seen.append([parameter.data.item() for parameter in module.parameters.values()])
    assert seen == [[1, 0.5], [0.75, 0], [0.75, -0.375]]


@pytest.mark.parametrize(
    "optimizer",
    [("nag", UNIT_RATE), (create_optimizer("nag", learning_rate=1),), ({"type": "nag", "learning_rate": 1},)],
)
@pytest.mark.parametrize("collect", [list, tuple, lambda both: dict(zip("xyz", [*both, both[0]], strict=True))])
def test_optimizers_by_name_or_instance_and_parameters_by_list_or_dict(optimizer, collect):
    assert step(Trainer(collect(pair()), *optimizer)) == pytest.approx([-0.9, -0.9])


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda a, b: Trainer([a], create_optimizer("sgd"), UNIT_RATE), "or a complete optimizer without settings"),
        (lambda a, b: Trainer([a], "sgd", {"lr": 1}), "learning_rate"),
        (lambda a, b: Trainer([a], "sgd", 0.1), "must be a dict"),
        (lambda a, b: Trainer([a], "adamm"), "adam"),
        (lambda a, b: Trainer([a], "sgd", {"lr_scheduler": "cosine"}), "needs total_updates"),
        (lambda a, b: Trainer(a), "list or a dict"),
        (lambda a, b: Trainer({a, b}), "list or a dict"),
        (lambda a, b: Trainer([a.data]), "list or a dict"),
        (lambda a, b: Trainer([a, Parameter("a", 1)]), "same name"),
        (lambda a, b: Trainer([a, Parameter("c", 1, contexts=2)]), "same contexts"),
        (lambda a, b: Trainer([a], kvstore={"contexts": 2}), "contexts=2"),
        (lambda a, b: Trainer([a], kvstore={"compression": {"threshold": 1}}), "two replicas"),
        (lambda a, b: Trainer([a]).step(-1), "number of labels"),
        (lambda a, b: Trainer([a]).step(float("nan")), "number of labels"),
        (lambda a, b: setattr(a, "lr_mult", 1e39), "finite number"),
        (lambda a, b: a.backward(None), "real numbers"),
        (lambda a, b: a.backward(b.data), r"\(3,\), not \(2,\)"),
    ],
)
def test_mistakes_are_named(make, message):
    with pytest.raises(UsageError, match=message):
        make(*pair())


def test_a_schedule_builds_on_the_current_base_rate():
    trainer = Trainer(
        [Parameter("x", 1)], "sgd", UNIT_RATE | {"lr_scheduler": {"type": "poly", "power": 1}}, total_updates=4
    )
    assert (step(trainer), trainer.current_rate) == ([-0.75], 0.75)
    trainer.learning_rate = 2
    assert (step(trainer), trainer.current_rate) == ([-1.75], 1)


@pytest.mark.parametrize("stype", ["default", "row_sparse"])
@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_nan_stops_before_the_update_and_training_can_go_on(value, stype):
    trainer, unharmed = (Trainer([pair()[0], Parameter("bad", (2, 2), grad_stype=stype)], "adam") for _ in range(2))
    for each in (trainer, unharmed):
        step(each)
    a, bad = trainer.parameters.values()
    a.backward(5)
    bad.backward([[1, 1], [1, value]])
    with pytest.raises(DivergenceError, match=r"update 2: .* gradient of bad"):
        trainer.step(1)
    for each in (trainer, unharmed):
        for parameter in each.parameters.values():
            parameter.grad_req = "add"
    assert step(trainer, 3) == step(unharmed, 3)
    np.testing.assert_equal(trainer.state_dict(), unharmed.state_dict())


@pytest.mark.parametrize("kvstore", [None, {"compression": {"threshold": 0.7}}])
@pytest.mark.parametrize("saved_after", [0, 2])
def test_a_saved_state_rewinds_a_trainer(kvstore, saved_after):
    module, random = Module([{"type": "dense", "units": 3}], (2,), contexts=2), np.random.default_rng(0)
    trainer, x = Trainer(module.parameters, "adam", kvstore=kvstore), random.normal(size=(4, 2))

    def train(steps):
        for _ in range(steps):
            module.backward(module.forward(x))
            trainer.step(4)
        return module.state_dict()

    weights, saved = train(saved_after), trainer.state_dict()
    expected = train(3)
    module.load_state_dict(weights)
    trainer.load_state_dict(load(save(saved)))
    np.testing.assert_equal(train(3), expected)


def test_a_refused_state_changes_nothing():
    trainer = Trainer(pair(), "adam")
    step(trainer)
    old = trainer.state_dict()
    step(trainer)
    current = trainer.state_dict()
    with pytest.raises(UsageError, match=r"b\.variance"):
        trainer.load_state_dict(old | {"b.variance": np.zeros(5)})
    np.testing.assert_equal(trainer.state_dict(), current)
