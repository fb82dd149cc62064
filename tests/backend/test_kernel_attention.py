"""Attention against float64, around each block size, and its memory."""

import numpy as np
import pytest
from compiled import checked, normal, training_program

from trainctl import Module
from trainctl.backend.cpu.kernels.constants import KEY_BLOCK, QUERY_BLOCK
from trainctl.backend.switches import switched

LENGTHS = [1, 15, 17, 33, QUERY_BLOCK, QUERY_BLOCK + 1, KEY_BLOCK, KEY_BLOCK + 1, 2 * KEY_BLOCK + 3]


@pytest.mark.parametrize("sharing", ["examples", "operations"])
@pytest.mark.parametrize(
    ("features", "settings"),
    [
        (3, {"heads": 3}),
        (34, {"heads": 2, "causal": True}),
        (40, {"heads": 4, "kv_heads": 2, "rotary": 1000}),
        (132, {"heads": 2, "kv_heads": 1, "causal": True, "rotary": 10, "use_bias": False}),
        (5, {"heads": 2, "head_size": 18, "causal": True, "window": 1, "scale": 0.9}),
        (5, {"heads": 4, "kv_heads": 2, "head_size": 34, "causal": True, "window": 35, "qk_norm": 0.01, "rotary": 10}),
        (6, {"heads": 2, "window": 2, "relative_buckets": 4}),
        (6, {"heads": 3, "window": KEY_BLOCK + 5}),
        (6, {"heads": 2, "relative_buckets": 32, "causal": True}),
        (6, {"heads": 2, "relative_buckets": 32}),
    ],
)
def test_attention_is_right_at_every_length(features, settings, sharing):
    x = normal(len(LENGTHS), max(LENGTHS), features)
    with switched(sharing=sharing, poison=True):
        ran = checked([{"type": "attention", **settings}], x, np.array(LENGTHS), threads=3)
    assert {"Attention", "AttentionGradient"} <= ran


@pytest.mark.parametrize("causal", [False, True])
def test_a_window_skips_the_keys_that_are_out_of_reach(causal):
    """An infinite value that was read and only masked would give NaN."""
    x, window = normal(1, 6 * QUERY_BLOCK, 4), 20
    module = Module([{"type": "attention", "heads": 1, "causal": causal, "window": window}], x.shape[1:], init="ones")
    x[0, [0, -1]] = 3e38
    is_finite = np.isfinite(module.forward(x)[0]).all(axis=1)
    assert not is_finite[[0, -1]].any()
    assert is_finite[window + QUERY_BLOCK : -window - QUERY_BLOCK].all()


def test_a_blocks_copies_share_one_relative_bias():
    layers = [{"type": "attention", "name": "mix", "heads": 2, "relative_buckets": 8}]
    block = [{"type": "block", "name": "body", "repeat": 3, "layers": layers}]
    checked(block, normal(2, 9, 6))
    assert [name for name in Module(block, (9, 6)).parameters if "relative" in name] == ["body.0.mix.relative_bias"]


def test_ten_times_the_length_plans_ten_times_the_memory_at_most():
    layers = [{"type": "transformer", "heads": 4, "dropout": 0.1}]
    short, long = (sum(training_program(layers, (steps, 32), 1).placement.sizes.values()) for steps in (2000, 20000))
    assert 5 * short < long <= 10 * short
