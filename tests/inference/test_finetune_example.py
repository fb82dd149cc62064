import numpy as np
from trained_runs import run_command

import trainctl
from trainctl.config import load_config
from trainctl.core.extras import shipped_folder
from trainctl.nn.network import Network
from trainctl.store.model_file import load_model

CONFIGS = shipped_folder("configs")


def test_the_trunk_is_a_model_of_the_config_beside_it():
    trunk, config = (
        load_model(CONFIGS / "fashion_trunk.safetensors"),
        load_config(CONFIGS / "fashion_trunk.yaml").config,
    )
    assert trunk.network.layers == Network(config.network, trunk.network.inputs, 10).layers
    assert trunk.class_names[-1] == "Ankle boot"


def test_a_copy_of_the_example_keeps_the_trunk_frozen_and_then_thaws_it():
    run_command("init", "mnist_finetune")
    trunk = load_model(CONFIGS / "fashion_trunk.safetensors").tensors["conv1.weight"]
    for epochs, is_frozen in (4, True), (5, False):
        result = trainctl.train("config.yaml", f"runs/{epochs}", ["data.limit=300", f"train.epochs={epochs}"])
        assert np.array_equal(load_model(result.run).tensors["conv1.weight"], trunk) == is_frozen
        assert result.record["train_accuracy"] > 0.5
