"""Plain and integrated gradients of one raw output, with respect to the inputs."""

import dataclasses
import functools
from dataclasses import dataclass
from typing import Literal

import numpy as np
from msgspec.structs import replace

from trainctl.core.arrays import Array
from trainctl.core.errors import UsageError
from trainctl.core.examples import Column, Examples
from trainctl.core.machine import available_cpus
from trainctl.core.shapes import Shape
from trainctl.core.wording import quoted, suggestion
from trainctl.data.needs import DEFAULT_INPUT
from trainctl.inference.array_files import pad_to
from trainctl.inference.batches import Batch, lengths_of, longest, with_free_lengths
from trainctl.inference.targets import Targets
from trainctl.nn.batch_size import bounded_batch, forward_batch
from trainctl.nn.layers import Layer
from trainctl.nn.layers.dropout import Dropout
from trainctl.nn.network import Network
from trainctl.store.model_file import StoredModel

Method = Literal["integrated-gradients", "gradient"]
Arrays = dict[str, Array]

STEPS = (50, 200, 800, 2000)
LARGE_SHARE = 0.05
_LEAPS = (
    "and more steps would not help: the output leaps right beside the baseline, as it does where a model such as "
    "Llama normalises zero vectors"
)
_ROUNDING = 1e-4  # an error this small is float32's, and more steps would not lessen it
_NEAREST = (2.405 / (2 * STEPS[-1] + 1)) ** 2  # the share of the path before the first of that many points
_gauss_legendre = functools.cache(np.polynomial.legendre.leggauss)


@dataclass(frozen=True)
class Question:
    """What to explain. Where the output is a sequence, `step` picks one of its steps; None sums them."""

    method: Method = "integrated-gradients"
    steps: int | None = None  # of the integration. None: for each example, the first of STEPS that is enough
    target: int | None = None  # None: each example's predicted class, or its largest output
    step: int | None = None


@dataclass(frozen=True)
class Attributions:
    """One batch's attributions. Sequences are padded to the batch's longest, with zeros."""

    batch: Batch
    by_input: Arrays  # each in its input's shape
    outputs: Array  # (n, K): at the chosen step, or summed over steps
    target: Array  # (n,)
    change: Array  # f(x) − f(baseline)
    delta: Array  # Σ attributions − change

    @property
    def is_rough(self) -> Array:
        """(n,): whether `delta` is large. Where large attributions cancel, the change alone is no measure of that."""
        largest = [np.abs(values).reshape(len(self.delta), -1).max(axis=1) for values in self.by_input.values()]
        allowed = LARGE_SHARE * np.max([np.abs(self.change), *largest], axis=0) + _ROUNDING
        return np.asarray(~(np.abs(self.delta) <= allowed))

    def arrays(self) -> tuple[Arrays, dict[str, tuple[int, ...]]]:
        """For an .npz, with the shapes that the inputs were padded to. `attributions` is of `data`, or the first."""
        main = DEFAULT_INPUT if DEFAULT_INPUT in self.by_input else next(iter(self.by_input))
        arrays, dims = {"target": self.target, "delta": self.delta.astype(np.float32)}, {}
        for name, values in self.by_input.items():
            key = "attributions" if name == main else f"attributions_{name}"
            arrays[key], dims[key] = values, self.batch.examples.inputs[name].shape.dims
        return arrays, dims


def output_index(targets: Targets, target: str) -> int:
    """A whole number is an output's index; anything else is a class's or a target column's name."""
    names = targets.output_names
    if target.isascii() and target.isdigit() and len(target) < 20 and int(target) < len(names):
        return int(target)
    if target in names:
        return names.index(target)
    if target in targets.names:
        raise UsageError(
            f"This model has one output, for {quoted(names[0])}: a negative attribution is evidence for "
            f"{quoted(target)}. Leave --target out."
        )
    raise UsageError(
        f"--target {quoted(target)} is neither an output's index, from 0 to {len(names) - 1}, nor its name."
        + suggestion(target, names)
    )


