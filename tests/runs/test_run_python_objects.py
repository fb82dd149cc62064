"""`train` with an optimizer, a schedule and callbacks from Python."""

import sys
from pathlib import Path

import numpy as np
import pytest
from launchers import MPIEXEC
from python_rules import Adam, Failing
from small_runs import (
    TRAINCTL,
    assert_same_bits,
    classifier,
    largest_difference,
    records,
    run_process,
    snapshot,
    tagger,
    write_config,
)

from trainctl import DivergenceError, load, train
from trainctl.core.errors import UsageError
from trainctl.store.folder import RunFolder

FOLDS = {"validation": None, "folds": 2}


def halving(update):
    return 0.04 * 0.5 ** ((update - 1) // 4)


def test_a_rule_and_a_function_train_as_their_built_in_twins_do():
    rules = [
        {"match": "dense1.*", "lr_mult": 0.5, "wd_mult": 2},
        {"match": "lstm1.*", "grad_req": None, "until_epoch": 1},
    ]
    settings = {"learning_rate": 0.04, "wd": 0.01, "clip_global_norm": 0.3}
    schedule = {"lr_scheduler": {"type": "factor", "every": 4, "factor": 0.5}}
    config = tagger(optimizer=settings | schedule, params=rules, train={"threads": 2})
    built_in = train(config).run
    runs = [
        train(config | {"optimizer": Adam(**settings, lr_scheduler=halving)}).run,
        train(config | {"optimizer": {"type": "adam", "lr_scheduler": halving} | settings}).run,
        train(write_config(config), optimizer=Adam(learning_rate=0.04)).run,  # the section's other keys stay
    ]
    for run in runs:
        assert largest_difference(run, built_in) < 1e-4
        assert records(run) == [pytest.approx(record, abs=1e-4) for record in records(built_in)]


@pytest.mark.parametrize("data", [{}, FOLDS])
def test_such_a_run_resumes_with_its_objects_and_not_without(data):
    config, objects = classifier(data=data), {"optimizer": Adam(), "lr_scheduler": halving}
    unbroken = train(config, "unbroken", ["optimizer.wd=0.1"], **objects).run
    train(config, "run", ["optimizer.wd=0.1", "train.max_updates=7"], **objects)
    before = snapshot("run")
    for given, message in [
        (
            {},
            r"Adam and the lr_scheduler halving .*resume=True, optimizer=Adam\(\.\.\.\), lr_scheduler=halving",
        ),
        ({"optimizer": Adam()}, "needs the lr_scheduler halving from Python"),
        (objects | {"optimizer": Failing()}, 'optimizer.name from "Adam" to "Failing"'),
        (objects | {"optimizer": type("Adam", (Adam,), {"create_state": lambda *_: 0})()}, "does not fit Adam"),
    ]:
        with pytest.raises(UsageError, match=message):
            train(out="run", resume=True, **given)
    assert snapshot("run") == before
    train(out="run", resume=True, **objects)
    assert_same_bits("run", unbroken)


def test_the_commands_use_such_a_run_but_cannot_train_it():
    train(classifier(train={"max_updates": 9}), "run", optimizer=Adam(), lr_scheduler=halving)
    assert load("run").predict(np.zeros((2, 6))).predictions.shape == (2,)
    for words in (["eval", "run"], ["export", "run", "--out", "run.onnx"]):
        ended = run_process(*TRAINCTL, *words)
        assert ended.returncode == 0, ended.stderr
    ended = run_process(*TRAINCTL, "train", "--resume", "run")
    assert ended.returncode == 2 and "trainctl.train(out='run', resume=True, optimizer=Adam(...)" in ended.stderr
    with pytest.raises(UsageError, match=r"Call trainctl\.train\(config, optimizer=Adam"):
        train("run/config.yaml", "again")
    assert not Path("again").exists()
    assert train("run/config.yaml", "again", ["optimizer.type=sgd", "optimizer.lr_scheduler=null"]).updates == 9


@pytest.mark.parametrize("where", ["optimizer", "lr_scheduler", "callbacks", "nan"])
@pytest.mark.parametrize("failure", [KeyError("mine"), StopIteration()])
def test_an_exception_is_the_users_own_and_the_run_goes_on_from_its_checkpoint(where, failure):
    def fail_if(condition):
        if condition:
            raise failure

    config = classifier(train={"threads": 2, "checkpoint_every": 0 if where == "callbacks" else None})
    objects = {"optimizer": Failing(), "lr_scheduler": halving}
    failing = {
        "optimizer": {"optimizer": Failing(at=("out.bias", 14), failure=failure)},
        "nan": {"optimizer": Failing(at=("out.bias", 14))},
        "lr_scheduler": {"lr_scheduler": lambda update: fail_if(update == 14) or halving(update)},
        "callbacks": {"callbacks": [lambda record: fail_if(True)]},
    }
    with pytest.raises(DivergenceError if where == "nan" else type(failure)) as caught:
        train(config, "run", **objects | failing[where])
    assert where == "nan" or caught.value is failure
    assert "The checkpoint of update 9 is intact" in caught.value.__notes__[-1]
    train(out="run", resume=True, **objects)
    assert_same_bits("run", train(config, **objects).run)


@pytest.mark.parametrize("data", [{}, FOLDS])
def test_callbacks_get_each_epochs_record_and_true_stops_the_run(data):
    config, seen = classifier(data=data, train={"epochs": 4}), []
    callbacks = [lambda record: np.int64(record.pop("epoch")) == 2, lambda record: seen.append(record) or 1]
    result = train(config, "run", callbacks=callbacks)
    assert (result.status, result.record["epoch"], "test_loss" in result.test) == ("stopped", 2, True)
    losses = np.reshape([record["validation_loss"] for record in records("run")], (2, -1)).mean(axis=1)
    assert [record["validation_loss"] for record in seen] == pytest.approx(losses)
    assert RunFolder(result.run).result()["status"] == "stopped"
    assert (
        train(out="run", resume=True, callbacks=lambda record: seen.append(record) or len(seen) == 4).status
        == "finished"
    )
    assert [record["epoch"] for record in seen] == [1, 2, 3, 4]
    assert_same_bits("run", train(config).run)


def test_a_callback_can_change_the_next_epochs_rate():
    optimizer, rates = Adam(learning_rate=0.5), [0.5]
    run = train(classifier(), optimizer=optimizer, callbacks=[lambda _: setattr(optimizer, "learning_rate", 0.25)]).run
    other = train(classifier(), lr_scheduler=lambda update: rates[-1], callbacks=[lambda _: rates.append(0.25)]).run
    for each in (run, other):
        assert [record["learning_rate"] for record in records(each)] == [0.5, 0.25, 0.25]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"callbacks": ["print"]}, "list of functions"),
        ({"optimizer": "adam"}, "takes a trainctl.Optimizer"),
        ({"lr_scheduler": "cosine"}, "takes a function"),
        ({"optimizer": Adam(), "overrides": ["optimizer.type=sgd"]}, "An override replaces the optimizer"),
        ({"lr_scheduler": halving, "overrides": ["optimizer.lr_scheduler.warmup_updates=3"]}, "takes no warm-up"),
    ],
)
def test_mistakes_are_named_before_a_folder_is_made(arguments, message):
    with pytest.raises(UsageError, match=message):
        train(classifier(), "run", **arguments)
    assert not Path("run").exists()


