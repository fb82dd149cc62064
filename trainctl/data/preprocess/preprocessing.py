"""All that is learnt from the training split and stored with the model, so that the model alone can read new data."""

import itertools
import math
from collections.abc import Iterator
from typing import Any

import msgspec
import numpy as np
from msgspec.structs import replace

from trainctl.core.arrays import Array
from trainctl.core.errors import DataError, UsageError
from trainctl.core.shapes import Shape
from trainctl.data.layout import DEFAULT_INPUT, VECTOR_KINDS, Layout
from trainctl.data.preprocess.features import Feature
from trainctl.data.preprocess.lengths import cut_shape
from trainctl.data.preprocess.vocabulary import Vocabulary
from trainctl.data.raw import Coded
from trainctl.data.settings import is_text_encoding
from trainctl.data.tokens import splitter
from trainctl.data.word_features import NAME

FORMAT_VERSION = 2
ARRAY_FORMATS = ("npz", "idx", "images")
_RANKS = {"id": 0, "vector": 1, "tokens": 1, "sequence": 2, "image": 3}
_LARGEST_SIZE = 2**31 - 1


class _Versioned(msgspec.Struct):
    version: int


class Preprocessing(msgspec.Struct, frozen=True, kw_only=True):
    version: int = FORMAT_VERSION
    layout: Layout
    inputs: dict[str, Shape]
    vocabularies: dict[str, Vocabulary] = {}  # by input
    features: list[Feature] = []  # a table's columns, in the order of the vector `data`
    output_size: int | None = None
    classes: list[str] | None = None
    target_scales: list[Feature] | None = None  # of numeric targets, if they are standardised
    array_scales: dict[str, list[Feature]] = {}  # by input, with `standardize`: of each feature
    array_ranges: dict[str, Feature] = {}  # by input: of a sample of its values, to hold new ones against
    # By pretrained layer: the small files that it came with, but for a tokenizer that the layout holds.
    published: dict[str, dict[str, str]] = {}
    layer_settings: dict[str, dict[str, Any]] = {}  # by layer: what it took from training's values, such as bins' edges

    def to_json(self) -> str:
        return msgspec.json.encode(self).decode()

    @classmethod
    def from_json(cls, text: str | bytes) -> "Preprocessing":
        try:
            version = msgspec.json.decode(text, type=_Versioned).version
            if not 1 <= version <= FORMAT_VERSION:
                raise DataError(
                    f"The model's preprocessing has format version {version}, but this trainctl reads up to "
                    f"{FORMAT_VERSION}. Upgrade trainctl."
                )
            stored = msgspec.json.decode(text, type=cls)
        except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
            raise DataError(f"The model's stored preprocessing is damaged: {error}.") from None
        for part, sound in stored._checks():
            if not sound:
                raise DataError(f"The model's stored preprocessing is damaged: its {part} are inconsistent.")
        return stored

    @property
    def next_token(self) -> bool:
        return self.layout.format == "text"

    @property
    def class_names(self) -> list[str] | None:
        """None when labels are bare indices, sets or numbers."""
        if self.layout.label_separator:
            return None
        return self.token_names(DEFAULT_INPUT) if self.next_token else self.classes

    @property
    def target_names(self) -> list[str] | None:
        """A table's label columns; or the labels, where an example has a set of them."""
        if self.layout.label_separator:
            return self.classes
        columns, steps = [role.column for role in self.layout.roles if role.is_label], range(1, self.layout.horizon + 1)
        if len(steps) > 1:
            return [f"{column}_{step}" if len(columns) > 1 else str(step) for step in steps for column in columns]
        return columns or None

    @property
    def target_mean(self) -> Array | None:
        return np.array([scale.mean for scale in self.target_scales]) if self.target_scales else None

    @property
    def target_std(self) -> Array | None:
        return np.array([scale.std for scale in self.target_scales]) if self.target_scales else None

    def with_target_scales(self, mean: Array, std: Array) -> "Preprocessing":
        scales = zip(self.target_scales or (), mean.tolist(), std.tolist(), strict=True)
        return replace(self, target_scales=[replace(old, mean=centre, std=spread) for old, centre, spread in scales])

    def column_values(self, vector: Array) -> dict[str, str]:
        """One example's `data`, as the table's cells."""
        parts = np.split(vector, np.cumsum([feature.width for feature in self.features]))
        return {feature.column: feature.show(part) for feature, part in zip(self.features, parts, strict=False)}

    def token_names(self, input: str = DEFAULT_INPUT) -> list[str] | None:
        return self.vocabularies[input].tokens if input in self.vocabularies else None

    def spelled(self, input: str, ids: list[int]) -> list[str]:
        """Each token for people to read. A tokenizer's pieces bring their own spaces."""
        if input in self.layout.tokenizers:
            return self.layout.tokenizers[input].spelled(ids)
        tokens = self.token_names(input)
        return [tokens[number] if tokens else str(number) for number in ids]

    def decode(self, input: str, ids: list[int]) -> str:
        return (self.layout.tokenizers.get(input) or self.vocabularies[input]).decode(ids)

    def encode_text(self, text: str) -> Array:
        for tokenizer in self.layout.tokenizers.values():
            return np.array(tokenizer.encode(text), np.int32)
        return self._text_vocabulary().encode(Coded.of(splitter(self.layout.tokens)(text)))

    def _text_vocabulary(self) -> Vocabulary:
        for vocabulary in self.vocabularies.values():
            if vocabulary.kind != "id":
                return vocabulary
        raise UsageError("This model does not read text.")

    def _checks(self) -> Iterator[tuple[str, bool]]:
        """Each check may rely on the ones before it."""
        layout, scales = self.layout, [*self.features, *(self.target_scales or ())]
        scales += [*self.array_ranges.values(), *itertools.chain.from_iterable(self.array_scales.values())]
        yield "scales", layout.pixel_range is None or layout.pixel_range[0] < layout.pixel_range[1]
        yield "shapes", bool(self.inputs) and all(map(_is_sound, [*self.inputs.values(), *layout.arrays.values()]))
        yield "scales", all(scale.std > 0 and scale.width > 0 for scale in scales) and abs(layout.scale) <= 1e30
        sizes = (layout.max_length, layout.tag_column, self.output_size)
        yield "sizes", all(size is None or 1 <= size <= _LARGEST_SIZE for size in sizes)
        yield "sizes", self.next_token <= layout.sequence_length <= _LARGEST_SIZE
        yield "sizes", 0 <= layout.history <= _LARGEST_SIZE and 1 <= layout.horizon <= (self.output_size or 1)
        yield "columns", bool(layout.order_by) or not layout.history
        yield "columns", all(role.kind in ("number", "date") for role in layout.order_by)
        for name, text in layout.word_features.items():
            parts = NAME.fullmatch(name)
            yield "inputs", parts is not None and parts["text"] == text and {name, text} <= self.vocabularies.keys()
        yield "reading options", layout.encoding is None or is_text_encoding(layout.encoding)
        yield "reading options", layout.delimiter is None or layout.delimiter.strip('"\r\n\0') == layout.delimiter
        yield "reading options", len(layout.delimiter or ",") == 1 and "" not in (layout.comment, layout.delimiter)
        for name, vocabulary in self.vocabularies.items():
            shape = self.inputs.get(name)
            yield "vocabularies", shape is not None and shape.kind == ("id" if vocabulary.kind == "id" else "tokens")
            yield "vocabularies", self.inputs[name].vocabulary == len(vocabulary.tokens) > 0
        pieces = {name: len(found.tokens) for name, found in self.vocabularies.items() if found.kind == "piece"}
        yield "tokenizers", pieces == {name: tokenizer.size for name, tokenizer in layout.tokenizers.items()}
        for tokenizer in layout.tokenizers.values():
            ids = (tokenizer.start or 0, *tokenizer.ends)
            yield "tokenizers", 1 <= tokenizer.longest <= _LARGEST_SIZE and 0 <= min(ids) <= max(ids) < tokenizer.size
        if layout.framing:
            shape = layout.arrays.get(DEFAULT_INPUT)
            yield "images", layout.framing.is_sound and shape is not None and shape.dims == layout.framing.shape
        if self.classes is not None:
            yield (
                "classes",
                len(self.classes) == (2 if layout.sigmoid and not layout.label_separator else self.output_size),
            )
        named = layout.targets == "classes" and not layout.index_labels and not self.next_token
        yield "classes", (self.classes is not None or not named) and (named or not layout.label_separator)
        yield "scales", not self.array_scales or layout.format == "npz"
        if layout.format == "table":
            yield "columns", self._columns_agree()
        elif layout.format in ARRAY_FORMATS:
            shapes = {name: cut_shape(shape, layout.max_length) for name, shape in layout.arrays.items()}
            yield "inputs", self.inputs == shapes and not self.vocabularies and not self.features
            yield "scales", self.target_scales is None or len(self.target_scales) == self.output_size
            for name, found in self.array_scales.items():
                yield "scales", name in shapes and not shapes[name].holds_ids and len(found) == shapes[name].features
            yield "inputs", layout.format == "npz" or list(self.inputs) == [DEFAULT_INPUT]
        else:
            yield (
                "inputs",
                list(self.inputs) == list(self.vocabularies) == [DEFAULT_INPUT, *layout.word_features] and not scales,
            )
            yield "inputs", self.inputs[DEFAULT_INPUT].kind == "tokens" and not layout.arrays

    def _columns_agree(self) -> bool:
        layout, roles = self.layout, self.layout.roles
        as_features = {kind: kind for kind in VECTOR_KINDS} | (
            {"target": "number", "class": "category"} if layout.history else {}
        )
        features = [(feature.column, feature.kind) for feature in self.features]
        coded = {name: "id" if vocabulary.kind == "id" else "text" for name, vocabulary in self.vocabularies.items()}
        read = [(role.input, role.kind) for role in roles if role.kind in ("text", "id")]
        vector = {DEFAULT_INPUT: table_shape(self.features, layout)} if features else {}
        labels, targets = [role.kind for role in roles if role.is_label], (self.output_size or 1) // layout.horizon
        expected = {"classes": ["class"], "numbers": ["target"] * min(targets, len(roles)), "none": []}
        return (
            features == [(role.column, as_features[role.kind]) for role in roles if role.kind in as_features]
            and sorted(coded.items()) == sorted([*read, *((name, "text") for name in layout.word_features)])
            and {name: shape for name, shape in self.inputs.items() if name not in coded} == vector
            and labels == expected[layout.targets]
            and (self.target_scales is None or len(self.target_scales) == labels.count("target") * layout.horizon)
            and len({role.column for role in roles}) == len(roles)
        )


def table_shape(features: list[Feature], layout: Layout) -> Shape:
    """Of the input `data`."""
    width = sum(feature.width for feature in features)
    return Shape("sequence", (layout.history, width)) if layout.history else Shape("vector", (width,))


def _is_sound(shape: Shape) -> bool:
    return (
        len(shape.dims) == _RANKS[shape.kind]
        and min(shape.dims, default=1) >= 1
        and math.prod(shape.dims) <= _LARGEST_SIZE
        and (shape.has_steps or not shape.ragged)
    )
