"""A model's predictions for some examples, and the columns that they have in any table."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np

from trainctl.core.arrays import Array
from trainctl.data.words import places_of
from trainctl.inference.targets import Form
from trainctl.nn.outputs import score_name
from trainctl.training.entities import spans

if TYPE_CHECKING:
    import pyarrow as pa

Cells = TypeVar("Cells")
Columns = dict[str, Array | list[str]]  # numbers, or text


class Table:
    def columns(self) -> Columns:
        raise NotImplementedError

    def to_arrow(self) -> "pa.Table":
        """With the columns of `trainctl predict`'s CSV."""
        return arrow_table(self.columns())

    def to_pandas(self) -> Any:
        """With the columns of `trainctl predict`'s CSV. Needs pandas."""
        return self.to_arrow().to_pandas()

    def __arrow_c_stream__(self, requested_schema: object = None) -> object:
        """So that Polars and others take it as a table."""
        return self.to_arrow().__arrow_c_stream__(requested_schema)


@dataclass(frozen=True)
class Prediction(Table):
    """One entry per example, in the input's order. Where the output is a sequence, the second axis is its steps."""

    predictions: Array  # class names (indices, if classes have no names), or numbers in the target's own units
    probabilities: Array | None  # in the order of `Model.class_names`; None where the targets are numbers
    outputs: Array  # the last layer's, raw
    lengths: Array | None  # the output's real steps. Beyond them are zeros, but None for a name and -1 for an index
    form: Form = field(repr=False)
    tokens: list[list[str]] | None = field(default=None, repr=False)  # as a file has them, given an output for each
    files: list[str] | None = field(default=None, repr=False)  # of images
    texts: list[str] | None = field(default=None, repr=False)  # of sentences that came as raw text
    lower: Array | None = None  # of an interval, like `predictions`
    upper: Array | None = None

    def numbers(self) -> dict[str, Array]:
        """The predictions and any bounds, by their columns' name."""
        named = {"prediction": self.predictions, "lower": self.lower, "upper": self.upper}
        return {name: values for name, values in named.items() if values is not None}

    @property
    def sentences(self) -> list[str]:
        """What `entities` count their characters in: the raw texts, or else the tokens with spaces between them."""
        return self.texts or [" ".join(words) for words in self.tokens or ()]

    @property
    def entities(self) -> list[list[dict[str, Any]]] | None:
        """For tags such as B-PER: each sentence's, with `type`, `text`, `start`, `end` and `probability`."""
        if not (self.tokens and self.form.has_entities):
            return None
        found, index_of = [], {name: index for index, name in enumerate(self.form.names)}
        for text, words, (tags, probabilities) in zip(self.sentences, self.tokens, by_step(self), strict=True):
            places, indices = places_of(words, text), np.array([index_of[tag] for tag in tags])
            sure = probabilities[np.arange(len(indices)), indices]
            found.append(
                [
                    {"type": tags[first][2:], "text": text[start:end], "start": start, "end": end}
                    | {"probability": float(f"{sure[first : last + 1].min():.7g}")}
                    for first, last, _ in spans(self.form.names, indices, np.zeros_like(indices)).tolist()
                    if (start := places[first][0]) < (end := places[last][1])
                ]
            )
        return found

    def columns(self) -> Columns:
        columns = _columns(self) if self.lengths is None else _step_columns(self)
        if self.tokens:
            columns["tokens"] = [self.form.space.join(words) for words in self.tokens]
        return columns | ({"file": self.files} if self.files else {})


class Predictions(Table, Mapping[str, Prediction]):
    """Those of each output, by its layer."""

    def __init__(self, by_output: dict[str, Prediction]) -> None:
        self._by_output = by_output

    def __getitem__(self, name: str) -> Prediction:
        return self._by_output[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._by_output)

    def __len__(self) -> int:
        return len(self._by_output)

    def __repr__(self) -> str:
        return repr(self._by_output)

    def columns(self) -> Columns:
        return self.side_by_side(Prediction.columns)

    def side_by_side(self, columns_of: Callable[[Prediction], Mapping[str, Cells]]) -> dict[str, Cells]:
        """Each output's columns start with its name, but for those that describe the example."""
        return {
            key if key in ("tokens", "text", "file") else score_name(name, key): cells
            for name, own in self.items()
            for key, cells in columns_of(own).items()
        }


