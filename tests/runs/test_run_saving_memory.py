"""Recomputing, and a vocabulary's loss in blocks of targets: less memory, and the same updates."""

import json

import numpy as np
import pytest
from small_runs import classifier, largest_difference, records, tagger, write_config
from trained_runs import run_command

import trainctl
from trainctl.backend.switches import switched


def plan(config, *settings):
    words = (word for setting in settings for word in ("--set", setting))
    return json.loads(run_command("summary", write_config(config), "--plan", "--json", *words).stdout)["plan"]


def deep_text():
    block = {"type": "block", "repeat": 9, "layers": [{"type": "transformer", "heads": 2, "dropout": 0.2}]}
    config = tagger(train={"batch_size": 61, "accumulation_steps": 1})
    config["network"][:1] = [config["network"][0] | {"output_dim": 32}, block]
    return config


def deep_gates():
    """A product's two gradients are fused."""
    layers = [
        {"type": "dense", "name": "gate", "units": 32, "activation": "silu"},
        {"type": "dense", "name": "up", "units": 32},
    ]
    layers.append({"type": "multiply", "inputs": ["gate", "up"]})
    config = deep_text()
    config["network"][1] = {"type": "block", "repeat": 16, "residual": True, "layers": layers}
    return config


def deep_images():
    np.savez("images.npz", x=np.random.default_rng(0).normal(size=(40, 2, 12, 12)), y=np.arange(40) % 3)
    convolution = {"type": "conv2d", "channels": 8, "kernel": 3, "padding": 1, "activation": "gelu"}
    block = {"type": "block", "repeat": 9, "residual": True, "layers": [convolution, convolution, "batch_norm"]}
    network = [convolution, {"type": "max_pool2d", "size": 2}, block, {"type": "dense", "units": 3}]
    data = {"train": "images.npz", "test": "images.npz"}
    return classifier(network=network, data=data, train={"batch_size": 32, "accumulation_steps": 1})


@pytest.mark.parametrize("threads", [1, 2])
@pytest.mark.parametrize("deep", [deep_text, deep_gates, deep_images])
def test_recomputing_changes_no_bit(deep, threads):
    config, count = deep(), f"train.threads={threads}"
    with switched(poison=True):
        runs = [trainctl.train(config, own, [count, f"train.recompute={own}"]).run for own in ("false", "true")]
    assert largest_difference(*runs) == 0
    assert plan(config, "train.recompute=true")["buffer_bytes"] < 0.85 * plan(config)["buffer_bytes"]


@pytest.mark.parametrize(("threads", "sharing"), [(1, "examples"), (2, "examples"), (3, "operations")])
def test_a_vocabulary_in_blocks_gives_what_it_does_whole(threads, sharing):
    random = np.random.default_rng(0)
    x, lengths = random.integers(0, 4100, (9, 300)), random.integers(200, 300, 9)
    y = np.where(random.random(x.shape) < np.linspace(0, 1, 9)[:, None], -1, x[:, ::-1])
    np.savez("words.npz", x=x, y=y, lengths=lengths, w=random.random(9))
    table = {"type": "embedding", "name": "words", "input_dim": 4100, "output_dim": 5}
    config = classifier(
        data={"train": "words.npz", "test": "words.npz", "weight": "w"},
        network=[table, {"type": "dense", "units": 4100, "share": "words"}],
        loss={"type": "softmax_cross_entropy", "label_smoothing": 0.1},
        optimizer={"type": "sgd", "learning_rate": 5},
        train={"epochs": 1, "batch_size": 5, "accumulation_steps": 1, "threads": threads},
    )
    with switched(sharing=sharing, poison=True):
        blocks, size = trainctl.train(config, "blocks").run, plan(config)["buffer_bytes"]
    with switched(rewrites_off=frozenset(["targets_in_blocks"])):
        whole = trainctl.train(config, "whole").run
        assert size < 0.6 * plan(config)["buffer_bytes"]
    assert largest_difference(blocks, whole) < 1e-6
    assert records(blocks) == [pytest.approx(record) for record in records(whole)]
