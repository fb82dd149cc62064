"""What `init_from` starts a run with: tensors, and the preprocessing that they depend on."""

import logging
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from trainctl.config import Config
from trainctl.core.arrays import Array
from trainctl.core.bfloat16 import is_bfloat16, is_finite
from trainctl.core.errors import ConfigError, DataError, UsageError
from trainctl.core.wording import listed, quoted
from trainctl.data.inherit import narrowed
from trainctl.data.pipeline import Pipeline
from trainctl.nn.ensemble import of_member
from trainctl.nn.layers import Layer
from trainctl.nn.layers.tensors import ADAPTER_SUFFIXES
from trainctl.nn.layers.wiring import data_inputs, input_names, layer_names
from trainctl.nn.lora import merged
from trainctl.nn.network import Network
from trainctl.nn.outputs import output_names
from trainctl.nn.torch_state import BATCH_COUNTER, by_own_names
from trainctl.runs.changed_layers import check_same_layers
from trainctl.runs.rules import matching
from trainctl.store.frozen import read_whole
from trainctl.store.model_file import StoredModel, check_tensors, described_task, model_path
from trainctl.store.tensor_file import read_metadata
from trainctl.training.settings import InitFrom

KEY = ("init_from",)
_LONGEST_WAY = 100  # of layers after the last matrix, where residual joins would double a list each time


def source_file(init_from: InitFrom) -> Path:
    try:
        return model_path(init_from.path)
    except UsageError as error:
        raise ConfigError(str(error), KEY) from None


def _source_model(path: Path) -> StoredModel | None:
    """Without its tensors; of an ensemble, one fold. None where the file has only tensors."""
    metadata = read_metadata(path)
    is_described = metadata.get("kind") == "model" and "preprocessing" in metadata
    return described_task(path, metadata).member(0) if is_described else None


def inherited_preprocessing(config: Config) -> Pipeline | None:
    """None where the file has only tensors, or the config asks to refit."""
    if (init_from := config.init_from) is None or init_from.preprocessing == "refit":
        return None
    if (source := _source_model(source_file(init_from))) is None:
        return None
    network, loaded = source.network, set(matching(source.network.tensors, init_from.match or "*"))
    # A layer depends on the meaning of the inputs that reach it, unless a fresh matrix on the way remixes them.
    reaching, depended_on = {name: {name} for name in network.inputs}, set[str]()
    for node in network.live_nodes:
        inputs, tensors = set().union(*(reaching[name] for name in node.inputs)), node.tensors.values()
        depended_on |= inputs if loaded.intersection(tensors) else set()
        is_fresh = any(name not in loaded and len(network.tensors[name].shape) > 1 for name in tensors)
        reaching[node.name] = set() if is_fresh else inputs
    outputs = _loaded_outputs(network, loaded, config)
    if outputs and source.preprocessing.next_token:
        depended_on |= set(network.inputs)  # its classes are its vocabulary
    renames = {name: name for name in depended_on}
    old_ids, new_ids = data_inputs(network.layers)[1], data_inputs(config.network)[1]
    if len(old_ids) == len(new_ids) == 1 and old_ids[0] in renames:  # a text need not keep its input's name
        renames[new_ids[0]] = renames.pop(old_ids[0])
    return narrowed(source.preprocessing, renames, outputs)


def inherited_scales(
    config: Config, fitted: Pipeline, inherited: Pipeline | None
) -> list[tuple[list[float], list[float]]] | None:
    """Where the targets' scales come with the weights: those of each member, in the run's units. Else None."""
    mean, std = fitted.target_mean, fitted.target_std
    if config.init_from is None or inherited is None or mean is None or std is None:
        return None
    if (theirs := inherited.target_std) is None or not np.array_equal(theirs, std):
        return None
    source = described_task(path := source_file(config.init_from), read_metadata(path))
    if source.folds != config.data.folds or not source.member_scales:
        return []
    members = [source.member(fold).preprocessing for fold in range(source.folds)]
    return [((own.target_std / std).tolist(), ((own.target_mean - mean) / std).tolist()) for own in members]


def _loaded_outputs(old: Network, loaded: set[str], config: Config) -> dict[str, str]:
    """By their new and old names: those whose last layer with a matrix is loaded, and that go on from it as before."""
    found, outputs = {}, config.all_outputs
    for old_name, end in old.output_nodes.items():
        nodes = old.of_output(old_name).live_nodes
        with_matrix = [n for n in nodes if any(len(old.tensors[name].shape) > 1 for name in n.tensors.values())]
        if not with_matrix or loaded.isdisjoint((last := with_matrix[-1]).tensors.values()):
            continue
        ending = _types_on_the_way(old.layers, last.name, end.name)
        for name, output in zip(output_names(outputs), outputs, strict=True):
            if _types_on_the_way(config.network, last.name, output.layer or layer_names(config.network)[-1]) == ending:
                found[name] = old_name
    return found


