"""The encoders of a model's columns. The model stores them, and all of its data goes through them."""

from collections.abc import Collection, Sequence
from typing import Any, Literal, NamedTuple, cast

import msgspec
import numpy as np
from msgspec.structs import replace

from trainctl.core.arrays import Array
from trainctl.core.errors import OUTPUT
from trainctl.core.examples import Column, Examples
from trainctl.core.settings.base import Count, Natural
from trainctl.core.shapes import Shape
from trainctl.core.wording import quoted
from trainctl.data import limits
from trainctl.data.batch import Batch, Origin, Strings
from trainctl.data.encoders.array import ArrayEncoder, TargetArrayEncoder
from trainctl.data.encoders.base import Encoder, Remarks
from trainctl.data.encoders.category import UNSEEN, CategoryEncoder, IdEncoder, SeriesEncoder
from trainctl.data.encoders.chat import ChatEncoder
from trainctl.data.encoders.classes import NO_LABEL, ClassEncoder
from trainctl.data.encoders.image import ImageColumnEncoder, ImageEncoder
from trainctl.data.encoders.indices import IndexEncoder
from trainctl.data.encoders.number import DateEncoder, NumberEncoder
from trainctl.data.encoders.scale import Scale
from trainctl.data.encoders.subwords import SegmentEncoder, SubwordEncoder, Subwords
from trainctl.data.encoders.text import TextEncoder
from trainctl.data.encoders.weight import WeightEncoder
from trainctl.data.forecast import Forecasts, StoredForecast, Summary, step_names
from trainctl.data.needs import DEFAULT_INPUT, TargetKind
from trainctl.data.settings import NEXT_TOKEN_FORMATS
from trainctl.data.sources.base import Reading

Feature = NumberEncoder | DateEncoder | CategoryEncoder
TokenEncoder = TextEncoder | SubwordEncoder | ChatEncoder | SegmentEncoder | IdEncoder
Input = TokenEncoder | ArrayEncoder | ImageEncoder | ImageColumnEncoder
Target = NumberEncoder | ClassEncoder | IndexEncoder | TargetArrayEncoder
KERNEL_FROM_VALUES = 2**20  # of the vector `data`. Fewer stay in cache while each column is written


def slot(use: str, encoder: Encoder) -> str:
    """The name of a column's values once they are read, as an input, a target or the order."""
    kind = f" as {type(encoder).__name__}" * (use == "target")  # two outputs may read one column in two ways
    return f"{use} {encoder.column}{kind}"


class Encoded(NamedTuple):
    examples: Examples
    origin: Origin
    subwords: dict[str, Subwords]  # by input


