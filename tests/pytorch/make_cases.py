"""Works out a conformance case's expected.npz, with PyTorch's gradients in float64 and the optimizers' rules in NumPy.

For a new case, from the repository's root:  PYTHONPATH=tests python tests/pytorch/make_cases.py FOLDER
"""

import argparse
import math
from collections import defaultdict
from fnmatch import fnmatchcase
from pathlib import Path

import numpy as np
import torch
import yaml
from plain_optimizers import PlainTrainer
from safetensors.numpy import load_file
from torch.nn import functional as F
from torch_network import TorchNetwork, spelled_out

TARGET, STEPS = 1, 50  # of the attributions


class Run:
    def __init__(self, case):
        self.config, data = yaml.safe_load((case / "config.yaml").read_text()), np.load(case / "data.npz")
        self.network = TorchNetwork(self.config["network"], load_file(case / "init.safetensors"))
        self.padded_shape, lengths = data["x"].shape, data.get("lengths", [None] * len(data["x"]))
        self.x = [_tensor(x[:length]) for x, length in zip(data["x"], lengths, strict=True)]
        self.y = [_tensor(y) for y in data.get("y", np.zeros(len(self.x)))]
        self.rule = dict(spelled_out(self.config["optimizer"]))
        weights = {name: tensor.detach().numpy() for name, tensor in self.network.parameters.items()}
        self.trainer = PlainTrainer(weights, self.rule.pop("type"), **self.rule)
        self.residuals, self.updates = defaultdict(float), 0

    def loss(self, output, label):
        """One example's sum, and its number of targets."""
        loss, rows = spelled_out(self.config["loss"]), output.reshape(-1, output.shape[-1])
        if loss["type"] == "output_sum":
            return rows.sum(), len(rows)
        if loss["type"] == "huber":
            return F.huber_loss(output, label, delta=loss.get("delta", 1.0)), 1
        assert loss["type"] == "softmax_cross_entropy"
        label, smoothing = label.reshape(-1)[: len(rows)], loss.get("label_smoothing", 0.0)
        total = F.cross_entropy(rows, label, ignore_index=-1, reduction="sum", label_smoothing=smoothing)
        return total, int((label >= 0).sum())

    def apply_rules(self, epoch):
        for name in self.network.parameters:
            settings = {"grad_req": "add", "lr_mult": 1, "wd_mult": 1}
            for rule in self.config.get("params", []):
                if fnmatchcase(name, rule["match"]) and rule.get("from_epoch", 1) <= epoch <= rule.get(
                    "until_epoch", epoch
                ):
                    settings |= rule
            self.trainer.lr_mult[name], self.trainer.wd_mult[name] = settings["lr_mult"], settings["wd_mult"]
            (self.network.frozen.add if settings["grad_req"] in (None, "null") else self.network.frozen.discard)(name)

    def rate(self, total):
        base, schedule, update = self.rule["learning_rate"], self.rule.get("lr_scheduler"), self.updates
        if schedule is None:
            return base
        assert schedule["type"] == "cosine"
        warmup, begin = schedule.get("warmup_updates", 0), schedule.get("warmup_begin_lr", 0)
        if update < warmup:
            return begin + (base - begin) * update / warmup
        return base * (1 + math.cos(math.pi * (update - warmup) / (total - warmup))) / 2

    def lazy_rows(self, window):
        layers = self.network.layers
        shared = {layer.get("share") for layer in layers}
        tables = [layer["name"] for layer in layers if layer.get("sparse_grad") and layer["name"] not in shared]
        lazy = tables if self.rule.get("lazy_update", True) else []
        return {f"{name}.weight": torch.cat([self.x[index] for index in window]).unique().numpy() for name in lazy}

    def compressed(self, key, gradient):
        if not (compression := self.config.get("kvstore", {}).get("compression")):
            return gradient
        threshold, residual = compression["threshold"], self.residuals[key] + gradient
        sent = threshold * np.sign(residual) * (np.abs(residual) >= threshold)
        self.residuals[key] = residual - sent
        return sent

    def train_window(self, window, total_updates):
        """Returns the window's summed loss, and its number of targets."""
        replicas, size = self.config.get("kvstore", {}).get("contexts", 1), self.config["train"]["batch_size"]
        losses, targets = [[] for _ in range(replicas)], 0
        for start in range(0, len(window), size):
            batch = window[start : start + size]
            outputs = self.network([self.x[index] for index in batch], train=True)
            for own, share in zip(losses, np.array_split(range(len(batch)), replicas), strict=True):
                for place in share:
                    loss, count = self.loss(outputs[place], self.y[batch[place]])
                    own.append(loss)
                    targets += count
        if targets:
            trainable = {name: x for name, x in self.network.parameters.items() if name not in self.network.frozen}
            sums = defaultdict(float)
            for replica, own in enumerate(losses):
                gradients = own and torch.autograd.grad(
                    sum(own), [*trainable.values()], retain_graph=True, allow_unused=True
                )
                for name, gradient in zip(trainable, gradients, strict=False):
                    if gradient is not None:
                        sums[name] += self.compressed((replica, name), gradient.numpy())
            self.updates += 1
            self.trainer.settings["learning_rate"] = self.rate(total_updates)
            self.trainer.step(sums, targets, self.lazy_rows(window))
            for name, tensor in trainable.items():
                tensor.data = torch.tensor(self.trainer.weights[name])
        return sum(loss.item() for own in losses for loss in own), targets

    def train(self):
        """Returns each epoch's mean loss."""
        settings, means = self.config["train"], []
        assert settings["shuffle"] is False
        size, everyone = settings["batch_size"] * settings.get("accumulation_steps", 1), range(len(self.x))
        windows = [everyone[start : start + size] for start in everyone[::size]]
        for epoch in range(1, settings["epochs"] + 1):
            self.apply_rules(epoch)
            loss, targets = np.sum([self.train_window(each, settings["epochs"] * len(windows)) for each in windows], 0)
            means.append(loss / targets)
        return means

    def attributions(self, x, integrated):
        """Of one example. A token's is the sum over its embedding vector."""
        first = self.network.layers[0]
        given = first["name"] if first["type"] == "embedding" else "data"
        x = x if given == "data" else self.network.tensors[f"{given}.weight"][x].detach()
        nodes, weights = np.polynomial.legendre.leggauss(STEPS) if integrated else ([1.0], [2.0])
        points = [(x * (node + 1) / 2).requires_grad_() for node in nodes]
        outputs = self.network(points, given=given)
        total = sum(output[TARGET] * weight / 2 for output, weight in zip(outputs, weights, strict=True))
        result = sum(torch.autograd.grad(total, points)) * (x if integrated else 1)
        return result if given == "data" else result.sum(-1)

    def padded(self, examples, has_steps):
        if not has_steps:
            return torch.stack(examples).detach().numpy()
        padded = np.zeros((*self.padded_shape[:2], *examples[0].shape[1:]))
        for row, example in zip(padded, examples, strict=True):
            row[: len(example)] = example.detach().numpy()
        return padded


def _tensor(values):
    return torch.tensor(values, dtype=torch.float64 if values.dtype.kind == "f" else torch.int64)


def expected_of(case, explain):
    run = Run(case)
    expected = {"train_loss": np.array(run.train()), "updates": np.array(run.updates)}
    expected |= {f"tensor:{name}": tensor.detach().numpy() for name, tensor in run.network.tensors.items()}
    outputs = run.network(run.x)
    losses, targets = zip(*map(run.loss, outputs, run.y), strict=True)
    expected |= {
        "test_loss": np.array(sum(losses).item() / sum(targets)),
        "outputs": run.padded(outputs, outputs[0].ndim == 2),
    }
    for method in ("gradient", "integrated-gradients") if explain else ():
        expected[method] = run.padded([run.attributions(x, method != "gradient") for x in run.x], True)
    return expected


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="with config.yaml, data.npz and init.safetensors")
    parser.add_argument("--explain", action="store_true", help="add the attributions")
    arguments = parser.parse_args()
    results = expected_of(arguments.folder, arguments.explain)
    with open(arguments.folder / "expected.npz", "xb") as file:  # never over one that exists
        np.savez(file, **results)
