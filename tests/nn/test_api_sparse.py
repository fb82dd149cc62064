import tracemalloc

import numpy as np
import pytest
from plain_networks import assert_close, total_gradient
from plain_optimizers import DEFAULTS, PlainTrainer

from trainctl import BucketingModule, Module, Parameter, RowSparse, StaleGradientError, Trainer
from trainctl.core.errors import UsageError

TABLE = {"type": "embedding", "name": "table", "input_dim": 10, "output_dim": 100}


def table_module(stype="row_sparse", grad_req="write", **options):
    module = BucketingModule([TABLE], (None,), default_bucket_key=5, **options)
    table = module.parameters["table.weight"]
    table.grad_stype, table.grad_req = stype, grad_req
    return module, table


def touch(module, ids, slope=1):
    y = module.forward([ids], bucket_key=len(ids), train_mode=True)
    module.backward(np.full_like(y, slope))


@pytest.mark.parametrize("stype", ["default", "row_sparse", "csr"])
def test_five_ids_give_five_rows_of_ones(stype):
    module, table = table_module(stype)
    touch(module, [9, 9])
    touch(module, [3, 4, 2, 0, 1])
    assert np.array_equal(total_gradient(table), np.repeat([1, 0], 500).reshape(10, 100))
    if stype == "row_sparse":
        assert table.grad.indices.tolist() == [0, 1, 2, 3, 4]
        assert np.array_equal(table.grad.data, np.ones((5, 100)))
    if stype == "csr":
        assert table.grad.indptr.tolist() == [0, 100, 200, 300, 400, *[500] * 6]
        assert table.grad.indices.tolist() == [*range(100)] * 5
        assert table.grad.data.tolist() == [1] * 500


@pytest.mark.parametrize("stype", ["row_sparse", "csr"])
def test_add_sums_across_micro_batches_and_buckets_until_zero_grad(stype):
    module, table = table_module(stype, "add")
    for ids in ([3, 3, 7], [7], [0, 3, 9, 9, 9]):
        touch(module, ids)
    assert total_gradient(table)[:, 99].tolist() == [1, 0, 0, 3, 0, 0, 0, 2, 0, 3]
    table.backward(table.grad)
    assert total_gradient(table)[:, 0].tolist() == [2, 0, 0, 6, 0, 0, 0, 4, 0, 6]
    table.zero_grad()
    assert table.grad.indices.size == table.grad.data.size == 0
    with pytest.raises(StaleGradientError):
        Trainer([table]).step(1)


@pytest.mark.parametrize("name", DEFAULTS)
@pytest.mark.parametrize(("stype", "lazy"), [("row_sparse", True), ("csr", False), ("default", True)])
def test_every_optimizer_with_clipping_lazy_or_not(name, stype, lazy):
    module, table = table_module(stype, "add", contexts=2)
    settings = {"wd": 0.1, "clip_global_norm": 15, "clip_gradient": 0.9} | ({"momentum": 0.5} if name == "sgd" else {})
    trainer = Trainer(module.parameters, name, settings | {"lazy_update": lazy})
    plain = PlainTrainer({"table": table.data}, name, **settings)
    # A touched row counts even where its gradient is zero.
    for window, slope in [([[1, 1, 2], [2, 5]], 3), ([[7]], -1), ([[1]], 0), ([[5, 7], [0]], 1)]:
        for ids in window:
            touch(module, ids, slope)
        trainer.step(2)
        counts = np.bincount(np.concatenate(window), minlength=10)
        rows = {"table": np.flatnonzero(counts)} if lazy and stype != "default" else None
        plain.step({"table": np.outer(counts * slope, np.ones(100))}, 2, rows)
        assert_close(table.data, plain.weights["table"], 1e-5)


@pytest.mark.parametrize(("lazy", "expected"), [(True, 1), (False, 0.5)])
def test_an_empty_gradient_is_fresh(lazy, expected):
    table = Parameter("table", (4, 3), init="ones", grad_stype="row_sparse")
    trainer = Trainer([table], "sgd", {"learning_rate": 1, "wd": 0.5, "clip_global_norm": 1, "lazy_update": lazy})
    table.backward(RowSparse([], np.zeros((0, 3)), (4, 3)))
    trainer.step(1)
    assert (table.data == expected).all()


def test_a_lazy_step_touches_no_memory_that_grows_with_the_table():
    module = Module([TABLE | {"input_dim": 4_000_000, "output_dim": 2, "sparse_grad": True}], (), init=None)
    trainer = Trainer(module.parameters)

    def step(ids):
        module.backward(np.ones_like(module.forward(ids)))
        trainer.step(1)

    step([1, 2])
    tracemalloc.start()
    step([5, 3_999_999, 7])
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 2_000_000  # half a byte a row
    assert module.parameters["table.weight"].data[-1].tolist() == pytest.approx([-0.01, -0.01])


def test_a_table_that_a_dense_layer_shares_has_a_dense_gradient():
    module = Module([TABLE | {"sparse_grad": True}, {"type": "dense", "units": 10, "share": "table"}], ())
    assert module.parameters["table.weight"].grad_stype == "default"
    module.parameters["table.weight"].grad_stype = "row_sparse"
    with pytest.raises(UsageError, match="must be 'default'"):
        module.backward(module.forward([1]))


@pytest.mark.parametrize(
    ("shape", "stype", "message"), [((3, 2), "sparse", "'default', 'row_sparse' or 'csr'"), (3, "csr", "not a table")]
)
def test_other_storage_types_are_errors(shape, stype, message):
    with pytest.raises(UsageError, match=message):
        Parameter("p", shape, grad_stype=stype)


def test_a_row_id_that_changes_after_its_check_is_checked_again():
    rows = RowSparse([1], [[1, 1]], (3, 2))
    rows.indices[0] = 10**9
    with pytest.raises(UsageError, match="from 0 to 2"):
        Parameter("p", (3, 2), grad_stype="row_sparse").backward(rows)


@pytest.mark.parametrize("shape", [(5,), (5, 2, 3)])
@pytest.mark.parametrize(("lazy", "untouched"), [(True, 1), (False, 0.5)])
def test_a_parameter_of_any_rank_can_be_row_sparse(shape, lazy, untouched):
    x = Parameter("x", shape, init="ones", grad_req="add", grad_stype="row_sparse", contexts=2)
    trainer = Trainer([x], "sgd", {"learning_rate": 1, "wd": 0.5, "momentum": 0.9, "lazy_update": lazy})
    dense = np.zeros(shape)
    dense[1] = 1
    x.backward(dense)
    x.backward(RowSparse([3, 3], np.ones((2, *shape[1:])), shape))
    gradient = x.list_grad()[0]
    assert gradient.indices.tolist() == [1, 3] and gradient.data.shape == (2, *shape[1:])
    assert gradient.to_dense().reshape(5, -1)[:, -1].tolist() == [0, 1, 0, 2, 0]
    trainer.step(1)
    assert all(
        (row == value).all() for row, value in zip(x.data, [untouched, -1.5, untouched, -3.5, untouched], strict=True)
    )
    trainer.load_state_dict(saved := trainer.state_dict())
    assert (saved["x.momentum"] == x.data - 1).all()


def test_a_layers_vector_stays_dense():
    with pytest.raises(UsageError, match="not a table"):
        Module([{"type": "dense", "units": 2}], (3,)).parameters["dense1.bias"].grad_stype = "row_sparse"