@dataclass(frozen=True)
class Vectors:
    """Embeddings. Their one column has a row of numbers for each example."""

    values: Array
    files: list[str] | None

    def columns(self) -> Columns:
        return {"vector": self.values, **({"file": self.files} if self.files else {})}


def arrow_table(columns: Columns) -> "pa.Table":
    import pyarrow as pa

    def text(cells: list[str]) -> "pa.Array":
        try:
            return pa.array(cells, pa.string())
        except UnicodeEncodeError:  # such as a file's name that is not UTF-8
            return pa.array([cell.encode(errors="backslashreplace") for cell in cells], pa.string())

    def numbers(cells: Array) -> Any:
        return cells if cells.ndim == 1 else pa.FixedSizeListArray.from_arrays(cells.ravel(), cells.shape[1])

    return pa.table({name: text(own) if isinstance(own, list) else numbers(own) for name, own in columns.items()})


def _columns(prediction: Prediction) -> Columns:
    form, values = prediction.form, prediction.predictions
    columns: Columns
    if form.has_classes:
        columns = {"prediction": values.tolist() if values.dtype == object else values}
    elif form.is_multi_label:
        columns = {"prediction": ["|".join(form.chosen(row)) for row in values]}
    else:
        columns = {
            header: own.reshape(len(own), -1)[:, place]
            for name, own in prediction.numbers().items()
            for place, header in enumerate(_number_headers(name, form))
        }
    if prediction.probabilities is not None:
        columns |= zip((f"p_{name}" for name in form.names), prediction.probabilities.T, strict=True)
    return columns


def _step_columns(prediction: Prediction) -> Columns:
    """A cell holds all of an example's steps, with spaces between them."""
    form, rows = prediction.form, list(by_step(prediction))
    columns: dict[str, list[list[str]]]
    if form.has_classes:
        columns = {
            "prediction": [[form.space.join(map(str, values))] for values, _ in rows],
            "probability": [digits(probabilities.max(axis=-1)) for _, probabilities in rows],
        }
    elif form.is_multi_label:
        columns = {"prediction": [["|".join(form.chosen(row)) or "_" for row in values] for values, _ in rows]}
    else:
        columns = {
            header: [digits(values.reshape(len(values), -1)[:, place]) for values in unpadded(own, prediction)]
            for name, own in prediction.numbers().items()
            for place, header in enumerate(_number_headers(name, form))
        }
    return {header: [" ".join(steps) for steps in cells] for header, cells in columns.items()}


def by_step(prediction: Prediction) -> Iterator[tuple[Array, Array]]:
    """Each example's predictions and probabilities, without padding. Numbers have no probabilities."""
    assert prediction.lengths is not None
    for position, length in enumerate(prediction.lengths):
        probabilities = np.empty(0) if prediction.probabilities is None else prediction.probabilities[position]
        yield prediction.predictions[position, :length], probabilities[:length]


def unpadded(values: Array, prediction: Prediction) -> Iterator[Array]:
    assert prediction.lengths is not None
    return (own[:length] for own, length in zip(values, prediction.lengths, strict=True))


def _number_headers(kind: str, form: Form) -> list[str]:
    return [kind] if len(form.names) == 1 else [f"{kind}_{name}" for name in form.names]


def number_form(values: Array) -> str:
    """The network computes about seven digits; a float64 has a target's mean added, and gets room for that too."""
    return "%s" if values.dtype.kind != "f" else "%.7g" if values.dtype == np.float32 else "%.10g"


def digits(values: Array) -> list[str]:
    return list(map(number_form(values).__mod__, values.tolist()))
