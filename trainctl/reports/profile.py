"""Where a config's training time goes. It trains for a moment, with a clock on every kernel, and keeps nothing."""

import time
from typing import TypedDict

import numpy as np

from trainctl.config import LoadedConfig
from trainctl.core.examples import Array, Examples
from trainctl.data.catalog import Progress
from trainctl.data.order import epoch_order, longest_lengths
from trainctl.nn.layers.base import Node
from trainctl.nn.layers.recurrent import Recurrent
from trainctl.nn.module import Module
from trainctl.runs.setup import build_module, build_task, build_trainer, prepare
from trainctl.training.stepper import Stepper

_CHUNK_SECONDS = 0.1  # between looks at the clock, and at Ctrl-C


class Part(TypedDict):
    name: str  # a layer, or data, loss, optimizer or threads
    type: str | None  # a layer's
    phase: str
    seconds: float  # per update, averaged over the threads
    share: float
    gflops: float | None  # all threads together; zeros that were skipped count


class Profile(TypedDict):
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
        module = build_module(config, network, threads)
        objective = build_task(config, dataset, network).objective()
        trainer = build_trainer(config, module, len(examples))
        stepper = Stepper(
            module, trainer, objective, examples, train.batch_size, train.accumulation_steps, train.ignore_stale_grad
        )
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
    operations, total = _operations(module, trained), sum(spent.values())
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
    return Profile(
        threads=min(stepper.lanes.threads, stepper.lanes.count),
        updates=windows,
        examples=len(trained),
        seconds_per_update=total / windows,
        examples_per_second=len(trained) / total,
        parts=parts,
    )


def _operations(module: Module, examples: Examples) -> dict[tuple[str, str], float]:
    """The floating-point operations of each layer's products on these examples."""
    network, lengths = module.network, longest_lengths(examples)
    longest = max((shape.dims[0] for shape in network.inputs.values() if shape.ragged), default=1)
    real_share = 1.0 if lengths is None else float(lengths.mean()) / longest
    trainable = {name for name, parameter in module.parameters.items() if not parameter.is_frozen}
    has_gradient: set[str] = set()
    operations = {}
    for node in network.live_nodes:
        forward = 2.0 * node.layer.multiply_adds(node) * len(examples) * (real_share if node.shape.ragged else 1)
        for_weights = not trainable.isdisjoint(node.tensors.values())
        for_inputs = not has_gradient.isdisjoint(node.inputs)
        if for_weights or for_inputs:
            has_gradient.add(node.name)
        operations[node.name, "forward"] = forward
        operations[node.name, "backward"] = forward * for_weights + forward * (
            1 if for_inputs else _recurrent_share(node)
        )
    return operations


def _recurrent_share(node: Node) -> float:
    """The share of a layer's products that a gradient goes back through even if its input needs none."""
    if not isinstance(node.layer, Recurrent):
        return 0.0
    specs = node.layer.tensor_specs(node.input_shapes)
    weights = {name: spec.size for name, spec in specs.items() if name.startswith("weight")}
    return sum(size for name, size in weights.items() if not name.startswith("weight_ih_l0")) / sum(weights.values())
