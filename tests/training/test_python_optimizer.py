"""A Trainer with an update rule or a schedule that is written in Python."""

import copy
from pathlib import Path

import numpy as np
import pytest
from plain_networks import assert_close
from python_rules import Adam, Failing

from trainctl import DivergenceError, Module, Optimizer, Parameter, RowSparse, Trainer, create_optimizer
from trainctl.core.errors import UsageError

LAYERS = [
    {"type": "embedding", "name": "table", "input_dim": 9, "output_dim": 4, "sparse_grad": True},
    {"type": "dense", "name": "out", "units": 3},
]
SETTINGS = {"learning_rate": 0.1, "wd": 0.2, "rescale_grad": 3, "clip_global_norm": 0.5, "clip_gradient": 0.2}


def new_module(**options):
    module = Module(LAYERS, (), loss="softmax_cross_entropy", **options)
    module.bind(grad_req="add")
    return module


def step(module, trainer, seed):
    for ids in np.random.default_rng(seed).integers(0, 9, (2, 3)):
        module.forward(ids, train_mode=True)
        module.backward(labels=ids % 3)
    trainer.step(6)
    return module.state_dict() | trainer.state_dict()


def rule(update, create_state=lambda name, weight: None, **settings):
    methods = {"update": staticmethod(update), "create_state": staticmethod(create_state)}
    return type("Rule", (Optimizer,), methods)(**settings)


@pytest.mark.parametrize("lazy", [True, False])
@pytest.mark.parametrize("kvstore", [{"update_on_kvstore": True}, {"compression": {"threshold": 0.1}}])
def test_a_rule_gets_all_that_a_built_in_one_does(lazy, kvstore):
    settings, results = SETTINGS | {"lazy_update": lazy, "lr_scheduler": "cosine"}, []
    for optimizer in (Adam(**settings), create_optimizer("adam", **settings)):
        module = new_module(contexts=2)
        trainer = Trainer(module.parameters, optimizer, kvstore=kvstore, total_updates=8)
        module.parameters["out.weight"].lr_mult, module.parameters["table.weight"].wd_mult = 0.5, 3
        for seed in range(5):
            module.bind({"out.bias": "null" if seed < 2 else "add"})
            step(module, trainer, seed)
        results.append(module.state_dict())
    for name, values in results[0].items():
        assert_close(values, results[1][name], 1e-5)


def test_a_lazy_rule_sees_the_touched_rows_of_the_weight_and_of_state_by_row():
    def update(name, weight, grad, state, step):
        seen.append((step.rows.tolist(), grad.tolist(), [array.shape for array in state]))
        by_row, whole = state
        by_row += 1
        whole += 1
        weight -= by_row[:, None]

    table, seen = Parameter("table", (4, 2), grad_stype="row_sparse"), []
    trainer = Trainer([table], rule(update, lambda name, weight: (np.zeros(4), np.zeros((1, 2)))))
    for ids in ([3, 1, 3], [], [1]):
        table.backward(RowSparse(ids, np.ones((len(ids), 2)), table.shape))
        trainer.step(2)
    assert seen == [([1, 3], [[0.5, 0.5], [1, 1]], [(2,), (1, 2)]), ([1], [[0.5, 0.5]], [(1,), (1, 2)])]
    assert table.data[:, 0].tolist() == [0, -3, 0, -1]
    assert trainer.state_dict()["table.state.1"].tolist() == [[2, 2]]


@pytest.mark.parametrize("make", [Adam, lambda: "adam"])
@pytest.mark.parametrize("saved_after", [0, 2])
def test_saved_states_and_copies_go_on_to_the_same_bits(make, saved_after):
    module = new_module()
    trainer = Trainer(module.parameters, make())
    for seed in range(saved_after):
        step(module, trainer, seed)
    trainer.save_states("trainer.states")
    weights, twins = module.state_dict(), copy.deepcopy((module, trainer))
    expected = step(module, trainer, 7)
    np.testing.assert_equal(step(*twins, 7), expected)
    for resumed in (trainer, Trainer(module.parameters, make())):
        module.load_state_dict(weights)
        resumed.load_states("trainer.states")
        np.testing.assert_equal(step(module, resumed, 7), expected)


