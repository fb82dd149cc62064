"""One workload in PyTorch or JAX, written the fastest ordinary way: peers.py PEER WORKLOAD [EPOCHS].

The data is in memory as float32 and is reshuffled each epoch. Prints each epoch's seconds and mean loss as JSON.
The peer `torch_bfloat16` trains under autocast, and `torch_eval` scores the data instead of training on it.
`graphs_float32` and `graphs_bfloat16` train on a GPU.
"""

import functools
import json
import sys
import time
from collections.abc import Callable, Sequence

import numpy as np
import yaml
from workloads import CONFIGS, DATA

EVALUATION_BATCHES = (32, 256)  # PyTorch gets the better


def section(file: str, name: str) -> dict:
    """Of a config, over that of the one it extends. trainctl's own reader would add to a peer's memory."""
    config = yaml.safe_load((CONFIGS / file).read_text())
    return (section(config["extends"], name) if "extends" in config else {}) | config.get(name, {})


def batching(workload: str) -> tuple[int, int, bool]:
    """The batch size, the steps of accumulation, and whether batches hold examples of like length."""
    train, data = (section(f"{workload}.yaml", name) for name in ("train", "data"))
    return train["batch_size"], train.get("accumulation_steps", 1), "buckets" in data


def arrays(workload: str) -> dict[str, np.ndarray]:
    data = DATA[workload]()
    return data | ({"x": data["x"].astype(np.float32) / 255} if data["x"].dtype == np.uint8 else {})


def torch_epoch(workload: str, in_bfloat16: bool = False) -> Callable[[], float]:
    import torch
    from torch_models import build

    (batch, steps, by_length), (net, optimizer) = batching(workload), build(workload)
    x, y, *lengths = map(torch.from_numpy, arrays(workload).values())
    run = torch.autocast("cpu", torch.bfloat16)(lambda *inputs: net(*inputs).float()) if in_bfloat16 else net

    def batches() -> Sequence[torch.Tensor]:
        order = torch.randperm(len(x))
        if not by_length:
            return order.split(batch)
        parts = order[lengths[0][order].argsort(stable=True)].split(batch)
        return [parts[index] for index in torch.randperm(len(parts))]

    def epoch() -> float:
        total = 0.0
        for number, rows in enumerate(batches(), 1):
            output = run(*(values.index_select(0, rows) for values in (x, *lengths)))
            loss = torch.nn.functional.cross_entropy(output.flatten(0, -2), y.index_select(0, rows).flatten())
            (loss / steps if steps > 1 else loss).backward()
            total += loss.item() * len(rows)
            if number % steps == 0:
                optimizer.step()
                optimizer.zero_grad()
        return total / len(x)

    return epoch