def _types_on_the_way(layers: Sequence[Layer], first: str, last: str) -> list[str]:
    """The types of the layers, or blocks, that lead from `first` to `last`. Empty if none do."""
    ways = dict[str, list[str]]()
    for name, layer, sources in zip(layer_names(layers), layers, input_names(layers), strict=True):
        before = [kind for source in sources for kind in ways.get(source.partition(".")[0], ())]
        if before or name == first.partition(".")[0]:
            ways[name] = [*before[:_LONGEST_WAY], layer.type_name]
    return ways.get(last.partition(".")[0], [])


def initial_tensors(
    init_from: InitFrom, network: Network, member: int = 0, folds: int | None = None
) -> dict[str, Array]:
    """The checked tensors that a network starts from; with `folds`, those of that member."""
    path, glob = source_file(init_from), init_from.match or "*"
    stored, metadata = (file := read_whole(path)).tensors, file.metadata
    if theirs := metadata.get("kind") == "model" and metadata.get("folds"):
        stored = of_member(stored, member if theirs == str(folds) else 0)
        if not member:
            taken = (
                "each fold starts from the matching one" if theirs == str(folds) else "the run starts from the first"
            )
            logging.getLogger("trainctl").info("%s has %s folds: %s.", path, theirs, taken)
    if source := _source_model(path):
        check_tensors(path, stored, source.network)
        stored = _with_adapters_carried_over(stored, source.network, network, glob)
    wanted = matching(network.tensors, glob)
    if init_from.match is not None and not wanted:
        raise ConfigError(
            f"{quoted(glob)} matches none of the network's tensors: {listed(network.tensors, quotes=False)}.",
            (*KEY, "match"),
        )
    for pair in ({name + suffix for suffix in ADAPTER_SUFFIXES} for name in network.adapters):
        if pair.isdisjoint(stored):  # they start fresh
            wanted = [name for name in wanted if name not in pair]
    try:
        stored = by_own_names({name: stored[name] for name in matching(stored, glob)}, network, strict=True)
    except UsageError as problem:
        raise ConfigError(f"{path} does not fit the network. {problem}", KEY) from None
    missing = [name for name in wanted if name not in stored]
    extra = [name for name in stored if name not in wanted and not name.endswith(BATCH_COUNTER)]
    misshapen = [
        f"{name} ({stored[name].shape} there, {tuple(network.tensors[name].shape)} here)"
        for name in wanted
        if name in stored and stored[name].shape != tuple(network.tensors[name].shape)
    ]
    faults = {"Missing from the file": missing, "Extra in the file": extra, "With a different shape": misshapen}
    if any(faults.values()):
        found = " ".join(f"{fault}: {listed(names, quotes=False)}." for fault, names in faults.items() if names)
        if any(name.endswith(ADAPTER_SUFFIXES) for name in extra + [entry.split()[0] for entry in misshapen]):
            found += " It has LoRA adapters: to keep training them, repeat its `lora` rules."
        raise ConfigError(
            f"{path} does not fit the network. {found} To take only some tensors, write "
            "init_from: {path: PATH, match: GLOB}.",
            KEY,
        )
    if source and not init_from.allow_changes:
        check_same_layers(source.network, network, set(wanted))
    with np.errstate(over="ignore"):
        tensors = {name: own if is_bfloat16(own := stored[name]) else own.astype("f", copy=False) for name in wanted}
    if broken := next((name for name, own in tensors.items() if not is_finite(own)), None):
        raise DataError(f"{path}: {broken} contains NaN or infinity, so training cannot start from it.")
    return tensors


def _with_adapters_carried_over(stored: dict[str, Array], old: Network, new: Network, glob: str) -> dict[str, Array]:
    """So that each loaded matrix starts as the W + (alpha / rank)·B·A that it was."""
    taken = set(matching(stored, glob))
    left_behind = {
        name: lora for name, lora in old.adapters.items() if taken.isdisjoint(name + s for s in ADAPTER_SUFFIXES)
    }
    stored = merged(stored, {name: lora for name, lora in left_behind.items() if name in taken})
    for name in (old.adapters.keys() & new.adapters.keys()) - left_behind.keys():
        b = name + ADAPTER_SUFFIXES[1]
        stored[b] = stored[b] * (old.adapters[name].factor / new.adapters[name].factor)
    return stored
