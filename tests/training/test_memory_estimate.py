import numpy as np
import pytest

import trainctl
from trainctl.core import machine
from trainctl.core.errors import UsageError


@pytest.mark.parametrize(
    ("sections", "advice"),
    [
        ({"kvstore": {"contexts": 1000}}, "fewer threads or contexts"),
        ({"train": {"threads": 1000, "batch_size": 1000}}, "fewer threads or contexts"),
        ({"train": {"threads": 1, "batch_size": 1000}}, "accumulation_steps"),
    ],
)
def test_a_run_that_cannot_fit_is_refused_with_the_advice_that_helps(monkeypatch, sections, advice):
    monkeypatch.setattr(machine, "available_memory", lambda: 100 << 20)
    np.savez("data.npz", x=np.ones((1000, 1), np.float32), y=np.ones(1000, np.float32))
    network = [{"type": "dense", "units": 50_000}, {"type": "dense", "units": 1}]
    config = {"data": {"source": "npz", "train": "data.npz"}, "network": network, "loss": "mse", "optimizer": "sgd"}
    with pytest.raises(UsageError, match=advice):
        trainctl.train(config | sections)
