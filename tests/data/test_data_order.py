"""The epoch's order, the validation split, and the rules across the keys of `data`."""

import numpy as np
import pytest

from trainctl.core.errors import ConfigError
from trainctl.core.examples import Column, Examples
from trainctl.core.shapes import Shape
from trainctl.data import splits
from trainctl.data.settings import DataSettings
from trainctl.training.order import epoch_order

LENGTHS = np.random.default_rng(0).integers(1, 41, 2000)
COLUMN = Column.from_padded(np.zeros((2000, 40), np.int32), Shape("tokens", (40,), True), LENGTHS)
SPLIT = Examples({"data": COLUMN}, None, np.arange(7, 2000, 2))


@pytest.mark.parametrize("buckets", [None, (10, 40)])
@pytest.mark.parametrize("window", [1, 32, 5000])
def test_each_example_comes_once(buckets, window):
    order = epoch_order(SPLIT, 3, 1, window, True, buckets)
    np.testing.assert_array_equal(np.sort(order), SPLIT.indices)
    np.testing.assert_array_equal(epoch_order(SPLIT, 3, 1, window, True, buckets), order)
    assert (epoch_order(SPLIT, 3, 2, window, True, buckets) != order).mean() > 0.9
    assert (epoch_order(SPLIT, 4, 1, window, True, buckets) != order).mean() > 0.9
    np.testing.assert_array_equal(epoch_order(SPLIT, 3, 1, window, False, buckets), SPLIT.indices)


def hold_out(*arguments):
    held = splits.draw_validation(*arguments)
    return np.flatnonzero(~held), np.flatnonzero(held)


def test_buckets_group_lengths_wherever_their_edges_lie():
    order = epoch_order(SPLIT, 0, 1, 20, True, (10, 40))
    windows = LENGTHS[order[:980]].reshape(-1, 20)
    assert np.ptp(windows, axis=1).mean() < 5
    assert abs(np.corrcoef(np.arange(49), windows.mean(1))[0, 1]) < 0.4
    np.testing.assert_array_equal(epoch_order(SPLIT, 0, 1, 20, True, (40,)), order)


def test_every_place_is_equally_likely():
    few = SPLIT.subset(np.arange(4))
    firsts = np.bincount([epoch_order(few, 0, epoch, 2, True, None)[0] for epoch in range(2000)])
    assert np.abs(firsts - 500).max() < 80


def test_the_split_is_stratified_whatever_the_class_numbers():
    classes = np.repeat([0, 1, 2, 3], [500, 90, 9, 1])
    training, held = hold_out(600, 0.2, 5, classes)
    assert np.bincount(classes[held], minlength=4).tolist() == [100, 18, 2, 0]
    np.testing.assert_array_equal(np.sort(np.concatenate([training, held])), np.arange(600))
    np.testing.assert_array_equal(hold_out(600, 0.2, 5, (3 - classes) * 10**6)[1], held)
    assert set(hold_out(600, 0.2, 6, classes)[1]) != set(held)


@pytest.mark.parametrize(
    ("settings", "key"),
    [
        ({"source": "table"}, "source"),
        ({"source": "mnist", "target": "y"}, "target"),
        ({"source": "idx", "train": "images"}, "train"),
        ({"source": "trec", "buckets": (20, 10)}, "buckets"),
        ({"source": "trec", "encoding": "zlib"}, "encoding"),
        ({"source": "penguins", "delimiter": ";;"}, "delimiter"),
        ({"source": "penguins", "features": "a", "ignore": "b"}, "ignore"),
    ],
)
def test_bad_settings(settings, key):
    with pytest.raises(ConfigError) as caught:
        DataSettings(**settings)
    assert caught.value.key == (key,)
