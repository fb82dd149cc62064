"""What a run's header says about its data."""

from collections.abc import Mapping

import numpy as np

from trainctl.core.examples import Column, Examples
from trainctl.core.wording import counted, listed
from trainctl.data.batch import membership
from trainctl.data.encoders.array import ArrayEncoder
from trainctl.data.encoders.category import CategoryEncoder, IdEncoder
from trainctl.data.encoders.image import ImageEncoder
from trainctl.data.encoders.number import DateEncoder, NumberEncoder
from trainctl.data.encoders.subwords import SegmentEncoder, SubwordEncoder
from trainctl.data.forecast import StoredForecast
from trainctl.data.pipeline import Pipeline

_COLUMNS_SHOWN = 40


def column_notes(stored: Pipeline) -> list[str]:
    """Each column's treatment."""
    notes, forecast = [], stored.forecast
    summarised = stored.summary.targets if stored.summary else ()
    if numeric := [own for own in stored.features if isinstance(own, NumberEncoder) and own.column not in summarised]:
        filler = "the last known value" if forecast else "the mean"
        gaps = "with missing values kept" if numeric[0].keep_missing else f"with {filler} for missing values"
        notes.append(f"Standardised, {gaps}: {listed([feature.column for feature in numeric], _COLUMNS_SHOWN)}")
    if one_hot := [
        f"{found.column!r} ({found.width})" for found in stored.features if isinstance(found, CategoryEncoder)
    ]:
        notes.append(f"One-hot: {listed(one_hot, _COLUMNS_SHOWN, quotes=False)}")
    for date in (feature for feature in stored.features if isinstance(feature, DateEncoder)):
        notes.append(
            f"Date: {date.column!r}, as a trend"
            + f", and its position in the {', '.join(date.cycles)}" * bool(date.cycles)
        )
    for name, found in stored.tokens.items() if stored.format == "table" else ():
        if name not in stored.word_features:
            kind, columns = "Ids" if isinstance(found, IdEncoder) else "Text", " + ".join(map(repr, found.columns))
            notes.append(f"{kind}: {columns}, as the input {name!r}")
    if order := [found.column for found in stored.order_by]:
        notes += _forecast_notes(forecast, order) if forecast else [f"In order of {listed(order)}"]
    if scaled := [name for name, found in stored.encoders.items() if isinstance(found, ArrayEncoder) and found.scales]:
        notes.append(f"Standardised: each feature of {listed(scaled)}" + ", and y" * bool(stored.target_scales))
    for name, images in stored.encoders.items():
        if not isinstance(images, ImageEncoder):
            continue
        if stored.format == "table":
            notes.append(f"Images: {images.column!r}, as the input {name!r}")
        if images.style.range:
            notes.append("Images of more than eight bits: {:g} is black, and {:g} white".format(*images.style.range))
        if images.style.background < 255:
            notes.append(
                f"Transparent images are put on {'grey' if images.style.background else 'black'}, since some are white"
            )
        if framing := images.framing:
            how = "stretched" if framing.resized == framing.shape[1:] else "resized and cropped"
            notes.append("Images: {} to {} x {}, and normalised as the model says".format(how, *framing.shape[1:]))
    for name in stored.targets if stored.format == "table" else ():
        own = stored.of_output(name)
        treatment = (
            "scaled by its series' past" if summarised else "standardised" if own.target_scales else "not scaled"
        )
        if own.classes:
            count = len(own.classes)
            treatment = f"sets of {count:,} labels" if own.has_label_sets else counted(count, "class", "classes")
        notes.append(f"Target: {listed(found.column for found in own.target_encoders)} ({treatment})")
    if stored.weight:
        notes.append(f"Weights: {stored.weight.column!r}, divided by their mean, {stored.weight.mean:.4g}")
    return list(dict.fromkeys(notes))


def _forecast_notes(forecast: StoredForecast, order: list[str]) -> list[str]:
    time = f"In order of {listed(order)}" + f", in steps of {forecast.step}" * bool(forecast.step)
    notes = [time + f", in a series for each {listed(forecast.series)}" * bool(forecast.series)]
    if summary := forecast.summary:
        seasons = (
            f"seasons of {listed(map(str, summary.seasons), quotes=False)} steps" if summary.seasons else "no season"
        )
        places = f", and each step's place in the {', '.join(summary.cycles)}" * bool(summary.cycles)
        notes.append(f"Forecast: {counted(forecast.horizon, 'step')} ahead, with {seasons}{places}")
    else:
        notes.append(f"Forecast: the next {forecast.horizon:,} from {counted(forecast.history or 0, 'row')}")
    return notes + [f"Known ahead: {listed(forecast.known, _COLUMNS_SHOWN)}"] * bool(forecast.known)


def vocabulary_notes(stored: Pipeline, splits: Mapping[str, Examples]) -> list[str]:
    """Each vocabulary's size and unknown rates. Sequences must not have been cut yet."""
    notes = []
    for name, encoder in stored.tokens.items():
        if isinstance(encoder, SegmentEncoder):
            continue
        of_input = f" of {name!r}" if len(stored.inputs) > 1 else ""
        if isinstance(encoder, SubwordEncoder):
            notes.append(f"Tokenizer{of_input}: the model's own, with {encoder.tokenizer.size:,} tokens")
            continue
        rates = [f"{split} {_unknown_rate(found.inputs[name], found):.1%}" for split, found in splits.items()]
        size = counted(len(encoder.vocabulary), "id" if isinstance(encoder, IdEncoder) else "token")
        notes.append(f"Vocabulary{of_input}: {size}; unknown: {', '.join(rates)}")
    return notes


def _unknown_rate(column: Column, split: Examples) -> float:
    chosen = membership(split.indices, len(column), column.lengths)
    return float(np.count_nonzero((column.values[: len(chosen)] == 0) & chosen) / np.count_nonzero(chosen))
