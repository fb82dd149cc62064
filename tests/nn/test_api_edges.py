"""What Python callers may get wrong, or do behind the engine's back."""

import multiprocessing
import sys
from concurrent.futures import ThreadPoolExecutor, wait

import numpy as np
import pytest

from trainctl import Module, Parameter, Trainer
from trainctl.backend.cpu.runtime.program import Program
from trainctl.core import machine
from trainctl.core.errors import UsageError

LAYERS = [
    {"type": "embedding", "input_dim": 50, "output_dim": 4, "sparse_grad": True},
    {"type": "gru", "name": "cell", "hidden_size": 3},
]
IDS, LENGTHS, TAGS = np.array([[1, 2, 3], [4, 5, 6]]), np.array([3, 2]), np.array([[0, 1, 2], [2, -1, 0]])


def tagger(**options):
    return Module(LAYERS, (None,), loss="softmax_cross_entropy", **options)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"data": IDS + 45}, "Example 2 .* has the id 50"),
        ({"data": IDS - 2}, "has the id -1"),
        ({"data": IDS + 0.5}, r"has the id 1\.5"),
        ({"data": IDS * np.nan}, "has the id nan"),
        ({"data": np.full((2, 3), 2**63, np.uint64)}, "has the id 9223372036854775808"),
        ({"data": IDS[:0], "lengths": None}, "no examples"),
        ({"data": IDS[:, :0], "lengths": None}, r"not \(0,\)"),
        ({"data": IDS[..., None]}, "since an embedding reads it"),
        ({"data": [[1], [2, 3]]}, "different lengths"),
        ({"data": IDS.astype(complex)}, "not an array of complex128"),
        ({"data": {"words": IDS}}, "reads the input 'data'"),
        ({"lengths": [3, 4]}, r"lengths\[1\] is 4"),
        ({"lengths": [0, 1]}, r"lengths\[0\] is 0"),
        ({"lengths": [3]}, "2 whole numbers"),
        ({"lengths": {"dat": LENGTHS}}, "lengths for 'dat'"),
        ({"train_mode": "false"}, "True or False"),
        ({"initial_state": np.zeros((1, 2, 3))}, "must be a dict"),
        ({"initial_state": {"lstm": 0}}, "recurrent layers are"),
        ({"initial_state": {"cell": np.zeros((1, 1, 3))}}, r"\(1, 2, 3\)"),
    ],
)
def test_a_bad_batch_is_refused_and_leaves_nothing_to_differentiate(arguments, message):
    module = tagger()
    y = module.forward(IDS, LENGTHS)
    with pytest.raises(UsageError, match=message):
        module.forward(**{"data": IDS, "lengths": LENGTHS} | arguments)
    with pytest.raises(UsageError, match="Call forward first"):
        module.backward(y)
    assert np.array_equal(module.forward(IDS, LENGTHS), y)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({}, "needs labels"),
        ({"labels": TAGS + 1}, "has the label 3"),
        ({"labels": TAGS - 1}, "has the label -2"),
        ({"labels": TAGS[:1]}, "1 labels for 2 examples"),
        ({"labels": TAGS[:, :2]}, "do not cover every step"),
        ({"labels": np.eye(3)[TAGS]}, "takes a class index"),
        ({"output_grad": np.ones((2, 3))}, r"but the output has \(2, 3, 3\)"),
        ({"output_grad": np.ones((2, 3, 3)), "labels": TAGS}, "not both"),
    ],
)
def test_bad_labels_leave_the_gradients_alone(arguments, message):
    module = tagger()
    module.forward(IDS, LENGTHS)
    module.backward(labels=TAGS)
    before = module.parameters["cell.bias_ih_l0"].grad.copy()
    with pytest.raises(UsageError, match=message):
        module.backward(**arguments)
    assert np.array_equal(module.parameters["cell.bias_ih_l0"].grad, before)


@pytest.mark.parametrize(
    ("labels", "message"), [(np.ones((1, 3, 4, 2)), "labels have the shape"), (np.full((1, 2, 3, 4), np.nan), "NaN")]
)
def test_numeric_labels_must_lie_as_the_output_does_and_be_finite(labels, message):
    module = Module(["scale"], (2, 3, 4), loss="mae")
    module.forward(np.ones((1, 2, 3, 4)))
    with pytest.raises(UsageError, match=message):
        module.backward(labels=labels)


def unaligned(array):
    return np.frombuffer(b"." + array.tobytes(), array.dtype, offset=1).reshape(array.shape)


