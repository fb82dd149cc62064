"""Stores what `transformers` computes for the tiny models, in float64, as expected.npz.

Run it in the environment that `make compare-pretrained` makes.
"""

import contextlib
import tempfile
from pathlib import Path

import numpy as np
import torch
import transformers
from tiny_models import CONFIGS, arrays, publish

expected = {}
for family, config in CONFIGS.items():
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder), torch.no_grad():
        publish(family)
        arrays(family)
        x = torch.from_numpy(np.load("data.npz")["x"])
        kinds = {"last_hidden_state": transformers.AutoModel, "logits": getattr(transformers, *config["architectures"])}
        for output, kind in kinds.items():
            network = kind.from_pretrained("model", dtype=torch.float64).eval()
            expected[f"{family} {output}"] = network(x)[output].float().numpy()
np.savez_compressed(Path(__file__).with_name("expected.npz"), **expected)