def test_states_that_do_not_fit_are_refused():
    module = new_module()
    step(module, other := Trainer(module.parameters, "adam"), 0)
    other.save_states("adam.states")
    Path("pickled.states").write_bytes(b"\x80\x03}q\x00.")
    trainer = Trainer(module.parameters, Adam())
    for path, message in [
        ("adam", r"is missing table\.weight\.state\.mean"),
        ("pickled", "not written by"),
        ("no", "read"),
    ]:
        with pytest.raises(UsageError, match=message):
            trainer.load_states(f"{path}.states")
    assert trainer.updates == 0


@pytest.mark.parametrize("failure", [ZeroDivisionError("mine"), None])
@pytest.mark.parametrize("update", [1, 2])
def test_an_exception_or_a_nan_in_the_rule_changes_nothing(failure, update):
    harmed, unharmed = new_module(), new_module()
    trainer = Trainer(harmed.parameters, Failing(at=("out.bias", update), failure=failure))
    other = Trainer(unharmed.parameters, Adam())
    for seed in range(update - 1):
        step(harmed, trainer, seed), step(unharmed, other, seed)
    with pytest.raises(type(failure) if failure else DivergenceError, match=r"mine|made out\.bias NaN") as caught:
        step(harmed, trainer, 8)
    assert failure in (None, caught.value)
    np.testing.assert_equal(step(harmed, trainer, 9), step(unharmed, other, 9))


def test_the_learning_rate_is_one_for_the_trainer_and_the_rule():
    x, optimizer = Parameter("x", 1), rule(lambda name, weight, grad, state, step: weight.fill(step.lr))
    trainer = Trainer([x], optimizer)
    for owner, rate in [(trainer, 2), (optimizer, 3), (trainer, 4)]:
        owner.learning_rate = rate
        x.backward(1)
        trainer.step(1)
        assert x.data[0] == trainer.learning_rate == optimizer.learning_rate == rate
    assert trainer.optimizer is optimizer


@pytest.mark.parametrize(
    "given",
    [
        lambda function: ("sgd", {"lr_scheduler": function}),
        lambda function: (create_optimizer("sgd", lr_scheduler=function),),
        lambda function: (rule(lambda name, w, g, state, step: np.subtract(w, step.lr * g, w), lr_scheduler=function),),
    ],
)
def test_a_function_gives_each_updates_rate_and_is_asked_once(given):
    x, asked = Parameter("x", 1, lr_mult=2), []
    trainer = Trainer([x], *given(function := lambda update: asked.append(update) or np.array(10.0**update)))
    for n in (1, 0, 1, 1):
        x.backward(1)
        trainer.step(n)
    assert (x.data[0], trainer.current_rate, asked) == (-2220, 1000, [1, 2, 3])
    assert trainer.optimizer.lr_scheduler is function
    with pytest.raises(UsageError, match="gives every rate"):
        trainer.learning_rate = 1


def keeps(name, weight, grad, state, step):
    """Changes nothing."""


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: Adam, r"an instance .* Adam\("),
        (lambda: Optimizer(), r"must define update\(self, name, weight, grad, state, step\)"),
        (lambda: rule(lambda index, weight, grad, state: None), "must define update"),
        (lambda: rule(keeps, lambda weight: None), r"must define create_state\(self, name, weight\)"),
        (lambda: Adam(lr=1), "Adam has no setting 'lr'. Did you mean 'learning_rate'"),
        (lambda: Adam(wd=-1), "wd: must be at least 0"),
        (lambda: rule(lambda name, weight, grad, state, step: weight - grad), "in place"),
        (lambda: rule(keeps, lambda name, weight: {"kind": "fast"}), r"x\.state\.kind is str"),
        (
            lambda: rule(lambda name, w, g, state, step: state.update(m=g), lambda name, w: {}),
            r"x\.state\.m was absent",
        ),
        (lambda: rule(lambda name, w, g, state, step: state.update(m=0.5), lambda name, w: {"m": 0}), "was int64"),
        (lambda: {"type": "sgd", "lr_scheduler": lambda: 1}, "must take one argument"),
        (lambda: {"type": "sgd", "lr_scheduler": lambda update: None}, "for update 1 must be a finite number"),
        (lambda: {"type": "sgd", "lr_scheduler": lambda update: np.nan}, "for update 1 must be a finite number"),
        (lambda: {"type": "python", "name": "Adam"}, "needs the optimizer Adam from Python"),
    ],
)
def test_mistakes_are_named(make, message):
    x = Parameter("x", 2)
    x.backward(1)
    with pytest.raises(UsageError, match=message):
        Trainer([x], make()).step(1)
    assert not x.data.any()
