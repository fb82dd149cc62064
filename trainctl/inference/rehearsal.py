"""Running a model on made-up examples, to learn which kernels real ones will need."""

import contextlib
import itertools
import logging
from collections.abc import Iterator

import numpy as np

from trainctl.core.errors import DataError, UsageError
from trainctl.core.examples import Column, Examples
from trainctl.core.shapes import Shape
from trainctl.inference.model import Model
from trainctl.inference.sampling import next_token_reader
from trainctl.store.model_file import StoredModel

_TYPES = (np.float32, np.int32), (np.float64, np.int64), (np.uint8, np.int32)  # of numbers and of ids


def rehearse_model(stored: StoredModel) -> None:
    """What `predict`, `serve`, `generate` and `embed` run."""
    from trainctl.inference.embedding import run_embedder  # late: a server does without

    steps = rehearse_predicting(Model(stored))
    if stored.preprocessing.next_token:
        next_token_reader(stored, steps)([0] * steps)
    with contextlib.suppress(UsageError), only_errors_logged():  # not every network gives vectors
        rehearse_predicting(Model(run_embedder(stored, None, None)))


def rehearse_predicting(model: Model) -> int:
    """On sequences as short as the network takes, since lengths choose no kernel. Returns their length."""
    inputs = {name: model._network.inputs[name] for name in model._network.live_inputs}
    longest = max((shape.dims[0] for shape in inputs.values() if shape.has_steps), default=1)
    counts, steps = {1, model._runner.most_staged + 1}, min(2, longest)  # a few examples take a way of their own
    while True:
        try:
            for count, types in itertools.product(counts, _TYPES):
                columns = {name: _zeros(shape, steps, types) for name, shape in inputs.items()}
                model._forward(Examples(columns, None, np.zeros(count, np.int64)))
            return steps
        except DataError:  # too short, as for a convolution's kernel
            if steps == longest:
                raise
            steps = min(2 * steps, longest)


def _zeros(shape: Shape, steps: int, types: tuple[type, type]) -> Column:
    dims = (min(steps, shape.dims[0]), *shape.dims[1:]) if shape.ragged else shape.dims
    return Column.from_padded(np.zeros((1, *dims), types[shape.holds_ids]), shape)


@contextlib.contextmanager
def only_errors_logged() -> Iterator[None]:
    """Nobody wants advice on made-up data. The compiler's progress has a logger of its own."""
    log = logging.getLogger("trainctl")
    level = log.level
    log.setLevel(logging.ERROR)
    try:
        yield
    finally:
        log.setLevel(level)