class Pipeline(msgspec.Struct, frozen=True, kw_only=True, omit_defaults=True):
    reading: Reading
    features: list[Feature] = []  # a table's columns, in the order of the vector `data`
    encoders: dict[str, Input] = {}  # by the name of each other input
    targets: dict[str, list[Target]] = {}  # by output: one encoder of labels, or one for each column of numbers
    target_kind: TargetKind | Literal["several"] = "none"  # with several outputs, ask `of_output` about their labels
    reconstructs: dict[str, str] = {}  # by output: the input that is its target
    weight: WeightEncoder | None = None
    order_by: list[NumberEncoder | DateEncoder] = []
    forecast: StoredForecast | None = None
    sequence_length: Natural = 0  # of running text, whose labels are its next tokens
    max_length: Count | None = None
    inputs: dict[str, Shape] = {}  # as the training file gave them
    assignment: bytes = b""  # packed: each example's split or fold, where init_from's model had a say in it
    published: dict[str, dict[str, str]] = {}  # by pretrained layer: its small files, but for a tokenizer held above
    layer_settings: dict[str, dict[str, Any]] = {}  # by layer: what it took from training's values, such as bins' edges
    begun_in: int | None = None  # the format that the run was migrated from

    def to_json(self) -> str:
        return msgspec.json.encode(self).decode()

    @property
    def format(self) -> str:
        return self.reading.format

    @property
    def next_token(self) -> bool:
        return self.format in NEXT_TOKEN_FORMATS

    @property
    def is_running_text(self) -> bool:
        return self.format == "text"

    def of_output(self, name: str) -> "Pipeline":
        """The pipeline as if that output were the only one."""
        if self.target_kind != "several":
            return self
        return self.with_targets(
            {OUTPUT: self.targets[name]} if name in self.targets else {},
            {OUTPUT: self.reconstructs[name]} if name in self.reconstructs else {},
        )

    def with_inputs(self, inputs: Collection[str]) -> "Pipeline":
        """To predict from a file that may lack the others, such as one side of a pair."""
        if self.forecast:
            return self
        read = {*inputs, *(text for name, text in self.word_features.items() if name in inputs)}
        encoders = {name: encoder for name, encoder in self.encoders.items() if name in read}
        return replace(self, features=self.features * (DEFAULT_INPUT in read), encoders=encoders, reconstructs={})

    def with_targets(self, targets: dict[str, list[Target]], reconstructs: dict[str, str]) -> "Pipeline":
        """For one output, or for none."""
        kind: TargetKind = "none"
        if targets:
            kind = "numbers" if isinstance(targets[OUTPUT][0], NumberEncoder | TargetArrayEncoder) else "classes"
        elif reconstructs:
            encoder = self.encoders.get(reconstructs[OUTPUT])
            holds_ids = encoder.shape.holds_ids if isinstance(encoder, ArrayEncoder) else encoder is not None
            kind = "classes" if holds_ids else "numbers"
        return replace(self, targets=targets, reconstructs=reconstructs, target_kind=kind)

    @property
    def reads_labels(self) -> bool:
        """Whether scoring a file needs more of it than the inputs."""
        return bool(self.targets or self.weight) or (self.next_token and self.target_kind != "none")

    @property
    def input_encoders(self) -> list[Encoder]:
        """One for each column that an input reads, so two for a pair. Word features share their text's."""
        own: list[Encoder] = [*self.features, *self.encoders.values()]
        own += [replace(found, column=second) for found in own for second in found.columns[1:]]
        return [found for found in own if not getattr(found, "feature", "")]

    @property
    def target_encoders(self) -> list[Target]:
        """The encoders of all outputs' labels."""
        return [encoder for own in self.targets.values() for encoder in own]

    @property
    def has_standardised_labels(self) -> bool:
        if source := self.reconstructs.get(OUTPUT):
            own = [self.encoders[source]] if source in self.encoders else self.features
            return any(getattr(found, "scales", None) or getattr(found, "scale", None) for found in own)
        return bool(self.target_scales)

    @property
    def class_encoder(self) -> ClassEncoder | None:
        return next((found for found in self.target_encoders if isinstance(found, ClassEncoder)), None)

    @property
    def tokens(self) -> dict[str, TokenEncoder]:
        """The inputs that have a vocabulary."""
        return {name: found for name, found in self.encoders.items() if not isinstance(found, ArrayEncoder)}

    @property
    def word_features(self) -> dict[str, str]:
        """By such an input as data.pair: that of the text that it is made from."""
        return {name: name.rpartition(".")[0] for name, found in self.encoders.items() if getattr(found, "feature", "")}

    @property
    def output_size(self) -> int | None:
        if self.next_token:
            return self.inputs[DEFAULT_INPUT].vocabulary
        if OUTPUT in self.reconstructs:
            shape = self.inputs[self.reconstructs[OUTPUT]]
            return shape.vocabulary if shape.holds_ids else shape.step_size
        return sum(encoder.width for encoder in self.target_encoders) * self._horizon or None

    @property
    def classes(self) -> list[str] | None:
        return next((getattr(found, "classes", None) for found in self.target_encoders), None)

    @property
    def has_label_sets(self) -> bool:
        return bool(self.class_encoder and self.class_encoder.separator)

    @property
    def class_names(self) -> list[str] | None:
        """None when labels are bare indices, sets or numbers."""
        if self.next_token or OUTPUT in self.reconstructs:
            return self.token_names(self.reconstructs.get(OUTPUT, DEFAULT_INPUT))
        return None if self.has_label_sets else self.classes

    @property
    def target_names(self) -> list[str] | None:
        """A table's target columns; or the labels, where an example has a set of them."""
        if self.has_label_sets or self.format != "table":
            return self.classes if self.has_label_sets else None
        return step_names([encoder.column for encoder in self.target_encoders], self._horizon) or None

    @property
    def target_scales(self) -> list[Scale]:
        """For each output, if numeric targets are standardised."""
        scales = (getattr(found, "scales", None) or [getattr(found, "scale", None)] for found in self.target_encoders)
        return [scale for own in scales for scale in own if scale] * self._horizon

    @property
    def target_mean(self) -> Array | None:
        return np.array([scale.mean for scale in self.target_scales]) if self.target_scales else None

    @property
    def target_std(self) -> Array | None:
        return np.array([scale.std for scale in self.target_scales]) if self.target_scales else None

    @property
    def _horizon(self) -> int:
        """The steps that one example forecasts."""
        return self.forecast.horizon if self.forecast and self.forecast.history else 1

    @property
    def summary(self) -> Summary | None:
        return self.forecast.summary if self.forecast else None

    @property
    def series_encoders(self) -> list[SeriesEncoder]:
        return [SeriesEncoder(column=column) for column in self.forecast.series] if self.forecast else []

    @property
    def forecast_columns(self) -> Sequence[str]:
        return self.summary.targets if self.summary else [encoder.column for encoder in self.target_encoders]

    @property
    def widths(self) -> dict[str, int]:
        """By column: of its part of a table's `data`."""
        return self.summary.widths if self.summary else {feature.column: feature.width for feature in self.features}

    def with_target_scales(self, mean: Array, std: Array) -> "Pipeline":
        pairs = zip(self.target_scales, mean.tolist(), std.tolist(), strict=True)
        scales = (replace(old, mean=m, std=s) for old, m, s in pairs)

        def rescaled(encoder: Any) -> Any:
            if getattr(encoder, "scales", None):
                return replace(encoder, scales=[next(scales) for _ in encoder.scales])
            return replace(encoder, scale=next(scales)) if getattr(encoder, "scale", None) else encoder

        return replace(self, targets={name: list(map(rescaled, own)) for name, own in self.targets.items()})

    def with_raw_labels(self, outputs: Collection[str]) -> "Pipeline":
        """Those outputs' labels are not standardised."""

        def raw(encoder: Target) -> Target:
            if isinstance(encoder, TargetArrayEncoder):
                return replace(encoder, scales=None)
            return replace(encoder, scale=None) if isinstance(encoder, NumberEncoder) else encoder

        targets = {name: list(map(raw, own)) if name in outputs else own for name, own in self.targets.items()}
        return replace(self, targets=targets)

    def token_names(self, input: str = DEFAULT_INPUT) -> list[str] | None:
        return self.tokens[input].vocabulary if input in self.tokens else None

    def spelled(self, input: str, ids: list[int]) -> list[str]:
        """Each token for people to read."""
        return self.tokens[input].spelled(ids) if input in self.tokens else list(map(str, ids))

    def column_values(self, vector: Array, origin: Origin | None = None, row: int = 0) -> dict[str, str]:
        """One example's `data`, as the table's cells. A summary's part starts with its column's own value."""
        parts = dict(zip(self.widths, np.split(vector, np.cumsum(list(self.widths.values()))), strict=False))
        shown = {own.column: own.show(parts[own.column][: own.width]) for own in self.features}
        if self.forecast and self.summary:
            shown = {self.order_by[0].column: "the step"} | shown | dict.fromkeys(self.summary.targets, "its past")
            shown |= origin.cells(self.forecast.step, row) if isinstance(origin, Forecasts) else {}
        exact = origin.exact.items() if origin else ()
        return shown | {column: f"{values[row]:.0f}" for column, values in exact if not np.isnan(values[row])}

    def slots(self, labels: bool = True) -> dict[str, Encoder]:
        uses: dict[str, Sequence[Encoder]] = {
            "target": self.target_encoders * (labels and not self.summary),  # which takes them from the inputs
            "weight": [self.weight] if self.weight and labels else [],
            "input": self.input_encoders,
            "order": self.order_by,
            "series": self.series_encoders,
        }
        return {slot(use, found): found for use, encoders in uses.items() for found in encoders}

    def transform(self, batch: Batch, labels: bool, remarks: Remarks) -> Encoded:
        """From a batch that has been read. `max_length` is not applied yet, but to subwords."""
        inputs, subwords, origin = dict[str, Column](), dict[str, Subwords](), batch.origin
        if self.features:
            inputs[DEFAULT_INPUT] = self.vector(batch, remarks)
            long = (found for found in self.features if isinstance(found, NumberEncoder) and found.loses_digits)
            origin = replace(origin, exact={found.column: batch.columns[slot("input", found)] for found in long})
        for name, encoder in self.encoders.items():
            values = batch.columns[slot("input", encoder)]
            if isinstance(encoder, SubwordEncoder):
                seconds = (batch.columns[slot("input", replace(encoder, column=own))] for own in encoder.columns[1:])
                subwords[name] = encoder.subwords(values, self.max_length, *seconds)
                inputs[name] = subwords[name].ids
            elif isinstance(encoder, SegmentEncoder):
                inputs[name] = cast(Column, subwords[self.word_features[name]].segments)
            else:
                inputs[name] = encoder.transform(values, origin, remarks)
        examples = Examples(inputs, None, np.arange(batch.size, dtype=np.int64))
        if labels and isinstance(chat := self.encoders.get(DEFAULT_INPUT), ChatEncoder):
            examples = replace(examples, labels=chat.labels(batch.columns[slot("input", chat)], inputs[DEFAULT_INPUT]))
        elif labels and self.next_token:
            examples = replace(examples, labels=replace(text := inputs[DEFAULT_INPUT], values=text.values[1:]))
        else:
            columns = {name: inputs[source] for name, source in self.reconstructs.items()}
            for name, encoders in self.targets.items() if labels else ():
                columns[name] = self._labels(encoders, batch, subwords.get(DEFAULT_INPUT), remarks)
            if self.target_kind == "several":
                examples = replace(examples, by_output=columns)
            else:
                examples = replace(examples, labels=columns.get(OUTPUT))
        if labels and self.weight:
            weights = self.weight.transform(batch.columns[slot("weight", self.weight)], origin, remarks)
            examples = replace(examples, weights=weights)
        return Encoded(examples, origin, subwords)

    def vector(self, batch: Batch, remarks: Remarks) -> Column:
        """A table's features side by side. A kernel writes a large table's, with the same bits."""
        width, count = sum(feature.width for feature in self.features), batch.size
        columns = [(found, batch.columns[slot("input", found)]) for found in self.features]
        if count * width >= KERNEL_FROM_VALUES:
            from trainctl.backend.tables import Part, side_by_side

            widest = max(self.features, key=lambda feature: feature.width).column
            advice = f"The widest column is {quoted(widest)}; see `ignore`, `id_columns` and `limit`."
            limits.check_fits(count * width * 4, f"{batch.origin.path}: {count:,} rows of {width:,} features", advice)
            parts = [Part(*part) for found, values in columns for part in found.parts(values, batch.origin, remarks)]
            if (matrix := side_by_side(parts)) is not None:
                return Column(matrix, Shape("vector", (width,)))
        matrix, offset = np.zeros((count, width), np.float32), 0
        for found, values in columns:  # which also names a number that is too large
            own, part = matrix[:, offset : offset + found.width], found.transform(values, batch.origin, remarks)
            if isinstance(found, CategoryEncoder):  # an unseen category writes a zero to the column's first place
                own[np.arange(count), np.maximum(part, 0)] = part != UNSEEN
            else:
                own[:] = part.reshape(count, -1)
            offset += found.width
        return Column(matrix, Shape("vector", (width,)))

    def _labels(self, encoders: list[Target], batch: Batch, subwords: Subwords | None, remarks: Remarks) -> Column:
        """With several outputs, a row is kept though one has no value. That one's numbers are then all NaN."""
        pairs = [(encoder, batch.columns[slot("target", encoder)]) for encoder in encoders]
        has_gaps = self.format == "table" and self.target_kind == "several"
        encoder, values = pairs[0]
        if isinstance(encoder, NumberEncoder):
            # A forecast's targets are watched as features.
            columns: list[Any] = [
                found.transform(own, batch.origin, Remarks(True) if self.forecast else remarks) for found, own in pairs
            ]
            numbers = np.stack(columns, axis=1)
            if encoder.keep_missing:
                numbers[np.isnan(numbers).any(axis=1)] = np.nan
            return Column(numbers, Shape("vector", (len(columns),)))
        if isinstance(encoder, ClassEncoder) and isinstance(values, Strings):
            if encoder.separator and (are_missing := values.look_up(NO_LABEL.__eq__) > 0).any():
                flags = encoder.transform(values, batch.origin, remarks)
                return replace(flags, values=np.where(are_missing[:, None], np.float32("nan"), flags.values))
            if not encoder.separator and not self.forecast and not has_gaps:
                encoder.count_unlabelled(values, "_" if self.format == "conll" else "-1", batch.origin, remarks)
            values = subwords.spread(values) if subwords and subwords.starts is not None else values
        return encoder.transform(values, batch.origin, remarks)
