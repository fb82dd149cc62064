"""What the ranks of one run settle among themselves, outside the training step."""

import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np

from trainctl.config import Config
from trainctl.core.arrays import Array
from trainctl.core.errors import ConfigError, DataError, UsageError
from trainctl.core.machine import available_cpus
from trainctl.core.settings.convert import to_plain
from trainctl.runs.checkpoints import Checkpoint
from trainctl.runs.resuming import DATA_PLACES, differences
from trainctl.runs.rules import listed
from trainctl.runs.tensor_file import TensorFile
from trainctl.training.cluster import Cluster

PER_RANK = ("train.threads", "init_from.path", *DATA_PLACES)


@contextmanager
def only_rank_0_speaks(cluster: Cluster) -> Iterator[None]:
    def passes(record: logging.LogRecord) -> bool:
        return cluster.rank == 0 or record.levelno >= logging.ERROR

    logger = logging.getLogger("trainctl")
    logger.addFilter(passes)
    try:
        yield
    finally:
        logger.removeFilter(passes)


def check_kvstore(config: Config, cluster: Cluster) -> None:
    store = config.kvstore
    if cluster.size > 1 and store.type in ("local", "device"):
        raise ConfigError(
            f"{store.type} sums inside one process, but {cluster.size} ranks were started. "
            "Write dist_sync, or leave the type out.",
            ("kvstore", "type"),
        )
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
            raise UsageError(f"Ranks 0 and {rank} have different configs: {listed([str(c) for c in changes])}.")


def check_same_fingerprint(cluster: Cluster, fingerprint: dict[str, str]) -> None:
    first, *others = cluster.gather_json(fingerprint)
    for rank, other in enumerate(others, 1):
        if changes := differences(first, other):
            raise DataError(
                f"Ranks 0 and {rank} have different data ({listed([change.key for change in changes])}). "
                "Every rank needs the same, whole files."
            )


def threads_per_rank(cluster: Cluster) -> int:
    """A host's cores are shared among its ranks, unless the launcher has already given each its own."""
    if cluster.size == 1:
        return available_cpus()
    host = os.uname().nodename
    cores = set(os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else range(os.cpu_count() or 1))
    sharers = sum(name == host and not cores.isdisjoint(its) for name, its in cluster.gather_json([host, [*cores]]))
    if available_cpus() < len(cores):  # a cgroup's quota, which covers all the ranks in it
        sharers = max(sharers, cluster.local_size)
    return max(1, available_cpus() // sharers)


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