ON_RANKS = """
import sys
sys.path.insert(0, sys.argv[1])
import numpy as np, python_rules, trainctl

store = trainctl.KVStore()
stop = [lambda record: record["epoch"] == 1] * (store.rank == 0)
assert trainctl.train("config.yaml", "run", optimizer=python_rules.Adam(), callbacks=stop).status == "stopped"
trainctl.train(out="run", resume=True, optimizer=python_rules.Adam())

class Noisy(trainctl.Optimizer):
    def update(self, name, weight, grad, state, step):
        weight -= step.lr * grad + store.rank

for optimizer in (Noisy(learning_rate=1), {"type": "sgd", "lr_scheduler": lambda update: 1 + store.rank}):
    x = trainctl.Parameter("x", 3, grad_stype="row_sparse")
    trainer = trainctl.Trainer([x], optimizer, kvstore={"update_on_kvstore": True})
    x.backward(trainctl.RowSparse([store.rank], [1 + store.rank], (3,)))
    trainer.step(1)
    assert x.data.tolist() == [-1, -2, 0]
    trainer.save_states("x.states")
    trainer.load_states("x.states")
"""


@pytest.mark.ranks
def test_ranks_agree_with_one_process_and_follow_rank_0():
    config = write_config(tagger(kvstore={"update_on_kvstore": True}))
    ended = run_process(MPIEXEC, "-n", 2, sys.executable, "-c", ON_RANKS, Path(__file__).parents[1])
    assert ended.returncode == 0, ended.stderr
    assert largest_difference("run", train(config, optimizer=Adam()).run) < 1e-4
