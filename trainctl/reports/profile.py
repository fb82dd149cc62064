"""Where a config's training time goes. It trains for a moment, with a clock on every kernel, and keeps nothing."""

import time
from collections import defaultdict
from typing import TypedDict

import numpy as np

from trainctl.config import LoadedConfig
from trainctl.core.arrays import Array
from trainctl.core.checksums import Progress
from trainctl.core.examples import Examples, longest_lengths
from trainctl.ir.graph import Graph, Label
from trainctl.ir.operations.attention import Attention, AttentionGradient
from trainctl.nn.network import Network
from trainctl.runs.setup import build_stepper, prepare
from trainctl.training.order import epoch_order

_CHUNK_SECONDS = 0.1  # between looks at the clock, and at Ctrl-C


class Part(TypedDict):
    name: str  # a layer, or data, loss, optimizer or threads
    type: str | None  # a layer's
    phase: str
    seconds: float  # per update, averaged over the threads
    share: float
    gflops: float | None  # all threads together; zeros that were skipped count


class Profile(TypedDict):
    device: str
    threads: int
    updates: int
    examples: int
    seconds_per_update: float
    examples_per_second: float
    parts: list[Part]


def profile(loaded: LoadedConfig, seconds: float, threads: int | None, progress: Progress | None = None) -> Profile:
    config, train = loaded.config, loaded.config.train
    dataset, network = prepare(loaded, progress)
    examples = dataset.splits["train"]
    with loaded.locating():
        stepper = build_stepper(loaded, dataset, network, threads)
        order = epoch_order(examples, config.seed, 1, train.window, train.shuffle, dataset.buckets)
        stepper.begin_epoch(1, order)
        stepper.run(1)  # compiles, and touches the memory for the first time

    seen: list[Array] = []
    chunk, windows, started = 1, 0, time.perf_counter()
    while not seen or time.perf_counter() - started < seconds:
        if stepper.window == stepper.windows:
            stepper.begin_epoch(1, order)
        first = stepper.window
        spent = stepper.profile(chunk)
        seen.append(order[first * train.window : stepper.window * train.window])
        windows += stepper.window - first
        chunk = max(1, min(2 * chunk, int(_CHUNK_SECONDS * windows / (time.perf_counter() - started))))

    trained = examples.subset(np.concatenate(seen))
    operations, total = _operations(stepper.compiled().graph, network, trained), sum(spent.values())
    types = {node.name: node.layer.type_name for node in network.live_nodes}
    parts = [
        Part(
            name=name,
            type=types.get(name) if (name, phase) in operations else None,
            phase=phase,
            seconds=part / windows,
            share=part / total,
            gflops=operations[name, phase] / part * 1e-9 if operations.get((name, phase)) else None,
        )
        for (name, phase), part in spent.items()
    ]
    layout = stepper.compiled().executable.listing().layout
    return Profile(
        device=layout["device"],
        threads=layout["threads"],
        updates=windows,
        examples=len(trained),
        seconds_per_update=total / windows,
        examples_per_second=len(trained) / total,
        parts=parts,
    )


def _operations(graph: Graph, network: Network, examples: Examples) -> dict[Label, float]:
    """The floating-point operations of each layer's products on these examples."""
    lengths, layers = longest_lengths(examples), {node.name for node in network.live_nodes}
    longest = max((shape.dims[0] for shape in network.inputs.values() if shape.ragged), default=1)
    real_shares = np.ones(1) if lengths is None else lengths / longest
    operations: defaultdict[Label, float] = defaultdict(float)
    for operation in graph.operations:
        if operation.label[0] in layers:
            power = 2 if isinstance(operation, Attention | AttentionGradient) else 1  # every step meets every other
            share = float(np.mean(real_shares**power)) if operation.y.shape.ragged else 1
            operations[operation.label] += 2.0 * operation.multiply_adds * len(examples) * share
    return dict(operations)
