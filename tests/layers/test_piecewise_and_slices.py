"""prelu, clip, rescale, l2_normalize and slice: values on the kinks, and their settings."""

import numpy as np
import pytest

from trainctl import Module
from trainctl.core.errors import ConfigError
from trainctl.core.settings.convert import convert, to_plain
from trainctl.nn.layers import Layer


def slopes(layer, x):
    module = Module([layer], (len(x),))
    y = module.forward(np.array([x], np.float32))
    return y[0].tolist(), module.input_gradients(np.ones_like(y))["data"][0].tolist()


def test_values_and_slopes_on_the_kinks():
    assert slopes("prelu", [-2, 0, 2]) == ([-0.5, 0, 2], [0.25, 0.25, 1])
    assert slopes({"type": "clip", "min": 0, "max": 6}, [-1, 0, 3, 6, 7]) == ([0, 0, 3, 6, 6], [0, 0, 1, 0, 0])
    assert slopes("l2_normalize", [3, 0, -4])[0] == pytest.approx([0.6, 0, -0.8])
    assert slopes("l2_normalize", [0, 0])[0] == [0, 0]


def test_last_step_can_take_both_halves_from_the_end():
    gru, x = {"type": "gru", "hidden_size": 3, "bidirectional": True}, np.ones((2, 5, 4), np.float32)
    last = Module([gru, {"type": "last_step", "reverse_half": "last"}], (5, 4)).forward(x)
    np.testing.assert_array_equal(last, Module([gru], (5, 4)).forward(x)[:, -1])


@pytest.mark.parametrize(
    ("layer", "message"),
    [
        ("clip", "needs min, max or both"),
        ({"type": "clip", "min": 6, "max": 0}, r"min \(6\) is above max \(0\)"),
        ({"type": "activation", "function": "relu", "slope": 0.1}, "only leaky_relu has a slope"),
        ({"type": "rescale", "offset": [1, 2]}, "2 numbers for offset, .* each of its 3 features"),
        ({"type": "slice", "start": 3}, "from 3 up to 3 of a vector"),
        ({"type": "slice", "stop": 4}, "at most 3"),
    ],
)
def test_bad_settings_are_explained(layer, message):
    with pytest.raises(ConfigError, match=message):
        Module([layer], (3,))


@pytest.mark.parametrize(
    "written",
    [
        {"type": "avg_pool2d", "size": 2, "padding": 0},
        {"type": "activation", "function": "relu"},
        {"type": "last_step"},
    ],
)
def test_options_that_are_unset_are_not_written_out(written):
    """A sweep knows its own folder by the written config, so a new key there would start it again."""
    assert to_plain(convert(written, Layer)) == written
