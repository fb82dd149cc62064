"""Rows of an embedding that no training example reads, such as the unknown id's, and which would stay random."""

import itertools
from collections.abc import Collection, Sequence

import numpy as np
from msgspec.structs import replace

from trainctl.config import Config
from trainctl.core.arrays import Array
from trainctl.core.examples import Examples
from trainctl.nn.checks import real_values
from trainctl.nn.layers.embedding import Embedding
from trainctl.nn.module import Module
from trainctl.nn.network import Network
from trainctl.nn.objective import Objective
from trainctl.pretrained.layer import Pretrained
from trainctl.runs.rules import Rules, matching
from trainctl.training.cluster import Cluster
from trainctl.training.evaluation import Evaluator

UNKNOWN = 0
MOST_SAMPLED, FEWEST_SAMPLED = 1024, 32
SAMPLE_WORK = 30_000_000  # multiply-adds, for each of the search's trials
DIRECTIONS = 8
STEPS = 0.5 ** np.arange(1, 7)  # as shares of the way from the mean row to a known id's
WORTHWHILE = 1e-4  # a smaller gain may be rounding


def fillable_tables(config: Config, network: Network) -> list[str]:
    """The embeddings that this run trains from scratch. A table that it loads has rows that another has trained."""
    loaded = matching(network.tensors, config.init_from.match or "*") if config.init_from else []
    published = tuple(f"{name}." for name, whole in network.composites.items() if isinstance(whole.layer, Pretrained))
    trained = Rules(config, network).ever_trained().difference(loaded)
    return [name for name in _tables(network) if name in trained and not name.startswith(published)]


def _tables(network: Network) -> dict[str, list[str]]:
    """The tensors that only embed a vocabulary's ids, with the inputs that hold those."""
    tables, others = dict[str, list[str]](), set[str]()
    for node in network.live_nodes:
        source = node.inputs[0]
        if isinstance(node.layer, Embedding) and source in network.inputs and network.inputs[source].vocabulary:
            tables.setdefault(node.tensors["weight"], []).append(source)
        else:
            others.update(node.tensors.values())
    return {name: inputs for name, inputs in tables.items() if name not in others}


class UnreadRows:
    """Since no example reads them, filling them in changes nothing that training computes."""

    def __init__(self, module: Module, tables: Collection[str], examples: Examples) -> None:
        network, self._module, self._examples = module.network, module, examples
        self._inputs = {name: inputs for name, inputs in _tables(network).items() if name in tables}
        self._read: dict[str, Array] = {}  # by table: for each id of the vocabulary
        for name, inputs in self._inputs.items():
            read = np.zeros(max(network.inputs[source].vocabulary or 0 for source in inputs), bool)
            for source in inputs:
                for ids, _ in real_values(examples.inputs[source], examples.indices):
                    read[ids] = True
            if read.any() and not read.all():
                self._read[name] = read
        self._sample = min(len(examples), MOST_SAMPLED, max(SAMPLE_WORK // max(network.work, 1), FEWEST_SAMPLED))
        self.id_tables = [
            name
            for name, read in self._read.items()
            if not read[UNKNOWN] and all(network.inputs[source].kind == "id" for source in self._inputs[name])
        ]

    def fill(self) -> None:
        """Fills them with the unknown id's row if that is trained, and else with the mean trained row."""
        for name, read in self._read.items():
            table = self._module.tensors[name].data[: len(read)]
            table[~read] = table[UNKNOWN] if read[UNKNOWN] else table.mean(0, np.float64, where=read[:, None])

    def fit(self, objectives: Sequence[Objective], cluster: Cluster) -> None:
        """Moves the `id_tables`' filled rows to where training examples with their id hidden have the least loss.

        The mean row need not give the mean answer: a deep network may be sure of a class there. All ranks must call it.
        """
        for name in self.id_tables:
            random, examples, read = np.random.default_rng(0), self._examples, self._read[name]
            hidden = {
                source: replace(column, values=np.full_like(column.values, UNKNOWN))
                for source, column in examples.inputs.items()
                if source in self._inputs[name]
            }
            chosen = np.sort(random.choice(examples.indices, self._sample, replace=False))
            sample = replace(examples, inputs=examples.inputs | hidden).subset(chosen)
            table = self._module.tensors[name].data[: len(read)]
            directions = table[random.permutation(np.flatnonzero(read))[:DIRECTIONS]] - table[UNKNOWN]
            _search(table[UNKNOWN], directions, Evaluator(self._module, objectives, sample, cluster))
            table[~read] = table[UNKNOWN]


def _search(row: Array, directions: Array, evaluator: Evaluator) -> None:
    """In place, by ever shorter steps. Gradients would need a second copy of the network."""
    best, least = row.copy(), evaluator.loss()
    for step, direction, sign in itertools.product(STEPS, directions, (1, -1)):
        row[:] = best + sign * step * direction
        if (loss := evaluator.loss()) < least - WORTHWHILE * abs(least):
            best, least = row.copy(), loss
    row[:] = best
