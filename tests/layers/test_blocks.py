"""Composite layers: their names, wiring, sharing, errors and summary. And the limits of attention and positions."""

from pathlib import Path

import numpy as np
import pytest
import yaml
from trained_runs import dense, run_command

from trainctl import Module
from trainctl.core.errors import UsageError


def block(*layers, **settings):
    return {"type": "block", "layers": list(layers), **settings}


def test_names_are_local_and_nest():
    inner = block(dense(3, name="residual", use_bias=False), residual=True)
    module = Module([dense(3, use_bias=False), block("scale", inner, name="body", repeat=2)], (3,))
    assert list(module.tensors) == [
        "dense1.weight",
        *(f"body.{index}.{name}.weight" for index in (0, 1) for name in ("scale1", "block1.0.residual")),
    ]
    x = np.ones((1, 3), np.float32)
    matrices = [tensor for tensor in module.state_dict().values() if tensor.ndim == 2]
    wanted = x @ matrices[0].T
    for matrix in matrices[1:]:
        wanted = wanted + wanted @ matrix.T
    np.testing.assert_allclose(module.forward(x), wanted, atol=1e-6)


def test_a_block_shares_another_part_for_part_and_later_layers_reach_inside():
    tower = block(dense(3), {"type": "activation", "function": "tanh"}, repeat=2)
    layers = [tower | {"name": "left"}, tower | {"name": "right", "inputs": ["data"], "share": "left"}]
    layers += [
        dense(3, share="left.1.dense1", inputs=["left.0"]),
        {"type": "concat", "inputs": ["left", "right", "dense1"]},
    ]
    module = Module(layers, (3,))
    left, right, again = np.split(module.forward(np.ones((2, 3))), 3, axis=1)
    assert all(name.startswith("left.") for name in module.tensors)
    np.testing.assert_array_equal(left, right)
    np.testing.assert_allclose(left, np.tanh(again), atol=1e-6)


def write_config(*layers):
    Path("text.txt").write_text("abcabd\n" * 20)
    data = {"source": "text", "train": "text.txt", "tokens": "char", "sequence_length": 10}
    config = {"data": data, "loss": "softmax_cross_entropy", "optimizer": "sgd", "network": list(layers)}
    Path("config.yaml").write_text(yaml.safe_dump(config, sort_keys=False))
    return "config.yaml"


EMBEDDING = {"type": "embedding", "output_dim": 6}


def test_settings_from_the_data_reach_into_a_block_and_its_model():
    run_command(
        "train", write_config(block(block(EMBEDDING), dense("auto"))), "--out", "run", "--set", "train.epochs=1"
    )
    assert len(run_command("generate", "run", "--length", 5).stdout) == 6


@pytest.mark.parametrize(
    ("layer", "key", "message"),
    [
        (block(), "layers", "The block has no layers"),
        (block(dense(6, inputs=["embedding1"])), "layers.0.inputs", "not in its block"),
        (block(dense(6, name="input")), "layers.0.name", "the block's input"),
        (block(dense(5), residual=True), "block1", "block1.0.residual cannot join"),
        (block(block({"type": "attention", "heads": 4})), "layers.0.layers.0.heads", "do not divide the 6 features"),
        (block(block("scale", repeat=1000), repeat=1000), "block1", "20,000 layers"),
        (block("scale", share="embedding1"), "share", "not an earlier layer of the same type"),
        ({"type": "transformer", "heads": 4}, "transformer1.heads", "do not divide the 6 features"),
        ({"type": "transformer", "heads": 2}, "transformer1", "self_attn sees later steps"),
        ({"type": "attention", "heads": 2}, "attention1", "causal: true"),
        ({"type": "attention", "heads": 2, "rotary": 10}, "rotary", "in pairs"),
        ({"type": "attention", "heads": 3, "kv_heads": 2}, "kv_heads", "must divide heads"),
        ({"type": "position", "max_length": 9}, "text.txt", "has positions for 9"),
    ],
)
def test_errors_say_where_and_why(layer, key, message):
    error = " ".join(run_command("train", write_config(EMBEDDING, layer, dense("auto")), status=2).stderr.split())
    assert key in error
    assert message in error


def test_a_sequence_may_be_padded_beyond_the_positions_but_not_longer():
    module = Module([{"type": "position", "max_length": 3}], (None, 2))
    assert module.forward(np.zeros((2, 5, 2)), [3, 1]).shape == (2, 5, 2)
    with pytest.raises(UsageError, match=r"Example 2 .* has 4 steps"):
        module.forward(np.zeros((2, 5, 2)), [3, 4])


def test_summary_folds_the_repeats_that_are_alike():
    config = write_config(EMBEDDING, block(dense(4, name="fc"), name="body", repeat=4), dense("auto"))
    rows = [" ".join(line.split()) for line in run_command("summary", config).stdout.splitlines()]
    first = rows.index("body block sequence (T, 4) 88")
    assert rows[first + 1 : first + 5] == [
        "0 sequence (T, 4) 28",
        "fc dense sequence (T, 4) 28",
        "1-3 × 3 sequence (T, 4) 20 each",
        "fc dense sequence (T, 4) 20",
    ]
    assert "body.3.fc" in run_command("summary", config, "--unfold").stdout
    assert run_command("profile", config, "--seconds", 0).stdout.count("body.*.fc") == 1
