"""What every source offers, and the options that it is read with."""

import functools
import logging
from abc import ABC, abstractmethod
from collections.abc import Collection, Iterator, Sequence
from typing import Annotated, Any, Literal

import msgspec

from trainctl.core.settings.base import Count
from trainctl.data.batch import Batch
from trainctl.data.settings import (
    CONLLU_COLUMNS,
    MISSING_VALUES,
    DataSettings,
    Format,
    Mark,
    Year,
    as_names,
    is_text_encoding,
    is_time_zone,
)
from trainctl.data.spelling import Missing

# The columns of the sources that are no tables.
TEXT, ARRAY, LABELS = "text", "x", "y"
LabelMark = Literal["prefix", "tab", "space"]
Rule = Literal[
    "linked folders", "comments above", "merged cells", "summed totals", "prefixed labels", "doubts", "copies"
]
log = logging.getLogger("trainctl")


class Reading(msgspec.Struct, frozen=True, kw_only=True, omit_defaults=True):
    """How a model's files are saved. Up to `usual_delimiter`, each field is a config key, and None if that is unset."""

    format: Format
    encoding: str | None = None
    comment: Annotated[str, msgspec.Meta(min_length=1)] | None = None
    delimiter: Annotated[str, msgspec.Meta(pattern='^[^"\r\n\0]$', max_length=1)] | None = None
    columns: list[str] | None = None
    sheet: str | None = None
    missing_values: list[str] = []
    decimal: Mark | None = None
    day_first: bool | None = None
    first_year: Year | None = None
    time_zone: str | None = None
    labelled: bool | None = None
    tag_column: Count | None = None
    usual_delimiter: str | None = None  # as the training file had it
    label_mark: LabelMark = "space"  # what set the label of the training file's lines apart
    without: list[Rule] = []  # rules that the run's own files were not read by

    def __post_init__(self) -> None:
        if (self.encoding and not is_text_encoding(self.encoding)) or (
            self.time_zone and not is_time_zone(self.time_zone)
        ):
            raise ValueError("its encoding or time zone is unknown")

    @classmethod
    def of(cls, settings: DataSettings) -> "Reading":
        as_given = ("encoding", "comment", "sheet", "decimal", "day_first", "first_year", "time_zone", "labelled")
        usual, tag = MISSING_VALUES if settings.format == "table" else (), settings.tag_column
        return cls(
            format=settings.format,
            delimiter=settings.separator,
            columns=list(as_names(settings.columns)) or None,
            missing_values=list(usual if settings.missing_values is None else as_names(settings.missing_values)),
            tag_column=CONLLU_COLUMNS.index(tag.upper()) + 1 if isinstance(tag, str) else tag,
            **{key: getattr(settings, key) for key in as_given},
        )


class Request(msgspec.Struct, frozen=True):
    """One reading of one file."""

    reading: Reading
    labels: bool = True
    new_file: bool = False  # not named by the config: it is streamed, and may be saved another way than training's
    given: Collection[str] = ()  # the keys that were set for this new file
    label_columns: Collection[str] = ()
    # To tell whether a file that needs no labels has them anyway: None if they are numbers, and those that are words.
    known_labels: Collection[str] | None = ()
    wordlike_labels: Collection[str] = ()
    rows: int | None = None  # a source may stop after this many examples' inputs, but reads every label
    is_whole: bool = False  # a new file is not streamed after all
    is_future: bool = False  # only the steps after each series' last value are forecast
    values_per_example: int = 1  # once encoded; it sizes a new file's batches

    @property
    def streams(self) -> bool:
        return self.new_file and not self.is_whole

    def binding(self, key: str) -> Any:
        """A reading option if it holds for this file; None if it tells only how the training file was saved."""
        return getattr(self.reading, key) if not self.new_file or key in self.given else None

    def follows(self, rule: Rule) -> bool:
        return self.new_file or rule not in self.reading.without


class Source(ABC):
    """One file or folder. It can be gone through several times, and tells each thing once."""

    delimiter: str | None = None
    is_file = True
    names_truths_in_lower_case = False
    usually_has_points = False  # as decimal marks, since programs write the format
    holds_pixels = False  # its bytes are images, not values that the user has prepared

    def __init__(self, path: str, request: Request) -> None:
        self.path, self.request, self._told = path, request, set[str]()
        self.readers: dict[tuple[str, str], Any] = {}  # by kind and column: what interprets its text in this file
        self.number_columns: Sequence[str] = ()  # one may show the decimal mark for another
        self.takes_parsed: Collection[str] = ()  # the columns that are read as nothing but numbers
        self.shown_marks: dict[str, Mark] | None = None  # by column, once the file has been searched for them

    @abstractmethod
    def batches(self, columns: Sequence[str]) -> Iterator[Batch]:
        """In file order, each with at least one example."""

    @functools.cached_property
    def missing(self) -> Missing:
        return Missing(self.request.reading.missing_values)

    def tell(self, message: str, level: int = logging.WARNING) -> None:
        if message not in self._told:
            self._told.add(message)
            log.log(level, "%s", message)

    def tell_of_gap(self, where: str) -> None:
        """A line that gives no example stands before others that do."""
        if self.request.new_file and not self.request.labels:
            self.tell(f"{where} is blank or contains no example, so later results do not line up with the file's rows.")
