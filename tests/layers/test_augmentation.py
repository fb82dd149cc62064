"""What the random layers do to pictures. grad-check holds their kernels against their plain versions."""

import numpy as np
import pytest

import trainctl
from trainctl.core.errors import ConfigError

PICTURE = np.arange(1, 97, dtype=np.float32).reshape(2, 6, 8)
COPIES = np.array([PICTURE] * 400)


def changed(layer, **options):
    return trainctl.Module([layer], PICTURE.shape).forward(COPIES, train_mode=True, **options)


def shares(pictures, candidates):
    return [np.mean((pictures == candidate).all(axis=(1, 2, 3))) for candidate in candidates]


def test_flips_are_even():
    found = shares(
        changed({"type": "random_flip", "vertical": True}), [np.flip(PICTURE, axes) for axes in ((), 1, 2, (1, 2))]
    )
    assert (sum(found), found) == (pytest.approx(1), pytest.approx([0.25] * 4, abs=0.07))


def test_a_crop_shifts_by_up_to_its_padding():
    padded = np.pad(PICTURE, [(0, 0), (1, 1), (1, 1)])
    shifts = [padded[:, top : top + 6, left : left + 8] for top, left in np.ndindex(3, 3)]
    found = shares(changed({"type": "random_crop", "padding": 1}), shifts)
    assert (sum(found), found) == (pytest.approx(1), pytest.approx([1 / 9] * 9, abs=0.05))
    zoomed = changed({"type": "random_crop", "padding": 0, "min_side": 0.5})
    assert {len(np.unique(picture[0, 0])) for picture in zoomed} == {4, 5, 6, 7, 8}
    with pytest.raises(ConfigError, match="out of view"):
        changed({"type": "random_crop", "padding": 6})


def test_erasing_zeroes_one_rectangle_of_every_channel():
    erased = changed({"type": "random_erase", "probability": 0.3}) == 0
    rows, columns = erased.any(axis=(1, 3)), erased.any(axis=(1, 2))
    assert (erased == (rows[:, None, :, None] & columns[:, None, None, :])).all()
    assert (rows.sum(1).max(), columns.sum(1).max(), rows.any(1).mean()) == (3, 4, pytest.approx(0.3, abs=0.07))


@pytest.mark.parametrize("name", ["random_flip", "random_crop", "random_erase"])
def test_choices_follow_the_epoch_alone_and_eval_mode_makes_none(name):
    first = changed(name, epoch=1)
    assert (first != changed(name, epoch=2)).any()
    module = trainctl.Module([name], PICTURE.shape, threads=3)
    np.testing.assert_array_equal(module.forward(COPIES[:7], train_mode=True, epoch=1), first[:7])
    np.testing.assert_array_equal(module.forward(COPIES), COPIES)