class Explainer:
    """Ids have no gradient, so it runs a copy of the network in which each embedding's vectors are an input."""

    def __init__(self, model: StoredModel, question: Question, threads: int | None = None) -> None:
        model = model.merged()
        self.network = with_free_lengths(model.network)
        if question.step is not None and not self.network.output.has_steps:
            raise UsageError("--step is for models with an output at each step, but this one has one per example.")
        self._question, self._texts = question, model.preprocessing.word_features
        self._targets = Targets(model)
        self._sources: dict[str, tuple[str, Array | None]] = {}  # the copy's input → the data's, and any table
        shapes, layers, tensors = dict[str, Shape](), list[Layer](), Arrays()
        for name in self.network.live_inputs:
            if not self.network.inputs[name].holds_ids:
                self._sources[name], shapes[name] = (name, None), self.network.inputs[name]
        for node in self.network.live_nodes:
            if node.layer.reads_ids:
                vectors = f"{node.name}.vectors"  # no layer has this name
                self._sources[vectors] = node.inputs[0], model.tensors[node.tensors["weight"]]
                shapes[vectors] = node.shape
                layers.append(Dropout(name=node.name, inputs=(vectors,), rate=0.0))
            else:  # a shared tensor's owner may be an embedding, so every layer gets its own
                layers.append(replace(node.layer, share=None))
                tensors |= {f"{node.name}.{local}": model.tensors[stored] for local, stored in node.tensors.items()}
        copy = Network(layers, shapes, from_nodes=True)
        tensors = {name: tensors[name] for name in copy.tensors}  # a block's copies still share a relative bias
        self._module = replace(model, network=copy, tensors=tensors).module(threads)
        self._module.bind(inputs_need_grad=True)

    def capacity(self, steps: int) -> int:
        """How many examples of that length may run at once."""
        cached = forward_batch(self.network, self._module.threads or available_cpus(), steps)
        return min(bounded_batch(self.network, steps), 4 * cached)  # fewer would not repay each pass's Python

    def explain(self, batch: Batch, baseline: Arrays) -> Attributions:
        """`baseline` has the shape of the batch's padded inputs. Inputs that it lacks, and all ids, start from zero."""
        examples, question = batch.examples, self._question
        given = {name: examples.inputs[name].padded(examples.indices) for name in self.network.inputs}
        lengths = lengths_of(examples)
        ends, starts = {}, {}
        for name, (source, table) in self._sources.items():
            ends[name] = given[source].astype(np.float32) if table is None else table[given[source]]
            starts[name] = baseline[source] if table is None and source in baseline else np.zeros_like(ends[name])

        at_start = self._forward(starts, lengths)
        at_end = self._forward(ends, lengths)
        weights = self._step_weights(batch, at_end)
        outputs, start_outputs = (self._per_example(values, weights) for values in (at_end, at_start))
        rows = np.arange(len(examples))
        if question.target is not None:
            target = np.full(len(rows), question.target)
        else:  # a sigmoid has no output for each class, and a sum over steps is no prediction
            is_class = self._targets.has_classes and not self._targets.is_sigmoid
            is_summed = weights is not None and question.step is None
            predicted = outputs[:, : len(self._targets.label_names)] if self._targets.scoring.widening else outputs
            target = self._targets.class_indices(outputs) if is_class and not is_summed else predicted.argmax(axis=1)
        chosen = np.zeros(outputs.shape, np.float32)
        chosen[rows, target] = 1
        output_grad = chosen.reshape(at_end.shape) if weights is None else weights[:, :, None] * chosen[:, None]

        change = (outputs - start_outputs)[rows, target]

        def attributions(found: Arrays) -> Attributions:
            by_input = self._by_input(found, given)
            total = sum(values.reshape(len(rows), -1).sum(axis=1, dtype=np.float64) for values in by_input.values())
            return Attributions(batch, by_input, outputs, target, change, total - change)

        if question.method == "gradient":
            return attributions(self._module.input_gradients(output_grad))
        starts, jumps = self._without_missing(starts, ends, lengths, output_grad, at_start)
        found, room = {name: np.zeros_like(end) for name, end in ends.items()}, self.capacity(longest(examples))
        rough = rows
        for steps in [question.steps] if question.steps else STEPS:
            first, last, own = ({name: of[name][rough] for name in of} for of in (starts, ends, lengths))
            for name, values in self._integrate(first, last, own, output_grad[rough], room, steps).items():
                found[name][rough] = np.where(np.isnan(ends[name][rough]), 0, values) + jumps[name][rough]
            result = attributions(found)
            if question.steps or not len(rough := np.flatnonzero(result.is_rough)):
                return result
            if steps == STEPS[0]:  # more steps would take minutes on a language model, and never reach such a leap
                near = {name: starts[name] + np.float32(_NEAREST) * (ends[name] - starts[name]) for name in ends}
                before, after = (self._per_example(self._forward(own, lengths), weights) for own in (starts, near))
                leaps = dataclasses.replace(result, delta=(after - before)[rows, target]).is_rough[rough]
                if leaps.any():
                    rough, problem = rough[leaps], _LEAPS
                    break
        else:
            problem = f"even with {steps:,} steps: the output is too steep between the baseline and the input"
        raise UsageError(
            f"The attributions of example {batch.first + rough[0] + 1} (counting from 1) do not add up to its output's "
            f"change, {problem}. To accept approximate attributions, give --steps, as in --steps {STEPS[0]}."
        )

    def _by_input(self, found: Arrays, given: Arrays) -> Arrays:
        """From the copy's inputs to the data's."""
        by_input = {name: np.zeros(values.shape, np.float32) for name, values in given.items()}
        for name, (source, table) in self._sources.items():
            by_input[source] += found[name] if table is None else found[name].sum(axis=-1)
        for name in by_input.keys() & self._texts:
            by_input[self._texts[name]] = by_input.get(self._texts[name], 0) + by_input.pop(name)
        return by_input

    def _without_missing(
        self, starts: Arrays, ends: Arrays, lengths: Arrays, output_grad: Array, outputs: Array
    ) -> tuple[Arrays, Arrays]:
        """No path leads from a number to a missing one. So those features jump first, one at a time.

        Returns where the path then starts, and the change that each jump made in the `outputs`.
        """
        starts, jumps = dict(starts), {name: np.zeros_like(values) for name, values in ends.items()}
        for name, end in ends.items():
            differs = np.isnan(starts[name]) != np.isnan(end)
            for feature in np.flatnonzero(differs.reshape(-1, end.shape[-1]).any(axis=0)):
                cells = differs & (np.arange(end.shape[-1]) == feature)
                starts[name] = np.where(cells, end, starts[name])
                before, outputs = outputs, self._forward(starts, lengths)
                change = ((outputs - before) * output_grad).reshape(len(end), -1).sum(axis=1)
                jumps[name] += (cells.T * change / cells.reshape(len(end), -1).sum(axis=1).clip(1)).T
        return starts, jumps

    def _forward(self, inputs: Arrays, lengths: Arrays) -> Array:
        columns = {}
        for name, values in inputs.items():
            shape = replace(self._module.network.inputs[name], dims=values.shape[1:])
            columns[name] = Column.from_padded(values, shape, lengths.get(self._sources[name][0]))
        return self._module.forward(Examples(columns, None, np.arange(len(values))))

    def _step_weights(self, batch: Batch, outputs: Array) -> Array | None:
        """(n, T): 1 at the steps that count. None when the output has no steps."""
        if not self.network.output.has_steps:
            return None
        lengths, step = np.asarray(self._module.output_lengths)[:, None], self._question.step
        positions = np.arange(outputs.shape[1])
        if step is None:
            return (positions < lengths).astype(np.float32)
        if (short := np.flatnonzero(lengths < (step + 1 if step >= 0 else -step))).size:
            raise UsageError(
                f"Example {batch.first + short[0] + 1} (counting from 1) has {lengths[short[0], 0]} output steps, "
                f"too few for --step {step}. Steps count from 0, or from -1 for the last."
            )
        return (positions == step % lengths).astype(np.float32)

    @staticmethod
    def _per_example(outputs: Array, weights: Array | None) -> Array:
        if weights is None:
            return outputs.reshape(len(outputs), -1).astype(np.float64)
        return np.einsum("ntk,nt->nk", outputs, weights, dtype=np.float64)

    def _integrate(
        self, starts: Arrays, ends: Arrays, lengths: Arrays, output_grad: Array, room: int, steps: int
    ) -> Arrays:
        """Gauss-Legendre along the straight path. A small batch takes several points of the path at once."""
        nodes, weights = _gauss_legendre(steps)
        shares, weights = ((nodes + 1) / 2).astype(np.float32), weights / 2
        spans = {name: ends[name] - starts[name] for name in ends}
        totals = {name: np.zeros(span.shape) for name, span in spans.items()}
        at_once = max(room // len(output_grad), 1)
        for first in range(0, len(shares), at_once):
            part = slice(first, first + at_once)
            count = len(shares[part])
            points = {
                name: np.concatenate(starts[name] + np.multiply.outer(shares[part], spans[name])) for name in spans
            }
            outputs = self._forward(points, {name: np.tile(values, count) for name, values in lengths.items()})
            # The engine pads sequences to the longest of these examples, which may not be the batch's longest.
            gradients = self._module.input_gradients(np.concatenate([output_grad[:, : outputs.shape[1]]] * count))
            for name, total in totals.items():
                padded = pad_to(gradients[name], total.shape[1:])
                total += np.einsum("p,p...->...", weights[part], padded.reshape(count, *total.shape))
        return {name: (totals[name] * spans[name]).astype(np.float32) for name in totals}
