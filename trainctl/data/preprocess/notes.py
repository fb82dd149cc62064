"""What a run's header says about its data."""

from collections.abc import Mapping

import numpy as np

from trainctl.core.examples import Column, Examples
from trainctl.core.wording import counted, listed
from trainctl.data.preprocess.preprocessing import Preprocessing
from trainctl.data.raw import membership

_COLUMNS_SHOWN = 40


def column_notes(stored: Preprocessing) -> list[str]:
    """Each column's treatment."""
    notes = []
    numeric = [feature.column for feature in stored.features if feature.kind == "number"]
    if numeric:
        filler = "the last known value" if stored.layout.history else "the mean"
        gaps = "with missing values kept" if stored.layout.keep_missing else f"with {filler} for missing values"
        notes.append(f"Standardised, {gaps}: {listed(numeric, _COLUMNS_SHOWN)}")
    one_hot = [f"{feature.column!r} ({feature.width})" for feature in stored.features if feature.categories]
    if one_hot:
        more = f" and {len(one_hot) - _COLUMNS_SHOWN:,} more" if len(one_hot) > _COLUMNS_SHOWN else ""
        notes.append(f"One-hot: {', '.join(one_hot[:_COLUMNS_SHOWN])}{more}")
    for feature in (feature for feature in stored.features if feature.cycles is not None):
        places = f", and its position in the {', '.join(feature.cycles)}" if feature.cycles else ""
        notes.append(f"Date: {feature.column!r}, as a trend{places}")
    notes += [
        f"{'Text' if role.kind == 'text' else 'Ids'}: {role.column!r}, as the input {role.input!r}"
        for role in stored.layout.roles
        if role.kind in ("text", "id")
    ]
    if order := [role.column for role in stored.layout.order_by]:
        ahead = f"; {counted(stored.layout.history, 'row')} forecast the next {stored.layout.horizon:,}"
        notes.append(f"In order of {listed(order)}{ahead * bool(stored.layout.history)}")
    if stored.array_scales:
        and_targets = ", and y" if stored.target_scales else ""
        notes.append(f"Standardised: each feature of {listed(stored.array_scales)}{and_targets}")
    if stored.layout.pixel_range:
        notes.append("Images of more than eight bits: {:g} is black, and {:g} white".format(*stored.layout.pixel_range))
    if (framing := stored.layout.framing) and stored.layout.format != "npz":
        how = "stretched" if framing.resized == framing.shape[1:] else "resized and cropped"
        notes.append("Images: {} to {} x {}, and normalised as the model says".format(how, *framing.shape[1:]))
    if targets := [role.column for role in stored.layout.roles if role.is_label]:
        treatment = "standardised" if stored.target_scales else "not scaled"
        if stored.classes:
            treatment = counted(len(stored.classes), "class", "classes")
            treatment = f"sets of {len(stored.classes):,} labels" if stored.layout.label_separator else treatment
        notes.append(f"Target: {listed(targets)} ({treatment})")
    return notes


def vocabulary_notes(stored: Preprocessing, splits: Mapping[str, Examples]) -> list[str]:
    """Each vocabulary's size and unknown rates. Sequences must not have been cut yet."""
    notes = []
    for name, vocabulary in stored.vocabularies.items():
        of_input = f" of {name!r}" if len(stored.inputs) > 1 else ""
        if vocabulary.kind == "piece":
            notes.append(f"Tokenizer{of_input}: the model's own, with {len(vocabulary.tokens):,} tokens")
            continue
        rates = [f"{split} {_unknown_rate(found.inputs[name], found):.1%}" for split, found in splits.items()]
        size = counted(len(vocabulary.tokens), "id" if vocabulary.kind == "id" else "token")
        notes.append(f"Vocabulary{of_input}: {size}; unknown: {', '.join(rates)}")
    return notes


def _unknown_rate(column: Column, split: Examples) -> float:
    chosen = membership(split.indices, len(column), column.lengths)
    return float(np.count_nonzero((column.values[: len(chosen)] == 0) & chosen) / np.count_nonzero(chosen))
