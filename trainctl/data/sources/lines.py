"""One example a line: a label, white space, and the text. Labels with fastText's prefix may stand anywhere."""

import functools
import itertools
import logging
import re
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from trainctl.core.errors import DataError
from trainctl.core.wording import counted, quoted
from trainctl.data import limits
from trainctl.data.batch import Batch, Origin
from trainctl.data.numbers import looks_numeric
from trainctl.data.sources.base import LABELS, TEXT, LabelMark, Request, Source
from trainctl.data.sources.text_files import Lines, TextFile
from trainctl.data.spelling import are_headings, tidy

PREFIX = "__label__"
PREFIXED = re.compile(rf"(?<!\S){PREFIX}(\S*)")
_MOSTLY = 0.9
_BEYOND_CHANCE = 20  # different lines that all start with a label


class LinesFile(Source):
    """A line with several prefixed labels has a list of them."""

    usually_has_points = True

    def __init__(self, path: str, request: Request) -> None:
        super().__init__(path, request)
        self.file = TextFile(self)

    @functools.cached_property
    def _first(self) -> Lines:
        return next(self.file.filled_lines(), [])

    @functools.cached_property
    def _header_line(self) -> int:
        label, *rest = self._first[0][1].split(None, 1) if len(self._first) > 1 else [""]
        return self._first[0][0] if are_headings("".join(rest), label) else 0

    @functools.cached_property
    def label_mark(self) -> LabelMark:
        lines = [line for _, line in self._first]
        if any(PREFIX in line and PREFIXED.search(line) for line in lines):
            return "prefix"
        return "tab" if lines and sum("\t" in line for line in lines) >= _MOSTLY * len(lines) else "space"

    def has_label_sets(self) -> bool:
        lines = itertools.chain.from_iterable(self.file.filled_lines())
        return self.label_mark == "prefix" and any(len(set(PREFIXED.findall(line))) > 1 for _, line in lines)

    def batches(self, columns: Sequence[str]) -> Iterator[Batch]:
        request, textless = self.request, list[int]()
        if self._header_line:
            self.tell(f"{self.path}, line {self._header_line} is a header, and is skipped.", logging.INFO)
        is_labelled = request.labels or self._has_labels()
        for lines in self.file.filled_lines(4 * limits.BLOCK_BYTES):
            numbers, labels, texts = list[int](), list[Any](), list[str]()
            for number, line in lines[1:] if lines[0][0] == self._header_line else lines:
                label, text = self._cut(number, line) if is_labelled else ("", line)
                if text or not request.labels:
                    numbers.append(number)
                    labels.append(label)
                    texts.append(text)
                else:
                    textless.append(number)
            if numbers:
                yield Batch({TEXT: texts, LABELS: labels}, Origin(self.path, np.array(numbers)))
        if textless:
            found = counted(len(textless), "line")
            self.tell(f"{self.path}: skipped {found} with a label and no text, first line {textless[0]}.")

    def _cut(self, number: int, line: str) -> tuple[str | list[str], str]:
        """The label and the text. Before a tab, a label may be several words."""
        if PREFIX in line and (labels := list(dict.fromkeys(PREFIXED.findall(line)))):
            if "" in labels:
                raise DataError(f"{self.path}, line {number} has no label after {PREFIX}.")
            return labels if len(labels) > 1 else labels[0], re.sub(rf"{PREFIXED.pattern}\s*", "", line).strip()
        if self.label_mark == "prefix" and not self.request.labels:
            return "", line
        if self.label_mark == "prefix" and self.request.follows("prefixed labels"):
            raise DataError(
                f"{self.path}, line {number} has no {PREFIX}, as the other lines do. Add it, or remove the line."
            )
        parts = line.split("\t" if self.label_mark == "tab" and "\t" in line else None, 1)
        return parts[0], parts[1].lstrip() if len(parts) > 1 else ""

    def _has_labels(self) -> bool:
        """Whether a file that needs no labels has them all the same. They must not be read as the first word."""
        request, mark = self.request, self.label_mark
        if (given := request.binding("labelled")) is not None or not request.new_file:
            return given is not False
        if mark == "prefix" or (mark == "space" and request.reading.label_mark != "space"):
            return mark == "prefix"
        known, lines = request.known_labels, {line for number, line in self._first if number != self._header_line}
        words = [tidy(str(self._cut(0, line)[0])) for line in sorted(lines)]
        labels = [
            w for w in words if (looks_numeric(w) if known is None else w in known or re.split("[|,;]", w)[0] in known)
        ]
        if not labels or len(labels) < _MOSTLY * len(lines):
            return False
        could_be_text = known is None or any(label in request.wordlike_labels for label in labels)
        if mark == "space" and could_be_text and len(lines) < _BEYOND_CHANCE:
            raise DataError(
                f"{self.path}: the lines start with words such as {quoted(labels[0])}, which may be their labels or "
                "part of their text. Set `labelled` to true or false."
            )
        self.tell(
            f"{self.path}: the lines start with labels, such as {quoted(labels[0])}, which are not read as text.",
            logging.INFO,
        )
        return True


SOURCE = LinesFile
