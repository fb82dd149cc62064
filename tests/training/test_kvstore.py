import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from launchers import MPIEXEC

from trainctl import KVStore, Parameter, RowSparse, StaleGradientError, Trainer, cpu
from trainctl.core.errors import UsageError

COMPRESSED = {"compression": {"type": "2bit", "threshold": 1}}
SETTINGS = [None, "local", "device", "dist_sync", {"update_on_kvstore": True}, COMPRESSED]
SETTINGS += [COMPRESSED | {"update_on_kvstore": True, "contexts": 2}]


@pytest.mark.parametrize("kvstore", SETTINGS, ids=str)
@pytest.mark.parametrize("stype", ["default", "row_sparse"])
def test_two_contexts_give_minus_two_then_minus_three_then_stale(kvstore, stype):
    x = Parameter("x", (10, 1), contexts=[cpu(0), cpu(1)], grad_stype=stype)
    trainer = Trainer([x], "sgd", {"learning_rate": 1}, kvstore=KVStore(kvstore) if stype == "default" else kvstore)
    for x.lr_mult, expected in [(1, -2), (0.5, -3)]:
        for context in x.list_ctx():
            x.backward(1, context)
        trainer.step(1)
        assert np.array_equal(x.list_data(), np.full((2, 10, 1), expected))
    with pytest.raises(StaleGradientError):
        trainer.step(1)
    trainer.step(1, ignore_stale_grad=True)
    x.backward(1, cpu(1))
    with pytest.raises(StaleGradientError, match="on every context"):
        trainer.step(1)
    assert (x.data == -3).all()
    trainer.step(1, ignore_stale_grad=True)  # the stale context adds nothing
    assert (x.data == -3.5).all()


def test_each_context_has_a_gradient_of_its_own():
    x = Parameter("x", 1, contexts=[cpu(3), cpu(1)])
    x.backward(7, cpu(1))
    assert (x.list_ctx(), np.ravel(x.list_grad()).tolist()) == ([cpu(3), cpu(1)], [0, 7])
    with pytest.raises(UsageError, match="list_grad"):
        _ = x.grad
    with pytest.raises(UsageError, match=r"not on cpu\(0\)"):
        x.backward(1, cpu(0))


def test_reset_ctx_keeps_values_and_optimizer_state_and_drops_gradients():
    x = Parameter("x", 1)
    trainer = Trainer([x], "sgd", {"learning_rate": 1, "momentum": 0.5})
    x.backward(2)
    trainer.step(1)
    x.backward(100)
    x.reset_ctx(3)
    assert np.ravel(x.list_data()).tolist() == [-2] * 3
    with pytest.raises(StaleGradientError):
        trainer.step(1)
    x.backward(1)
    trainer.step(1)
    assert x.data.tolist() == [-6]


def test_push_sums_and_pull_copies():
    store, initial = KVStore("local"), np.ones((2, 3))
    store.init("w", initial)
    initial[:] = 9
    store.pull("w")[:] = 9
    assert (store.pull("w") == 1).all()
    store.push("w", [np.full((2, 3), 200, np.uint8)] * 2)
    outs = [np.zeros((2, 3)), np.zeros((2, 3), np.float32)]
    store.pull("w", out=outs)
    assert (np.array(outs) == 400).all()
    assert (store.rank, store.num_workers) == (0, 1)


def test_rows_are_pushed_and_pulled():
    store, rows = KVStore(), RowSparse([3, 1, 3], [[1], [2], [4]], (5, 1))
    store.init(7, np.ones((5, 1)))
    store.push(7, [rows, rows])
    pulled = store.row_sparse_pull(7, [3, 0, 3])
    assert (pulled.indices.tolist(), pulled.data.tolist()) == ([0, 3], [[0], [10]])
    store.push(7, [rows, np.ones((5, 1))])
    assert store.pull(7).ravel().tolist() == [1, 3, 1, 6, 1]
    assert store.row_sparse_pull(7, []).data.shape == (0, 1)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda store: store.init("w", 0), "already has"),
        (lambda store: store.pull("v"), "Call init first"),
        (lambda store: store.pull(["w"]), "string or a whole number"),
        (lambda store: store.push("w", np.ones(2)), r"shape \(3, 2\)"),
        (lambda store: store.pull("w", np.zeros((3, 2), int)), "float arrays"),
        (lambda store: store.row_sparse_pull("w", [3]), "from 0 to 2"),
        (lambda store: store.row_sparse_pull("w", [-1]), "from 0 to 2"),
        (lambda store: KVStore("dist_async"), "dist_sync"),
    ],
)
def test_mistakes_are_named(call, message):
    store = KVStore()
    store.init("w", np.ones((3, 2)))
    with pytest.raises(UsageError, match=message):
        call(store)
    assert (store.pull("w") == 1).all()


ON_EACH_RANK = """
import numpy as np, trainctl
for settings in [None, {"update_on_kvstore": True}, {"compression": {"threshold": 1}}]:
    dense, table = trainctl.Parameter("dense", 40), trainctl.Parameter("table", (3, 2), grad_stype="row_sparse")
    trainer = trainctl.Trainer([dense, table], "sgd", {"learning_rate": 1}, kvstore=settings)
    store = trainer.kvstore
    mine = trainctl.RowSparse([store.rank], [[1, 2]], (3, 2))
    dense.backward(1)
    table.backward(mine)
    trainer.step(1)
    assert (dense.data == -2).all() and table.data.tolist() == [[-1, -2], [-1, -2], [0, 0]]
    if store.rank == 0:
        dense.backward(1)
        table.backward(mine)
    try:
        trainer.step(1)
    except trainctl.StaleGradientError:  # on the rank that has a gradient too
        trainer.step(1, ignore_stale_grad=True)
    assert (dense.data == -3).all() and table.data.tolist() == [[-2, -4], [-1, -2], [0, 0]] and trainer.updates == 2
store.init("key", np.full((3, 2), 7 + store.rank))
assert (store.pull("key") == 7).all()
store.push("key", mine)
assert store.row_sparse_pull("key", [1, 2]).data.tolist() == [[1, 2], [0, 0]]
store.push("key", [np.ones((3, 2))] * 3)
assert (store.pull("key") == 6).all()
open(f"done{store.rank}of{store.num_workers}", "w").close()
"""


@pytest.mark.ranks
def test_a_trainer_and_a_store_sum_over_ranks():
    Path("script.py").write_text(ON_EACH_RANK)
    subprocess.run([MPIEXEC, "-n", "2", sys.executable, "-m", "mpi4py", "script.py"], check=True, timeout=300)
    assert sorted(path.name for path in Path().glob("done*")) == ["done0of2", "done1of2"]
