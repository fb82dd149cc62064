"""What a case does give: float32 passes through a Module, on examples whose padding is junk."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from trainctl.core.examples import Array, Column, Examples
from trainctl.core.settings.base import GradReq
from trainctl.core.shapes import Shape
from trainctl.gradcheck.case import Case
from trainctl.gradcheck.differences import EPOCH, joined
from trainctl.gradcheck.point import Point
from trainctl.nn.module import LossSum, Module
from trainctl.nn.sparse import RowSparse

_JUNK_ID = -(10**9)


@dataclass(frozen=True)
class Outcome:
    outputs: Array  # every example's, without padding, flattened and joined
    input_gradients: dict[str, Array]  # likewise
    parameter_gradients: dict[str, Array]
    sparse_rows: dict[str, Array]
    loss: LossSum | None
    padding_is_zero: bool
    changed_tensors: list[str]

    @property
    def gradients(self) -> dict[str, Array]:
        return self.parameter_gradients | self.input_gradients


class Tuned:
    def __init__(self, case: Case, point: Point, train: bool, threads: int) -> None:
        self._case, self._point, self._train = case, point, train
        self._module = Module(case.network, loss=case.loss, threads=threads, seed=point.seed, init=None)
        columns = {name: _column(examples, case.network.inputs[name]) for name, examples in point.inputs.items()}
        self._examples = Examples(columns, None, np.arange(len(point), dtype=np.int64))

    def run(
        self,
        requests: Mapping[str, GradReq],
        old: Mapping[str, Array],
        micro_batches: int = 1,
        inputs_need_grad: bool = True,
    ) -> Outcome:
        """Forward and backward, with `old` in the parameters' gradients beforehand."""
        module, point = self._module, self._point
        module.load_state_dict(point.tensors)
        module.bind("write")
        for name, gradient in old.items():
            module.parameters[name].zero_grad()
            module.parameters[name].backward(gradient)
        module.bind(requests, inputs_need_grad)

        outputs: list[Array] = []
        inputs: dict[str, list[Array]] = {}
        losses = []
        for examples in np.array_split(np.arange(len(point)), micro_batches):
            state = point.state_of(examples)
            batch = module.forward(
                self._examples.subset(examples), train_mode=self._train, initial_state=state, epoch=EPOCH
            )
            outputs += list(batch)
            chosen = [point.targets[index] for index in examples]
            targets = _padded(chosen, batch.shape[1]) if self._case.network.output.has_steps else np.stack(chosen)
            losses.append(module.backward(targets) if self._case.loss is None else module.backward(labels=targets))
            for name, gradients in module.input_grads.items():
                inputs.setdefault(name, []).extend(gradients)

        has_steps = self._case.network.output.has_steps
        real_outputs, stray = _unpadded(outputs, point.targets) if has_steps else (joined(outputs), False)
        real_inputs = {name: _unpadded(examples, point.inputs[name]) for name, examples in inputs.items()}
        held = {name: module.parameters[name].grad for name in requests}
        sums = [loss for loss in losses if loss is not None]
        return Outcome(
            real_outputs,
            {name: values for name, (values, _) in real_inputs.items()},
            {name: grad.to_dense() if isinstance(grad, RowSparse) else grad.copy() for name, grad in held.items()},
            {name: grad.indices for name, grad in held.items() if isinstance(grad, RowSparse)},
            LossSum(sum(part.loss for part in sums), sum(part.targets for part in sums)) if sums else None,
            not stray and not any(found for _, found in real_inputs.values()),
            [name for name, now in module.state_dict().items() if now.tobytes() != point.tensors[name].tobytes()],
        )


def _column(examples: Sequence[Array], shape: Shape) -> Column:
    if not shape.ragged:
        return Column.from_padded(np.stack(examples), shape)
    lengths = np.array([len(example) for example in examples])
    return Column.from_padded(_padded(examples, lengths.max() + 1), shape, lengths)


def _padded(examples: Sequence[Array], steps: int) -> Array:
    first = examples[0]
    padded = np.full(
        (len(examples), steps, *first.shape[1:]), np.nan if first.dtype.kind == "f" else _JUNK_ID, first.dtype
    )
    for row, example in zip(padded, examples, strict=True):
        row[: len(example)] = example
    return padded


def _unpadded(padded: Sequence[Array], like: Sequence[Array]) -> tuple[Array, bool]:
    """The real values, joined, and whether the padding holds anything but zeros."""
    pairs = [(values, len(example)) for values, example in zip(padded, like, strict=True)]
    return joined([values[:steps] for values, steps in pairs]), any(values[steps:].any() for values, steps in pairs)