@pytest.mark.parametrize(
    "form",
    [
        np.ndarray.tolist,
        np.asfortranarray,
        unaligned,
        lambda array: array.repeat(2, axis=-1)[..., ::2],
        lambda array: array[::-1].copy()[::-1],
        lambda array: array.astype(array.dtype.newbyteorder()),
        lambda array: array.astype(np.float16 if array.dtype.kind == "f" else np.int16),
    ],
)
def test_arrays_may_lie_in_memory_in_any_way(form):
    state, dy, seen = np.arange(6.0).reshape(1, 2, 3) / 8, np.arange(18.0).reshape(2, 3, 3), []
    for change in (np.asarray, form):
        module = tagger()
        module.bind("add")
        y = module.forward(change(IDS), change(LENGTHS), initial_state={"cell": (change(state),)})
        module.backward(change(dy))
        seen.append([y, module.backward(labels=change(TAGS)), module.parameters["cell.weight_hh_l0"].grad])
    np.testing.assert_equal(*seen)


def test_arrays_given_and_returned_are_the_callers_own():
    seen = []
    for meddles in (False, True):
        module, ids, lengths, state = tagger(), IDS.copy(), LENGTHS.copy(), np.ones((1, 2, 3), np.float32)
        y = module.forward(ids, lengths, initial_state={"cell": state})
        for array in [ids, lengths, state, y, module.output_lengths, *module.final_state["cell"]] * meddles:
            array[...] = 10**6
        seen.append([module.backward(labels=TAGS), module.parameters["embedding1.weight"].grad.to_dense()])
    np.testing.assert_equal(*seen)
    module.forward(IDS, LENGTHS)
    assert (y == 10**6).all()


def test_what_plans_rely_on_cannot_be_replaced():
    module = tagger()
    with pytest.raises(TypeError):
        module.parameters["cell.bias_ih_l0"] = Parameter("small", 1)
    for name in ("shape", "name", "storage", "requires_grad"):
        with pytest.raises(AttributeError, match=name):
            setattr(module.parameters["cell.bias_ih_l0"], name, False)


def test_a_batch_too_large_for_memory_is_refused_and_a_smaller_one_then_runs(monkeypatch):
    monkeypatch.setattr(machine, "available_memory", lambda: 100 << 20)
    module = Module([{"type": "dense", "units": 10_000}, {"type": "dense", "units": 1}], (1,), threads=1)
    y = module.forward(np.ones((3, 1)))
    with pytest.raises(UsageError, match="accumulation_steps"):
        module.forward(np.ones((100_000, 1)))
    assert np.array_equal(module.forward(np.ones((4, 1)))[:3], y)


def trained(module, steps=20):
    trainer = Trainer(module.parameters, "adam")
    for _ in range(steps):
        module.forward(IDS, LENGTHS, train_mode=True)
        trainer.step(module.backward(labels=TAGS).targets)
    return module.state_dict()


@pytest.fixture
def pool():
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    with ThreadPoolExecutor(4) as threads:
        yield threads
    sys.setswitchinterval(interval)


def test_python_threads_train_modules_side_by_side(pool):
    for weights in pool.map(trained, [tagger(threads=2) for _ in range(3)]):
        np.testing.assert_equal(weights, trained(tagger(threads=2)))


def test_python_threads_take_turns_on_one_module(pool):
    random, module = np.random.default_rng(0), tagger()
    batches = [random.integers(0, 50, (3, random.integers(1, 40))) for _ in range(100)]
    np.testing.assert_equal(list(pool.map(module.forward, batches)), list(map(module.forward, batches)))


@pytest.mark.parametrize("call", ["backward", "step"])
def test_no_other_thread_touches_a_gradient_while_a_kernel_does(pool, monkeypatch, call):
    module = tagger()
    module.forward(IDS, LENGTHS)
    module.backward(labels=TAGS)
    table, run, clearings = module.parameters["embedding1.weight"], Program.run, []

    def run_beside_a_meddler(program, *arguments):
        clearings.append(pool.submit(table.zero_grad))
        assert not wait(clearings, timeout=0.1).done
        run(program, *arguments)

    monkeypatch.setattr(Program, "run", run_beside_a_meddler)
    module.backward(labels=TAGS) if call == "backward" else Trainer(module.parameters).step(1)
    assert clearings and not wait(clearings, timeout=120).not_done


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_process_trains_its_own_copy():
    module, forking = tagger(threads=2), multiprocessing.get_context("fork")
    before, (ours, theirs) = trained(module, 2), forking.Pipe()
    child = forking.Process(target=lambda: theirs.send(trained(module, 2)), daemon=True)
    child.start()
    assert ours.poll(120)
    from_child = ours.recv()
    child.join()
    np.testing.assert_equal(module.state_dict(), before)
    np.testing.assert_equal(trained(module, 2), from_child)
