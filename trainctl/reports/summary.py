"""What a config would train: its data, its layers and their parameters. No kernel is compiled."""

import math
from typing import TYPE_CHECKING, NotRequired, TypedDict

from trainctl.config import LoadedConfig
from trainctl.core.checksums import Progress
from trainctl.runs.refit import first_config
from trainctl.runs.rules import Rules
from trainctl.runs.setup import build_stepper, prepare

if TYPE_CHECKING:
    from trainctl.backend.plan import ProgramPlan


class LayerSummary(TypedDict):
    name: str
    type: str
    inputs: list[str]
    output: str
    tensors: dict[str, tuple[int, ...]]  # by stored name, so a shared one has its owner's
    shares: list[str]  # the layers that own some of them
    parameters: int  # its own: a shared tensor counts once, for its owner
    frozen: int  # of those, in epoch 1
    used: bool  # the network's output depends on it


class Summary(TypedDict):
    examples: dict[str, int]
    inputs: dict[str, str]
    notes: list[str]
    layers: list[LayerSummary]  # with each block's parts in its place
    blocks: dict[str, str]  # the type of each of the network's own layers that has parts
    parameters: int
    trainable: int
    batch_size: int
    accumulation_steps: int
    updates_per_epoch: int
    folds: NotRequired[int]  # each has a network of its own, which the rest describes
    plan: NotRequired["ProgramPlan"]


def summarize(
    loaded: LoadedConfig, progress: Progress | None = None, with_plan: bool = False, threads: int | None = None
) -> Summary:
    """The plan is that of the first epoch, in one process."""
    dataset, network = prepare(loaded, progress)
    treatments = Rules(loaded.config, network).in_epoch(1)
    layers = []
    for node in network.nodes:
        tensors = {stored: network.tensors[stored].shape for stored in node.tensors.values()}
        own = {
            name: math.prod(shape)
            for name, shape in tensors.items()
            if name in treatments and name.startswith(f"{node.name}.")
        }
        layers.append(
            LayerSummary(
                name=node.name,
                type=node.layer.type_name,
                inputs=list(node.inputs),
                output=str(node.shape),
                tensors=tensors,
                shares=sorted({name.removesuffix(f".{local}") for local, name in node.tensors.items()} - {node.name}),
                parameters=sum(own.values()),
                frozen=sum(size for name, size in own.items() if treatments[name].grad_req == "null"),
                used=node.live,
            )
        )
    train, folds = loaded.config.train, first_config(loaded.config).data.folds
    summary = Summary(
        examples=dataset.sizes,
        inputs={name: str(shape) for name, shape in network.inputs.items()},
        notes=dataset.notes,
        layers=layers,
        blocks={str(layer.name): layer.type_name for layer in network.layers if layer.is_composite},
        parameters=sum(layer["parameters"] for layer in layers),
        trainable=sum(layer["parameters"] - layer["frozen"] for layer in layers),
        batch_size=train.batch_size,
        accumulation_steps=train.accumulation_steps,
        updates_per_epoch=-(-len((dataset.member(0) if folds else dataset).splits["train"]) // train.window),
    )
    if folds:
        summary["folds"] = folds
    if with_plan:
        from trainctl.backend.plan import describe  # late, so that the table alone does without the back end

        with loaded.locating():
            stepper = build_stepper(loaded, dataset, network, threads, loaded.config.kvstore.contexts)
            summary["plan"] = describe(stepper.compiled().executable)
    return summary
