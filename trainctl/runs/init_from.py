"""The tensors that `init_from` starts a network with."""

from pathlib import Path

import numpy as np

from trainctl.core.errors import ConfigError, DataError, UsageError
from trainctl.core.examples import Array
from trainctl.core.settings.suggestions import quote
from trainctl.nn.network import Network
from trainctl.runs.model_file import model_path
from trainctl.runs.rules import listed, matching
from trainctl.runs.tensor_file import read_tensors
from trainctl.training.settings import InitFrom

KEY = ("init_from",)
TORCH_COUNTER = ".num_batches_tracked"  # in every state_dict with a batch norm, and of no use to ours


def source_file(init_from: InitFrom) -> Path:
    try:
        return model_path(init_from.path)
    except UsageError as error:
        raise ConfigError(str(error), KEY) from None


def initial_tensors(init_from: InitFrom, network: Network) -> dict[str, Array]:
    path, glob = source_file(init_from), init_from.match or "*"
    stored = read_tensors(path).tensors
    wanted = matching(network.tensors, glob)
    if init_from.match is not None and not wanted:
        raise ConfigError(
            f"{quote(glob)} matches none of the network's tensors: {listed(network.tensors)}.", (*KEY, "match")
        )
    missing = [name for name in wanted if name not in stored]
    extra = [
        name for name in matching(stored, glob) if name not in network.tensors and not name.endswith(TORCH_COUNTER)
    ]
    misshapen = [
        f"{name} ({stored[name].shape} there, {tuple(network.tensors[name].shape)} here)"
        for name in wanted
        if name in stored and stored[name].shape != tuple(network.tensors[name].shape)
    ]
    faults = {"Missing from the file": missing, "Extra in the file": extra, "Of another shape": misshapen}
    if any(faults.values()):
        found = " ".join(f"{fault}: {listed(names)}." for fault, names in faults.items() if names)
        raise ConfigError(
            f"{path} does not fit the network. {found} To take only some tensors, write "
            "init_from: {path: PATH, match: GLOB}.",
            KEY,
        )
    with np.errstate(over="ignore"):
        tensors = {name: stored[name].astype(np.float32, copy=False) for name in wanted}
    if broken := first_not_finite(tensors):
        raise DataError(f"{path}: {broken} holds NaN or infinity, so training cannot start from it.")
    return tensors


def first_not_finite(tensors: dict[str, Array]) -> str | None:
    """The extremes tell, without a mask the size of the tensor."""
    for name, tensor in tensors.items():
        if not (np.isfinite(tensor.min(initial=0)) and np.isfinite(tensor.max(initial=0))):
            return name
    return None
