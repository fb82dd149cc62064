"""How a source's files are read. It is settled once, from the training file, and stored with the model."""

import logging
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, Literal

import msgspec

from trainctl.core.errors import ConfigError
from trainctl.core.shapes import Shape
from trainctl.data.settings import DataSettings, Format, TokenKind, as_names
from trainctl.pretrained.framing import Framing
from trainctl.pretrained.tokenizer import Tokenizer

TargetKind = Literal["classes", "numbers", "none"]
LabelMark = Literal["prefix", "tab", "space"]
DEFAULT_INPUT = "data"
VECTOR_KINDS = ("number", "category", "date")  # the columns that make up the vector `data`
MISSING_VALUES = ("", "NA", "N/A", "NaN", "null", "?")
log = logging.getLogger("trainctl")


class DataNeeds(msgspec.Struct, frozen=True):
    """What the network and the loss ask of the data."""

    inputs: Collection[str] = (DEFAULT_INPUT,)  # the names that the network reads
    id_inputs: Collection[str] = ()  # those that an embedding reads
    targets: TargetKind = "classes"
    multi_label: bool = False  # the loss is a sigmoid's: several labels per example are then numbers
    # Given the inputs' shapes, whether the network's output is a sequence. It says how to read numeric y of (N, T).
    output_has_steps: Callable[[dict[str, Shape]], bool] | None = None
    # What pretrained layers bring.
    tokenizers: Mapping[str, Tokenizer] = {}  # by input
    framing: Framing | None = None
    classes: Sequence[str] = ()  # of a published head, in the order of its outputs


class Role(msgspec.Struct, frozen=True, omit_defaults=True):
    """What one column of a table is used for."""

    column: str
    kind: Literal["number", "category", "date", "text", "id", "class", "target"]
    input: str = DEFAULT_INPUT
    unit: str = ""  # written beside each number, such as % or $
    decimal: Literal[".", ","] | None = None  # the mark in the training file, if it showed one
    holds: Literal["whole numbers", "fractions"] | None = None  # if the training file seemed to have no others
    day_first: bool | None = None  # of dates such as 3/1/2024, if the training file or its config told
    dotted: bool = False  # those dates were written like 3.1.2024
    clock: int | None = None  # the offset from UTC, in seconds, that times with an offset are moved to

    @property
    def is_label(self) -> bool:
        return self.kind in ("class", "target")


class Layout(msgspec.Struct, frozen=True, kw_only=True, omit_defaults=True):
    format: Format
    targets: TargetKind
    version: int = 1  # of the reading rules: a model goes on reading its pictures and labels as it was trained to
    per_step: bool = False  # a label for each step, not for each example
    sigmoid: bool = False
    label_map: dict[str, str] = {}
    label_separator: str | None = None  # a label is a set of names, with this between them
    max_length: int | None = None

    # Arrays and images.
    arrays: dict[str, Shape] = {}
    file_shape: tuple[int, ...] | None = None  # of an example of `data` in the training file, if `shape` changed it
    scale: float = 1.0  # for the input `data`
    pixel_bytes: bool = False  # the training values of `data` were uint8
    pixel_range: tuple[float, float] | None = None  # black and white, in pictures of more than eight bits
    index_labels: bool = False  # classes are bare indices
    framing: Framing | None = None  # of pictures that a pretrained model reads

    # Text of any kind.
    encoding: str | None = None
    comment: str | None = None
    tokens: TokenKind = "word"
    tokenizers: dict[str, Tokenizer] = {}  # by input: a pretrained model's, in place of `tokens`
    word_features: dict[str, str] = {}  # by such an input as data.pair: the input of the text that it is made from

    # Tables.
    roles: list[Role] = []
    columns: list[str] | None = None  # of a file with no header
    delimiter: str | None = None  # as configured
    usual_delimiter: str | None = None  # as the training file had it
    decimal: Literal[".", ","] | None = None  # as configured
    day_first: bool | None = None  # as configured
    missing_values: list[str] = []
    sheet: str | None = None
    keep_missing: bool = False  # a missing number stays NaN
    order_by: list[Role] = []  # numbers or dates
    history: int = 0  # of a forecast, whose targets are also features
    horizon: int = 1

    label_mark: LabelMark = "space"  # what set the label of a line apart
    tag_column: int | None = None  # from 1; None is UPOS, or the last
    sequence_length: int = 0

    def tokens_of(self, input: str) -> TokenKind | None:
        """None where a text is read whole, and then goes to a tokenizer."""
        return None if input in self.tokenizers else self.tokens


def common_layout(settings: DataSettings, needs: DataNeeds, format: Format) -> Layout:
    """The part of a layout that the config alone decides."""
    if settings.label_separator and not needs.multi_label:
        raise ConfigError("gives sets of labels, which need `loss: sigmoid_cross_entropy`", ("data", "label_separator"))
    if format in ("idx", "npz", "images"):
        tokenizers = {}
    elif (tokenizers := dict(needs.tokenizers)).keys() >= set(needs.id_inputs) and tokenizers:
        for key in filter(lambda key: getattr(settings, key), ("lowercase", "max_vocabulary", "min_count")):
            raise ConfigError("does not apply: the pretrained model has its own tokenizer. Remove it", ("data", key))
    return Layout(
        format=format,
        targets=needs.targets,
        version=2,
        sigmoid=needs.multi_label,
        tokens=settings.tokens or "word",
        tokenizers=tokenizers,
        keep_missing=settings.keep_missing,
        **reading_options(settings),
    )


def reading_options(settings: DataSettings) -> dict[str, Any]:
    """The layout's fields that a new file may need set otherwise. Each has the name of its config key."""
    as_given = ("label_separator", "max_length", "encoding", "comment", "decimal", "day_first", "sheet")
    usual_missing = MISSING_VALUES if settings.format == "table" else ()
    return {key: getattr(settings, key) for key in as_given} | {
        "label_map": dict(settings.label_map or {}),
        "columns": list(as_names(settings.columns)) or None,
        "delimiter": settings.separator,
        "missing_values": list(usual_missing if settings.missing_values is None else as_names(settings.missing_values)),
    }


class Request(msgspec.Struct, frozen=True):
    """One reading of one file."""

    layout: Layout
    labels: bool = True
    new_file: bool = False  # not named by the config: it is streamed, and may be saved another way than training's
    given: Collection[str] = ()  # the keys that were set for this new file
    known_labels: Collection[str] = ()  # helps to tell whether a file that needs no labels has them anyway
    keep: Sequence[str] = ()  # a table's columns to pass on as they stand
    rows: int | None = None  # a reader may stop after this many examples' inputs, but reads every label
    quiet: bool = False  # a survey, whose notices would come again when the file is read

    def binding(self, key: str) -> Any:
        """A reading option if it holds for this file; None if it tells only how the training file was saved."""
        return getattr(self.layout, key) if not self.new_file or key in self.given else None

    def tell(self, message: str, level: int = logging.WARNING) -> None:
        if not self.quiet:
            log.log(level, "%s", message)

    def tell_of_gap(self, where: str) -> None:
        """A line that gives no example stands before others that do."""
        if self.new_file and not self.labels:
            self.tell(f"{where} is blank or contains no example, so later results do not line up with the file's rows.")
