import copy
import pickle

import numpy as np
import pytest
from plain_networks import assert_close, assert_slope, plain_outputs, randomize, total_gradient
from safetensors.numpy import load_file, save_file

import trainctl
from trainctl import Module, Trainer, cpu
from trainctl.backend.cpu.runtime.steps import Steps
from trainctl.core.errors import UsageError

MLP = [{"type": "dense", "name": "a", "units": 6, "activation": "tanh"}, {"type": "dense", "name": "b", "units": 3}]
X, LABELS = np.random.default_rng(0).normal(size=(7, 4)).astype(np.float32), np.arange(7) % 3


def mlp(**options):
    return Module(MLP, (4,), loss="softmax_cross_entropy", **options)


def one_pass(module, part=slice(None)):
    module.forward(X[part], train_mode=True)
    return module.backward(labels=LABELS[part])


def gradients(module):
    return np.concatenate([total_gradient(parameter) for parameter in module.parameters.values()], axis=None)


def test_every_public_name_exists():
    assert [getattr(trainctl, name).__name__ for name in trainctl.__all__] == dir(trainctl)


@pytest.mark.parametrize("options", [{}, {"threads": 3}, {"contexts": 2}, {"contexts": 9, "threads": 2}])
def test_write_replaces_add_sums_and_null_leaves_alone(options):
    whole, module = mlp(), mlp(**options)
    loss = one_pass(whole).loss
    for parameter in module.parameters.values():
        parameter.backward(np.nan)
    assert one_pass(module) == (pytest.approx(loss), 7)
    assert_close(gradients(module), gradients(whole))
    module.bind("add")
    one_pass(module, slice(3))
    one_pass(module, slice(3, None))
    assert_close(gradients(module), 2 * gradients(whole))
    module.bind("null")
    one_pass(module)
    assert_close(gradients(module), 2 * gradients(whole))


def test_each_context_holds_the_gradient_of_its_share():
    module, alone = mlp(contexts=[cpu(0), cpu(5), cpu(2)], threads=6), mlp()
    one_pass(module)
    for share, gradient in zip(np.array_split(range(7), 3), module.parameters["a.weight"].list_grad(), strict=True):
        one_pass(alone, share)
        assert_close(gradient, alone.parameters["a.weight"].grad)


def test_contexts_can_change_between_passes():
    module, alone = mlp(), mlp()
    one_pass(module)
    one_pass(alone)
    module.parameters["a.bias"].reset_ctx(2)
    with pytest.raises(UsageError, match="same contexts"):
        module.forward(X)
    for parameter in module.parameters.values():
        parameter.reset_ctx(3)
    one_pass(module)
    assert_close(gradients(module), gradients(alone))
    for parameter in module.parameters.values():
        parameter.reset_ctx(2)
    with pytest.raises(UsageError, match="Call forward again"):
        module.backward(labels=LABELS)


def test_bind_changes_only_what_it_is_given():
    module = mlp()
    module.bind({"*": "add", "a.*": None})
    module.bind(inputs_need_grad=True)
    with pytest.raises(UsageError, match="'write', 'add' or 'null'"):
        module.bind({"a.bias": "write", "b.bias": "sum"})
    with pytest.raises(UsageError, match=r"no c\.\*"):
        module.bind({"c.*": "write"})
    assert [parameter.grad_req for parameter in module.parameters.values()] == ["null", "null", "add", "add"]
    module.bind("write")
    one_pass(module)
    assert module.input_grads["data"].shape == X.shape


def test_backward_skips_the_work_of_frozen_layers(monkeypatch):
    planned, call = [], Steps.call
    monkeypatch.setattr(Steps, "call", lambda steps, *arguments: (planned.append(steps.label), call(steps, *arguments)))

    def backward_calls(requests):
        module = mlp()
        module.bind(requests)
        planned.clear()
        one_pass(module)
        return [planned.count((layer, "backward")) for layer in "ab"]

    every, top, bottom = (backward_calls(requests) for requests in ({}, {"a.*": "null"}, {"b.*": "null"}))
    assert top[0] == 0 < bottom[0] == every[0]
    assert 0 < top[1] < every[1]  # no gradient for its input
    assert 0 < bottom[1] < every[1]  # nothing but that


def test_batch_norm_acts_as_in_eval_mode_while_it_is_frozen():
    module = Module(["batch_norm"], (4,))
    for request, moves in [("null", False), ("write", True), ("null", False)]:
        module.bind(request)
        before, in_eval_mode = module.state_dict()["batch_norm1.running_mean"], module.forward(X)
        assert np.array_equal(module.forward(X, train_mode=True), in_eval_mode) != moves
        assert np.array_equal(module.state_dict()["batch_norm1.running_mean"], before) != moves


def test_dropout_masks_follow_the_seed_and_the_epoch():
    first, twin, other = (Module([{"type": "dropout", "rate": 0.5}], (4,), seed=seed) for seed in (1, 1, 2))
    masks = [first.forward(X, train_mode=True) for _ in range(2)]
    assert not np.array_equal(*masks)
    assert np.array_equal(twin.forward(X, train_mode=True, epoch=2), masks[1])
    assert not np.array_equal(other.forward(X, train_mode=True, epoch=2), masks[1])


