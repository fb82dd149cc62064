import numpy as np
import pytest

from trainctl import Module

WIDTHS = [1, 2, 7, 8, 10, 17, 33, 130]


def check_loss(loss, z, labels, expected, slopes, targets=None):
    """`expected` has each target's loss."""
    module = Module(["scale"], z.shape[1:], loss=loss, threads=1 + z.shape[1] % 3)
    module.bind(inputs_need_grad=True)
    for _ in range(2):  # the second pass starts its sums again
        module.forward(z)
        result = module.backward(labels=labels)
    assert result.targets == (len(z) if targets is None else targets)
    assert result.loss == pytest.approx(expected.sum(), rel=2e-6, abs=1e-6)
    np.testing.assert_allclose(module.input_grads["data"], slopes, rtol=2e-6, atol=5e-7)


def scores(width, spread=3):
    random = np.random.default_rng(width)
    return (random.normal(size=(11, width)) * spread).astype(np.float32), random


@pytest.mark.parametrize("width", WIDTHS)
@pytest.mark.parametrize(("spread", "smoothing", "last_weight"), [(3, 0, 1), (3, 0.2, 2.5), (1e4, 0, 1), (1e4, 0.1, 0)])
def test_softmax_cross_entropy(width, spread, smoothing, last_weight):
    z, random = scores(width, spread)
    labels = np.array([0, width - 1, -1, *random.integers(0, width, 8)])
    logs = z - np.logaddexp.reduce(z.astype(np.float64), axis=1, keepdims=True)
    wanted = (1 - smoothing) * np.eye(width)[labels] + smoothing / width
    weights = (np.where(labels == width - 1, last_weight, 1) * (labels >= 0))[:, None]
    loss = {"type": "softmax_cross_entropy", "label_smoothing": smoothing}
    loss |= {} if last_weight == 1 else {"class_weight": {str(width - 1): last_weight}}
    check_loss(loss, z, labels, -weights * wanted * logs, weights * (np.exp(logs) - wanted), targets=10)


@pytest.mark.parametrize("width", WIDTHS)
@pytest.mark.parametrize("spread", [3, 1e4])
def test_sigmoid_cross_entropy(width, spread):
    z, random = scores(width, spread)
    classes, exact = random.integers(0, max(width, 2), 11), z.astype(np.float64)
    answers = random.integers(0, 2, z.shape).astype(np.float32)
    for labels, y in [(classes, classes[:, None] if width == 1 else np.eye(width)[classes]), (answers, answers)]:
        losses, slopes = np.logaddexp(0, exact) - y * exact, np.exp(-np.logaddexp(0, -exact)) - y
        check_loss("sigmoid_cross_entropy", z, labels, losses / width, slopes / width)


@pytest.mark.parametrize("width", WIDTHS)
def test_losses_on_numbers(width):
    z, random = scores(width)
    y = random.normal(size=z.shape).astype(np.float32)
    y[0] = z[0]
    error = z.astype(np.float64) - y
    huber = np.where(abs(error) <= 2, error**2 / 2, 2 * (abs(error) - 1))
    check_loss("mse", z, y, error**2 / width, 2 * error / width)
    check_loss("mae", z, y, abs(error) / width, np.sign(error) / width)
    check_loss({"type": "huber", "delta": 2}, z, y, huber / width, np.clip(error, -2, 2) / width)
    check_loss("output_sum", abs(z), None, abs(z).astype(np.float64), np.ones(z.shape))


@pytest.mark.parametrize("loss", ["softmax_cross_entropy", "sigmoid_cross_entropy", "mse", "mae", "huber"])
@pytest.mark.parametrize("place", [0, 8, 18])
@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_a_score_that_is_not_finite_shows_in_the_loss(loss, place, value):
    module, z = Module(["scale"], (19,), loss=loss), np.zeros((1, 19), np.float32)
    z[0, place] = value
    module.forward(z)
    assert not np.isfinite(module.backward(labels=[3] if "entropy" in loss else np.ones_like(z)).loss)