def torch_graphs(workload: str, in_bfloat16: bool, device: str = "cuda") -> Callable[[], float]:
    """The data stays on the GPU, the loss is compiled, and each whole update is replayed as a CUDA graph."""
    import torch
    from torch_models import build

    torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = in_bfloat16
    torch.backends.cudnn.benchmark = True
    (batch, steps, _), (net, optimizer) = batching(workload), build(workload, device)
    x, y = (torch.from_numpy(values).to(device) for values in arrays(workload).values())
    window, total = torch.arange(batch * steps, device=device), torch.zeros((), device=device)

    @torch.compile
    def loss_of(inputs: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
        with torch.autocast(device, torch.bfloat16, enabled=in_bfloat16, cache_enabled=False):
            output = net(inputs)
        return torch.nn.functional.cross_entropy(output.float().flatten(0, -2), labels.flatten()) / steps

    def update() -> None:
        for rows in window.split(batch):
            (loss := loss_of(x[rows], y[rows])).backward()
            total.add_(loss.detach())
        optimizer.step()
        optimizer.zero_grad()

    replay = _captured(update) if device == "cuda" else update

    def epoch() -> float:
        total.zero_()
        windows = torch.randperm(len(x), device=device)[: len(x) - len(x) % len(window)].view(-1, len(window))
        for rows in windows:
            window.copy_(rows)
            replay()
        return total.item() / len(windows)

    return epoch


def _captured(update: Callable[[], None]) -> Callable[[], None]:
    import torch

    side, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        for _ in range(2):  # compiles, and makes the optimizer's state
            update()
    torch.cuda.synchronize()
    with torch.cuda.graph(graph, stream=side):
        update()
    return graph.replay


def torch_objective(workload: str) -> Callable[[], float]:
    """The network gives its own loss. It takes each window whole, as accumulating would change a contrastive one."""
    import torch
    from torch_models import build

    (batch, steps, by_length), (net, optimizer) = batching(workload), build(workload)
    data = [torch.from_numpy(values) for values in arrays(workload).values()]

    def epoch() -> float:
        total, order = 0.0, torch.randperm(len(data[0]))
        for rows in (order[data[-1][order].argsort(stable=True)] if by_length else order).split(batch * steps):
            loss = net(*(values.index_select(0, rows) for values in data))
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            total += loss.item() * len(rows)
        return total / len(order)

    return epoch


def torch_evaluation(workload: str) -> Callable[[], float]:
    import torch
    from torch_models import build

    net, batches = build(workload)[0].eval(), iter(EVALUATION_BATCHES * 100)
    data = [torch.from_numpy(values) for values in arrays(workload).values()]

    @torch.inference_mode()
    def epoch() -> float:
        total, batch = 0.0, next(batches)
        for x, y, *lengths in zip(*(values.split(batch) for values in data), strict=True):
            output = net(x, *lengths).flatten(0, -2)
            total += torch.nn.functional.cross_entropy(output, y.flatten()).item() * len(x)
        return total / len(data[0])

    return epoch


def jax_epoch(workload: str) -> Callable[[], float]:
    """A small network's whole epoch is one XLA program. A heavy one is quicker with a program for each update."""
    import jax
    import optax
    from jax_models import build

    (batch, steps, _), data, rng = batching(workload), arrays(workload), np.random.default_rng(0)
    x, y, (net, weights, optimizer) = jax.numpy.asarray(data["x"]), jax.numpy.asarray(data["y"]), build(workload)
    state = jax.tree.map(jax.numpy.array, (weights, optimizer.init(weights)))

    def update(x, y, state, window):
        def loss_of(weights, rows):
            return optax.softmax_cross_entropy_with_integer_labels(net(weights, x[rows]), y[rows]).mean() / steps

        parts = [jax.value_and_grad(loss_of)(state[0], rows) for rows in window]
        loss, gradients = jax.tree.map(lambda *terms: sum(terms[1:], terms[0]), *parts)
        change, remembered = optimizer.update(gradients, state[1])
        return (optax.apply_updates(state[0], change), remembered), loss

    one = jax.jit(update, donate_argnums=2)
    every = jax.jit(lambda x, y, state, windows: jax.lax.scan(functools.partial(update, x, y), state, windows))

    def epoch() -> float:
        nonlocal state
        windows, losses = rng.permutation(len(x)).reshape(-1, steps, batch), []
        for part in [windows] if workload.startswith("mlp") else windows:
            state, loss = (every if part is windows else one)(x, y, state, part)
            losses.append(loss)
        return float(np.mean(losses))

    return epoch


def main(peer: str, workload: str, epochs: str = "3") -> None:
    peers = {"torch": torch_epoch, "torch_eval": torch_evaluation, "jax": jax_epoch}
    peers |= {"torch": torch_objective} if workload in ("two_outputs", "contrastive") else {}
    peers["torch_bfloat16"] = functools.partial(torch_epoch, in_bfloat16=True)
    peers["graphs_float32"] = functools.partial(torch_graphs, in_bfloat16=False)
    peers["graphs_bfloat16"] = functools.partial(torch_graphs, in_bfloat16=True)
    epoch = peers[peer](workload)
    seconds, losses = [], []
    for _ in range(int(epochs)):
        started = time.perf_counter()
        losses.append(epoch())
        seconds.append(time.perf_counter() - started)
    print(json.dumps({"seconds": seconds, "loss": losses}))


if __name__ == "__main__":
    main(*sys.argv[1:])
