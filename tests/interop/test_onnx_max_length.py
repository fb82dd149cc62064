"""An exported model reads as much of a sequence as `predict` does."""

import numpy as np
import onnxruntime
import pytest
from trained_runs import dense, run_command

import trainctl


@pytest.mark.parametrize("lengths", [{}, {"lengths": np.array([7, 2, 5, 3, 7, 1])}])
def test_the_graph_cuts_sequences_at_max_length(lengths):
    x = np.random.default_rng(0).normal(size=(6, 7, 2)).astype(np.float32)
    np.savez("data.npz", x=x, y=np.arange(6) % 2, **lengths)
    config = {
        "data": {"source": "npz", "train": "data.npz", "max_length": 3},
        "network": ["global_avg_pool", dense("auto")],
        "loss": "softmax_cross_entropy",
        "optimizer": "sgd",
    }
    trainctl.train(config, "run", ["train.epochs=0", "train.threads=1"])
    run_command("export", "run", "--out", "model.onnx")
    (exported,) = onnxruntime.InferenceSession("model.onnx").run(None, {"data": x, **lengths})
    np.testing.assert_allclose(exported, trainctl.load("run").predict(x, **lengths).outputs, atol=1e-6)
