import numpy as np
import pytest
from plain_networks import assert_close, total_gradient

from trainctl import BucketingModule, Module, StaleGradientError, Trainer
from trainctl.core.errors import UsageError

TAGGER = [
    {"type": "embedding", "name": "table", "input_dim": 20, "output_dim": 5, "sparse_grad": True},
    {"type": "conv1d", "channels": 4, "kernel": 3, "padding": "same"},
    {"type": "lstm", "hidden_size": 3, "bidirectional": True},
    {"type": "dense", "units": 3},
]


@pytest.mark.parametrize(("grad_req", "expected"), [("write", [2, 2]), ("add", [2, 4]), ("null", [0, 0])])
@pytest.mark.parametrize("layers", [[{"type": "scale", "name": "a"}], lambda key: [{"type": "scale", "name": "a"}]])
def test_every_bucket_inherits_grad_req(layers, grad_req, expected):
    module = BucketingModule(layers, (2,), default_bucket_key=10, loss="output_sum")
    module.bind(grad_req=grad_req)
    seen = []
    for key in (10, 5):
        module.forward(np.ones((1, 2)), bucket_key=key, train_mode=True)
        module.backward()
        seen += module.parameters["a.weight"].grad.tolist()
    assert seen == expected
    assert module.default_bucket_key == 10


def test_a_network_for_each_key_is_made_once_and_shares_by_name():
    asked = []

    def power(key):
        asked.append(key)
        return [{"type": "scale", "name": "a"}, *[{"type": "scale", "share": "a"}] * (key - 1)]

    module = BucketingModule(power, lambda key: (key,), default_bucket_key=2, loss="output_sum")
    module.bind(inputs_need_grad=True)
    a = module.parameters["a.weight"]
    a.data = 2
    for key in (3, 1, 2, 3, 1):
        assert module.forward(np.ones((1, key)), bucket_key=key).tolist() == [[2**key] * key]
        module.backward()
        assert a.grad.tolist() == [key * key * 2 ** (key - 1)]
        assert module.input_grads["data"].tolist() == [[2**key] * key]
    assert asked == [2, 3, 1]


def test_a_parameter_that_no_bucket_of_the_window_used_is_stale():
    module = BucketingModule(lambda key: ["scale"] * key, (1,), default_bucket_key=2, loss="output_sum")
    trainer = Trainer(module.parameters, "sgd", {"learning_rate": 1, "wd": 1})
    module.forward([[1]], bucket_key=1)
    module.backward()
    with pytest.raises(StaleGradientError, match=r"scale2\.weight"):
        trainer.step(1)
    trainer.step(1, ignore_stale_grad=True)
    assert [parameter.data.item() for parameter in module.parameters.values()] == [-1, 1]


@pytest.mark.parametrize(
    ("key", "message"), [((2, 1), "default bucket"), ((1, 3), r"dense1\.weight has the shape"), ([1, 1], "bucket key")]
)
def test_a_bucket_that_does_not_fit_is_refused(key, message):
    module = BucketingModule(lambda key: [{"type": "dense", "units": key[1]}] * key[0], (1,), default_bucket_key=(1, 1))
    module.forward([[1]])
    with pytest.raises(UsageError, match=message):
        module.forward([[1]], bucket_key=key)
    with pytest.raises(UsageError, match="Call forward first"):
        module.backward([[1]])


@pytest.mark.parametrize("threads", [1, 3])
def test_buckets_and_junk_in_their_padding_change_nothing(threads):
    random, options = np.random.default_rng(0), {"loss": "softmax_cross_entropy", "threads": threads}
    lengths = np.array([1, 3, 2, 9, 7, 12, 5, 4])
    ids, tags = random.integers(0, 20, (8, 12)), random.integers(0, 3, (8, 12))
    whole = Module(TAGGER, (None,), **options)
    y = whole.forward(ids, lengths, train_mode=True)
    expected = whole.backward(labels=tags)

    padding = np.arange(12) >= lengths[:, None]
    ids[padding], tags[padding] = 10**12, -77
    module = BucketingModule(TAGGER, lambda key: (key,), default_bucket_key=12, **options)
    module.bind("add")
    results = []
    for key, part in [(3, slice(3)), (12, slice(3, 6)), (5, slice(6, 8))]:
        assert_close(module.forward(ids[part, :key], lengths[part], bucket_key=key, train_mode=True), y[part, :key])
        results.append(module.backward(labels=tags[part, :key]))
    assert np.sum(results, 0) == pytest.approx([expected.loss, lengths.sum()])
    for name, parameter in module.parameters.items():
        assert_close(total_gradient(parameter), total_gradient(whole.parameters[name]))
    assert module.parameters["table.weight"].grad.indices.tolist() == np.unique(ids[~padding]).tolist()


def test_nan_in_the_padding_of_numbers_is_never_read():
    module = BucketingModule([{"type": "gru", "hidden_size": 2}], (None, 1), default_bucket_key=4, loss="mse")
    module.bind(inputs_need_grad=True)
    seen = []
    for junk in (0, np.nan):
        x = np.array([[1, 2, junk, junk], [3, junk, junk, junk]])[..., None]
        y = module.forward(x, [2, 1])
        result = module.backward(labels=x.repeat(2, axis=2))
        seen.append([y, result, module.input_grads, module.input_gradients(x.repeat(2, axis=2))])
    np.testing.assert_equal(*seen)
