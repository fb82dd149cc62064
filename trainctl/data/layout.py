"""How a source's files are read. It is settled once, from the training file, and stored with the model."""

from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Literal

import msgspec

from trainctl.core.shapes import Shape
from trainctl.data.settings import DataSettings, Format, TokenKind

TargetKind = Literal["classes", "numbers", "none"]
LabelMark = Literal["prefix", "tab", "space"]
DEFAULT_INPUT = "data"


@dataclass(frozen=True)
class DataNeeds:
    """What the network and the loss ask of the data."""

    inputs: Collection[str] = (DEFAULT_INPUT,)  # the names that the network reads
    id_inputs: Collection[str] = ()  # those that an embedding reads
    targets: TargetKind = "classes"
    multi_label: bool = False  # the loss is a sigmoid's: several labels per example are then numbers
    # Given the inputs' shapes, whether the network's output is a sequence. It says how to read numeric y of (N, T).
    output_has_steps: Callable[[dict[str, Shape]], bool] | None = None


class Role(msgspec.Struct, frozen=True, omit_defaults=True):
    """What one column of a table is used for."""

    column: str
    kind: Literal["number", "category", "text", "id", "class", "target"]
    input: str = DEFAULT_INPUT
    unit: str = ""  # written beside each number, such as % or $
    decimal: Literal[".", ","] | None = None  # the mark in the training file, if it showed one

    @property
    def is_label(self) -> bool:
        return self.kind in ("class", "target")


class Layout(msgspec.Struct, frozen=True, kw_only=True, omit_defaults=True):
    format: Format
    targets: TargetKind
    per_step: bool = False  # a label for each step, not for each example
    sigmoid: bool = False
    label_map: dict[str, str] = {}
    max_length: int | None = None

    # Arrays and images.
    arrays: dict[str, Shape] = {}
    file_shape: tuple[int, ...] | None = None  # of an example of `data` in the training file, if `shape` changed it
    scale: float = 1.0  # for the input `data`
    pixel_bytes: bool = False  # the training values of `data` were uint8
    index_labels: bool = False  # classes are bare indices

    # Text of any kind.
    encoding: str | None = None
    comment: str | None = None
    tokens: TokenKind = "word"

    # Tables.
    roles: list[Role] = []
    columns: list[str] | None = None  # of a file with no header
    delimiter: str | None = None  # as configured
    usual_delimiter: str | None = None  # as the training file had it
    decimal: Literal[".", ","] | None = None  # as configured
    missing_values: list[str] = []

    label_mark: LabelMark = "space"  # what set the label of a line apart
    tag_column: int | None = None  # from 1; None is UPOS, or the last
    sequence_length: int = 0


def common_layout(settings: DataSettings, needs: DataNeeds, format: Format) -> Layout:
    """The part of a layout that the config alone decides."""
    return Layout(
        format=format,
        targets=needs.targets,
        sigmoid=needs.multi_label,
        label_map=dict(settings.label_map or {}),
        max_length=settings.max_length,
        encoding=settings.encoding,
        comment=settings.comment,
        tokens=settings.tokens or "word",
    )


@dataclass(frozen=True)
class Request:
    """One reading of one file."""

    layout: Layout
    labels: bool
    new_file: bool = False  # not named by the config: it is streamed, and may be saved another way than training's
    known_labels: Collection[str] = ()  # helps to tell whether a file that needs no labels has them anyway
    rows: int | None = None  # a reader may stop after this many examples' inputs, but reads every label
