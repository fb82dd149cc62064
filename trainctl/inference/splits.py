"""Predictions for one of a run's own splits. Out of fold, each example has the member that did not train on it."""

import logging
from collections.abc import Iterator, Sequence

import numpy as np
from msgspec.structs import replace

from trainctl.core.arrays import Array
from trainctl.core.errors import UsageError
from trainctl.core.examples import Column, Examples
from trainctl.core.shapes import Shape
from trainctl.data.forecast import Forecasts
from trainctl.data.new_data import Chunk
from trainctl.data.settings import ARRAY_FORMATS
from trainctl.inference.batches import SplitChunk
from trainctl.inference.layer_output import up_to_layer
from trainctl.inference.model import Model, RawOutputs
from trainctl.runs.evaluate import is_tuned_on
from trainctl.runs.stored_data import StoredSplit, read_new_file
from trainctl.store.model_file import StoredModel

_FOLD = "fold.of"  # beside the inputs: each example's. No layer reads it


class _OutOfFold(Model):
    def __init__(self, stored: StoredModel, threads: int | None) -> None:
        super().__init__(stored.scorer(0), threads)
        self._members = [Model(stored.scorer(fold), threads) for fold in range(stored.folds)]

    def _forward(self, examples: Examples) -> RawOutputs:
        folds = examples.inputs[_FOLD].values[examples.indices]
        parts = [
            (folds == fold, self._members[fold]._forward(examples.subset(examples.indices[folds == fold])))
            for fold in np.unique(folds)
        ]
        joined: RawOutputs = {}
        for name, targets in self._targets.items():
            whole = np.zeros((len(folds), *max(raw[name][0].shape[1:] for _, raw in parts)), np.float32)
            steps = np.zeros(len(folds), np.int64)
            for own, raw in parts:
                outputs, lengths, _ = raw[name]
                whole[own, : outputs.shape[1]], steps[own] = outputs, 0 if lengths is None else lengths
            joined[name] = whole, steps if targets.per_step else None, None
        return joined


def split_predictor(
    model: StoredModel, split: StoredSplit, keep: Sequence[str], layer: str | None, threads: int | None
) -> tuple[Model, Iterator[Chunk]]:
    """The chunks have their examples' places in the file, and any folds."""
    is_out_of_fold = split.name == "validation" and bool(model.folds) and layer is None
    if is_tuned_on(model, split.name, split.notice) and layer is None:
        logging.getLogger("trainctl").info(
            "These rows chose the threshold or the bounds, which flatters their scores. `eval` allows for that."
        )
    chunks = _chunks(split, keep, split.dataset.fold_of if is_out_of_fold else None)
    if is_out_of_fold:
        return _OutOfFold(model, threads), chunks
    return Model(model if layer is None else up_to_layer(model, layer), threads), chunks


def _chunks(split: StoredSplit, keep: Sequence[str], fold_of: Array | None) -> Iterator[Chunk]:
    dataset = split.dataset
    examples, origin = dataset.splits[split.name], dataset.origins[split.name]
    pipeline, chunks = dataset.preprocessing, iter([Chunk(examples, None, origin.files, origin)])
    places, wanted = None, examples.indices
    if pipeline.forecast and isinstance(origin, Forecasts) and origin.steps is not None:
        if keep:
            raise UsageError("A forecast's split has a row for each step, with its series and time. Remove --keep.")
        about = origin.places(pipeline.forecast.step, np.arange(len(origin.steps)), origin.steps)
        yield SplitChunk(examples, None, None, origin, {origin.noun: origin.lines, "step": origin.steps} | about)
        return
    if keep or not (pipeline.format in (*ARRAY_FORMATS, "table") or pipeline.next_token):
        # The data set has no unused cells and no words as they are written, so the file is read again.
        chunks = read_new_file(split.file, pipeline, True, (), keep)
        wanted = wanted[np.argsort(origin.lines[wanted])]
        places = origin.lines[wanted]
    for chunk in chunks:
        assert chunk.origin is not None
        lines, indices = chunk.origin.lines, chunk.examples.indices
        known = np.arange(len(lines))  # each example's index in the data set
        chosen = np.arange(len(indices))
        if places is not None:
            known = wanted[places.searchsorted(lines).clip(max=len(places) - 1)]
            chosen = np.flatnonzero((origin.lines[known] == lines)[indices])
        own, kept = chunk.examples.subset(indices[chosen]), {origin.noun: lines}
        if fold_of is not None:
            own = replace(own, inputs=own.inputs | {_FOLD: Column(fold_of[known], Shape("id", ()))})
            kept["fold"] = fold_of[known].astype(np.int64) + 1
        if len(own):
            tokens = {name: [texts[at] for at in chosen] for name, texts in (chunk.tokens or {}).items()}
            names = chunk.names and [chunk.names[index] for index in own.indices]
            yield SplitChunk(own, tokens or None, names, chunk.origin, kept)
