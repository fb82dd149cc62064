"""What the ranks of one run settle among themselves, outside the training step."""

import logging
import os
import socket
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

import numpy as np

from trainctl.config import Config
from trainctl.core.arrays import Array
from trainctl.core.errors import ConfigError, DataError, UsageError
from trainctl.core.machine import available_cpus, usable_cpus
from trainctl.core.settings.convert import to_plain
from trainctl.core.system import allowed_cores, unbound_cores
from trainctl.core.wording import listed
from trainctl.runs.resuming import DATA_PLACES, differences
from trainctl.store.checkpoints import Checkpoint
from trainctl.store.tensor_file import TensorFile
from trainctl.training.cluster import Cluster
from trainctl.training.launcher import allotted_cpus, find_launch
from trainctl.training.settings import LOCAL_TYPES

PER_RANK = ("train.threads", "init_from.path", *DATA_PLACES)


class _Binding(NamedTuple):
    host: str
    cores: list[int]
    cores_of_job: int  # on that host
    threads: int | None


def join(config: Callable[[], Config]) -> Cluster:
    """The config may opt out of MPI. It is read only under a launcher, and its errors wait until all ranks have met."""
    if (launch := find_launch(expects_one=True)) is None or launch.size == 1:
        return Cluster.alone()
    kvstore_type = None
    with suppress(UsageError, OSError), only_rank_0_speaks(launch.rank):
        kvstore_type = config().kvstore.type
    if kvstore_type in LOCAL_TYPES and find_launch():
        logging.getLogger("trainctl").info(f"kvstore.type is {kvstore_type}, so each process trains by itself.")
    return Cluster.join(kvstore_type)


@contextmanager
def only_rank_0_speaks(rank: int) -> Iterator[None]:
    def passes(record: logging.LogRecord) -> bool:
        return rank == 0 or record.levelno >= logging.ERROR

    logger = logging.getLogger("trainctl")
    logger.addFilter(passes)
    try:
        yield
    finally:
        logger.removeFilter(passes)


def check_kvstore(config: Config, cluster: Cluster) -> None:
    store = config.kvstore
    if store.compression and cluster.size * store.contexts < 2:
        raise ConfigError(
            "needs two replicas or more. Set kvstore.contexts, or start several ranks with mpiexec.",
            ("kvstore", "compression"),
        )


def check_same_command(cluster: Cluster, resume: bool, overrides: list[str]) -> None:
    commands = cluster.gather_json(overrides if resume else None)
    for rank, command in enumerate(commands):
        if command != commands[0]:
            raise UsageError(f"Ranks 0 and {rank} differ in --resume or its --set. Give every rank the same command.")


def check_same_config(cluster: Cluster, config: Config) -> None:
    first, *others = cluster.gather_json(to_plain(config))
    for rank, other in enumerate(others, 1):
        changes = [
            change
            for change in differences(first, other)
            if not change.is_one_of(PER_RANK)
            or (change.key != "train.threads" and None in (change.before, change.after))
        ]
        if changes:
            raise UsageError(
                f"Ranks 0 and {rank} have different configs: {listed([str(c) for c in changes], quotes=False)}."
            )


def check_same_fingerprint(cluster: Cluster, fingerprint: dict[str, str]) -> None:
    first, *others = cluster.gather_json(fingerprint)
    for rank, other in enumerate(others, 1):
        if changes := differences(first, other):
            raise DataError(
                f"Ranks 0 and {rank} have different data ({listed([change.key for change in changes], quotes=False)}). "
                "Every rank needs a full copy of the same files."
            )


def threads_per_rank(cluster: Cluster, chosen: int | None) -> int:
    """The `chosen` number, or else a share of the host's cores, unless the launcher has given each rank its own."""
    if cluster.size == 1 and find_launch() is None:
        return chosen or available_cpus()
    own = _Binding(socket.gethostname(), sorted(allowed_cores()), _cores_of_job(), chosen)
    bindings = [_Binding(*binding) for binding in cluster.gather_json(own)]
    if cluster.size > 1 or "OMPI_COMM_WORLD_SIZE" in os.environ:  # which binds even a single rank
        _warn_of_idle_cores(bindings)
    sharers = sum(other.host == own.host and not {*own.cores}.isdisjoint(other.cores) for other in bindings)
    if available_cpus() < len(own.cores):  # a cgroup's quota, which covers all the ranks in it
        sharers = max(sharers, cluster.local_size)
    return chosen or max(1, available_cpus() // sharers)


def _cores_of_job() -> int:
    return min(usable_cpus(unbound_cores()), allotted_cpus() or sys.maxsize)


def _warn_of_idle_cores(bindings: list[_Binding]) -> None:
    for host in dict.fromkeys(binding.host for binding in bindings):
        there = [binding for binding in bindings if binding.host == host]
        used, offered = len({core for binding in there for core in binding.cores}), there[0].cores_of_job
        is_meant = all(binding.threads and binding.threads <= len(binding.cores) for binding in there)
        if 2 * used <= offered and not is_meant:
            logging.getLogger("trainctl").warning(
                f"The ranks on {host} are bound to {used} of its {offered} cores, so the rest stay idle. "
                "Give mpiexec --bind-to none, or srun --cpus-per-task."
            )
            return


def share_tensors(cluster: Cluster, tensors: dict[str, Array]) -> dict[str, Array]:
    """Rank 0's, on every rank."""
    layout = cluster.share([[name, tensor.dtype.str, tensor.shape] for name, tensor in tensors.items()])
    if cluster.rank:
        tensors = {name: np.empty(shape, dtype) for name, dtype, shape in layout}
    for tensor in tensors.values():
        cluster.share_array(tensor)
    return tensors


def share_checkpoint(cluster: Cluster, checkpoint: Checkpoint | None) -> Checkpoint:
    """Rank 0's, on every rank: the others may not see the run folder."""
    file = checkpoint.pack() if checkpoint else TensorFile({}, {})
    metadata, path = cluster.share([file.metadata, str(checkpoint and checkpoint.path)])
    tensors = share_tensors(cluster, file.tensors)
    return checkpoint or Checkpoint.unpack(TensorFile(tensors, metadata), Path(path))
