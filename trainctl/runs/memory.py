"""The memory that a whole run will take, which is checked before it begins, and what to do if there is too little."""

import gc
import mmap
from collections.abc import Iterable
from typing import Any, NamedTuple

from trainctl.backend.lanes import Workload
from trainctl.backend.workspace import SMALLER_BATCH, SMALLER_EXAMPLES
from trainctl.config import Config
from trainctl.core import machine
from trainctl.core.arrays import Array
from trainctl.core.bfloat16 import is_bfloat16
from trainctl.core.device import CPU, chosen_device
from trainctl.core.errors import UsageError
from trainctl.data.dataset import Dataset
from trainctl.nn.network import Network
from trainctl.runs.history import watched_metric
from trainctl.runs.init_from import source_file
from trainctl.runs.rules import Rules
from trainctl.store.checkpoints import Checkpoint
from trainctl.training.cluster import Cluster
from trainctl.training.memory import footprint

_PROGRAM_BYTES = 10 << 20  # the linker and the kernels
_BYTES_PER_EXAMPLE = 32  # of a member: its indices, an epoch's order, and what makes that
_SMALLER_NETWORK = "Choose a smaller model, or make its largest layers smaller."
_TRAIN_FEWER = (
    "Make the largest layers smaller, set sparse_grad on large embeddings, or train fewer weights: a `params` rule can "
    "freeze them with grad_req: null, or adapt them with lora: {rank: 8}."
)
_RECOMPUTE = " In a deep network, train.recompute: true needs much less, for a third more time."
_LESS_DATA = "Train on fewer examples or columns, or save arrays as a folder of .npy files, which is read from disk."


class _Part(NamedTuple):
    size: int
    what: str
    advice: str


class Budget:
    """For a training whose data is loaded, and whose networks are not yet made. All ranks must make one together."""

    def __init__(
        self, config: Config, network: Network, dataset: Dataset, origin: Checkpoint, cluster: Cluster, threads: int
    ) -> None:
        """`threads` are each member's."""
        self._config, self._dataset, self._cluster = config, dataset, cluster
        self._members, examples = config.data.folds or 1, dataset.splits["train"]
        self._batch = max(1, -(-min(config.train.batch_size, len(examples)) // cluster.size))
        workload = Workload.of(examples, self._batch, config.kvstore.contexts, threads, device=CPU)
        trained = Rules(config, network).ever_trained()
        halved = _in_bfloat16(network, origin) if chosen_device(config.train.device) == CPU else ()
        self._each = footprint(
            network,
            trained,
            config.optimizer,
            config.kvstore,
            workload,
            cluster.size,
            halved,
            bool(config.train.recompute),
        )
        self._has_id_tables = bool(origin.method.filled_tables) and any(s.kind == "id" for s in network.inputs.values())
        self._loaded = _held([*origin.model.values(), *origin.best.values(), *origin.trainer.values()])
        self._start_file = 0
        if config.init_from and not origin.model:  # only rank 0 reads the file
            self._start_file = self._each.weights if cluster.rank else source_file(config.init_from).stat().st_size
        self._state = self._members * len(config.optimizer.stored_states) * self._each.changing * bool(origin.trainer)
        self._what, self._free = "", 0

    @property
    def size(self) -> int:
        """The bytes needed beyond what the process holds now."""
        return self._total(self._parts(None))

    def check(self, what: str) -> None:
        self._cluster.barrier()  # ranks on one host measure it before any of them takes its share
        self._what, self._free = what, machine.memory_share(self._cluster.local_size)
        if self.size > self._free:
            gc.collect()  # earlier runs' networks
            self._free = machine.memory_share(self._cluster.local_size)
        self._cluster.barrier()
        self.check_compiled(None)

    def check_compiled(self, buffers: int | None) -> None:
        """Checks with the compiled programs' `buffers`, or with their estimate if those are None."""
        parts = self._parts(buffers)
        if machine.fits(size := self._total(parts), self._free):
            return
        cause, data = max(parts), _data_bytes(self._dataset)
        reason = f"The largest part, {machine.readable(cause.size)}, is for {cause.what}. {cause.advice}"
        if self._each.weights > self._free + data:
            reason = f"The weights alone take {machine.readable(self._each.weights)}. {_SMALLER_NETWORK}"
        elif data > cause.size:
            reason = f"The data already takes {machine.readable(data)}. {_LESS_DATA}"
        elif self._members > 1:
            reason += " Every fold has a network of its own, so fewer data.folds need less."
        if self._cluster.local_size > 1:
            reason += f" Those figures are for each of the {self._cluster.local_size} ranks on this host."
        raise UsageError(machine.shortage(size, self._what, self._free, reason))

    def _total(self, parts: list[_Part]) -> int:
        """A checkpoint or init_from's file is held only while the networks are made."""
        making = self._members * self._each.weights + self._state + self._start_file
        return _PROGRAM_BYTES + max(making, sum(part.size for part in parts) - self._loaded)

    def _parts(self, buffers: int | None) -> list[_Part]:
        config, each, members, splits = self._config, self._each, self._members, self._dataset.splits
        has_best = members > 1 or watched_metric(config).partition("_")[0] in splits
        # The last weights are put aside while the best ones' unknown ids are fitted.
        bests = has_best * (members + (self._has_id_tables and not config.train.early_stopping))
        is_ensemble_scored = members > 1 and "test" in splits
        labels = splits["train"].all_labels
        own_labels = sum(own.values.nbytes for own in labels if members > 1 and not own.shape.holds_ids)
        return [
            _Part(members * each.weights * (1 + is_ensemble_scored), "the weights", _SMALLER_NETWORK),
            _Part(
                members * each.update + bests * each.changing + 1,  # ahead of the weights, which freezing would spare
                "the gradients, the optimizer's state and the best epoch's weights",
                _TRAIN_FEWER,
            ),
            _Part(members * each.spare_gradients, "more copies of the gradients", "Use fewer threads or contexts."),
            _Part(
                members * each.buffers if buffers is None else buffers,
                f"micro-batches of {self._batch:,}",
                (SMALLER_BATCH if self._batch > 1 else f"{SMALLER_EXAMPLES} {_TRAIN_FEWER}")
                + _RECOMPUTE * (not config.train.recompute),
            ),
            _Part(members * (_BYTES_PER_EXAMPLE * len(splits["train"]) + own_labels), "the examples", _LESS_DATA),
        ]


def _in_bfloat16(network: Network, origin: Checkpoint) -> list[str]:
    if not origin.model:
        return [name for source in network.saved_weights() for name in source.in_bfloat16]
    return [name for name, own in (origin.member(0) if origin.members else origin).model.items() if is_bfloat16(own)]


def _data_bytes(dataset: Dataset) -> int:
    columns = (column for split in dataset.splits.values() for column in (*split.inputs.values(), *split.all_labels))
    return _held(column.values for column in columns)


def _held(arrays: Iterable[Array]) -> int:
    """The arrays' bytes in memory. Each counts once, and not if it is read from disk."""
    sizes = {}
    for array in arrays:
        owner: Any = array
        while getattr(owner, "base", None) is not None:
            owner = owner.base
        sizes[id(owner)] = 0 if isinstance(owner, mmap.mmap) else array.nbytes
    return sum(sizes.values())