@pytest.mark.parametrize("given_state", [False, True])
def test_the_eval_mode_input_gradient_is_right_repeatable_and_harmless(given_state):
    layers = [
        {"type": "lstm", "name": "cell", "hidden_size": 6, "num_layers": 2, "dropout": 0.5},
        {"type": "activation", "function": "tanh"},
        "global_max_pool",
        {"type": "dropout", "rate": 0.5},
        "batch_norm",
        {"type": "dense", "units": 2},
    ]
    random, module, lengths = np.random.default_rng(0), Module(layers, (None, 3)), [4, 2]
    randomize(module, random)
    x, dy = random.normal(size=(2, 4, 3)).astype(np.float32), random.normal(size=(2, 2))
    state = {"cell": tuple(random.normal(size=(2, 2, 2, 6)))} if given_state else None
    module.bind("add")
    module.forward(x, lengths, train_mode=True)
    module.backward(dy)
    tensors, pending = module.state_dict(), gradients(module)

    module.forward(x, lengths, train_mode=False, initial_state=state)
    found = module.input_gradients(dy)["data"]

    def without_dropout(x):
        return np.sum(plain_outputs(module, tensors, x, lengths, initial_state=state) * dy)

    steps = 1e-6 * np.eye(x.size).reshape(-1, *x.shape)
    assert_close(found.ravel(), [(without_dropout(x + step) - without_dropout(x - step)) / 2e-6 for step in steps])
    assert np.array_equal(module.input_gradients(dy)["data"], found)
    module.forward(x, lengths, initial_state=state)
    assert np.array_equal(module.input_gradients(dy)["data"], found)
    np.testing.assert_equal(module.state_dict(), tensors)
    assert np.array_equal(gradients(module), pending)
    Trainer(module.parameters).step(2)  # the pending gradient is still fresh


@pytest.mark.parametrize("cell", ["lstm", "gru", "rnn"])
def test_a_final_state_carries_a_sequence_on(cell):
    module = Module([{"type": cell, "name": "cell", "hidden_size": 5, "num_layers": 2}], (None, 4), threads=2)
    x, first = np.random.default_rng(0).normal(size=(3, 8, 4)), np.array([2, 5, 1])
    whole = module.forward(x)
    module.forward(x, first)
    assert np.array_equal(module.final_state["cell"][0][-1], module.forward(x, first)[range(3), first - 1])
    later = np.arange(3)[:, None], first[:, None] + range(3)
    assert_close(module.forward(x[later], initial_state=module.final_state), whole[later])


def test_several_inputs_with_lengths_of_their_own():
    layers = [
        {"type": "embedding", "inputs": ["words"], "input_dim": 5, "output_dim": 2},
        {"type": "global_avg_pool", "name": "text"},
        {"type": "global_avg_pool", "name": "sound", "inputs": ["frames"]},
        {"type": "concat", "inputs": ["text", "sound"]},
    ]
    module = Module(layers, {"words": (None,), "frames": (None, 1)})
    data = {"words": [[1, 2], [4, 99]], "frames": [[[3], [np.nan], [0]], [[1], [2], [6]]]}
    y, table = module.forward(data, {"words": [2, 1], "frames": [1, 3]}), module.state_dict()["embedding1.weight"]
    assert_close(y, [[*table[1:3].mean(0), 3], [*table[4], 3]])
    assert list(module.input_gradients(np.ones_like(y))) == ["frames"]


def test_other_image_sizes_will_do_if_the_tensors_fit():
    module = Module([{"type": "conv2d", "channels": 2, "kernel": 2}], (1, 4, 4))
    random = np.random.default_rng(0)
    for shape in [(2, 1, 4, 4), (1, 1, 9, 3), (2, 1, 4, 4)]:
        x, tensors = random.normal(size=shape), module.state_dict()
        y = module.forward(x)
        assert_close(y, plain_outputs(module, tensors, x, None))
        dx = module.input_gradients(np.ones_like(y))["data"]
        assert_slope("x", dx, x, lambda x, t=tensors: np.sum(plain_outputs(module, t, x, None)), random)


def test_modules_share_tensors_by_name():
    owner = mlp()
    trunk = Module(MLP[:1], (4,), shared=owner, seed=9)
    assert trunk.parameters["a.weight"] is owner.parameters["a.weight"]
    np.testing.assert_equal(owner.state_dict(), mlp().state_dict())
    with pytest.raises(UsageError, match=r"a\.weight has the shape \(6, 5\)"):
        Module(MLP[:1], (5,), shared=owner)


def test_a_state_dict_is_a_snapshot_that_safetensors_can_save():
    module, other = mlp(), mlp(seed=1)
    y, snapshot = module.forward(X), module.state_dict()
    module.initialize("he", {"*.bias": "ones"})
    assert module.parameters["b.bias"].data.tolist() == [1, 1, 1]
    save_file(snapshot, "weights.safetensors")
    other.load_state_dict(load_file("weights.safetensors"))
    assert np.array_equal(other.forward(X), y)


@pytest.mark.parametrize(
    ("change", "message"), [({"b.bias": np.ones(4)}, r"\(3,\), not \(4,\)"), ({"c.bias": 1}, r"no c\.bias")]
)
def test_a_refused_load_changes_nothing(change, message):
    module = mlp()
    with pytest.raises(UsageError, match=message):
        module.load_state_dict(mlp(seed=1).state_dict() | change)
    np.testing.assert_equal(module.state_dict(), mlp().state_dict())


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda value: pickle.loads(pickle.dumps(value))])
def test_a_copy_trains_on_its_own(duplicate):
    layers = [{"type": "embedding", "input_dim": 9, "output_dim": 4, "sparse_grad": True}, "batch_norm", *MLP]

    def trained(module, trainer):
        for _ in range(2):
            module.forward(np.arange(7), train_mode=True)
            trainer.step(module.backward(labels=LABELS).targets)
        return module.state_dict()

    module = Module(layers, (), loss="softmax_cross_entropy", threads=2)
    original = module, Trainer(module.parameters, "adam")
    before = trained(*original)
    after = trained(*duplicate(original))
    np.testing.assert_equal(module.state_dict(), before)
    np.testing.assert_equal(trained(*original), after)
