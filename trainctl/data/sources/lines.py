"""One example a line: a label, white space, and the text."""

import itertools
import logging
from collections.abc import Iterator

import numpy as np
from msgspec.structs import replace

from trainctl.core.errors import DataError
from trainctl.core.examples import Column
from trainctl.core.shapes import Shape
from trainctl.core.wording import counted, quoted
from trainctl.data.layout import DEFAULT_INPUT, DataNeeds, LabelMark, Layout, Request, Role, common_layout
from trainctl.data.raw import Coded, Origin, Raw
from trainctl.data.settings import DataSettings
from trainctl.data.spelling import are_headings, tidy
from trainctl.data.tables.cells import Strings
from trainctl.data.tables.numbers import Missing, NumberReader, looks_numeric
from trainctl.data.text_files import numbered_lines
from trainctl.data.tokens import tokenize

PREFIX = "__label__"
_MOSTLY = 0.9
log = logging.getLogger("trainctl")

Lines = list[tuple[int, str]]


def survey(path: str, settings: DataSettings, needs: DataNeeds) -> Layout:
    layout = common_layout(settings, needs, "lines")
    return replace(layout, label_mark=_label_mark(next(_blocks(path, Request(layout, labels=True)), [])))


def read(path: str, request: Request) -> Iterator[Raw]:
    blocks = _blocks(path, request)
    first = next(blocks, None)
    if first is None:
        return
    label, *rest = first[0][1].split(None, 1)
    if len(first) > 1 and are_headings("".join(rest), label):
        log.info("%s, line %d is a header, and is skipped.", path, first.pop(0)[0])
    mark, layout = _label_mark(first), request.layout
    labelled = request.labels or not request.new_file or _has_labels(path, first, mark, request)
    numbers = NumberReader(Role("label", "target"), Missing(()), None)
    skipped: list[int] = []
    for lines in itertools.chain([first], blocks):
        rows = [(n, *(_cut(path, n, line, mark, request.labels) if labelled else ("", line))) for n, line in lines]
        if request.labels:
            skipped += [number for number, _, text in rows if not text]
            rows = [row for row in rows if row[2]]
        if not rows:
            continue
        origin, names = Origin(path, np.array([row[0] for row in rows])), [row[1] for row in rows]
        labels: Coded | Column | None = Coded.of(names) if request.labels else None
        if request.labels and layout.targets == "numbers":
            values = numbers.read(Strings(names), origin, lambda cell: "." if "." in cell else None)
            labels = Column(values[:, None], Shape("vector", (1,)))
        yield Raw(len(rows), origin, {DEFAULT_INPUT: tokenize((row[2] for row in rows), layout.tokens)}, labels=labels)
    if skipped:
        log.warning(
            "%s: skipped %s with a label and no text, first line %d.", path, counted(len(skipped), "line"), skipped[0]
        )


def _blocks(path: str, request: Request) -> Iterator[Lines]:
    for block in numbered_lines(path, request):
        if lines := [(number, text) for number, line in block if (text := line.strip())]:
            yield lines


def _label_mark(lines: Lines) -> LabelMark:
    if any(line.startswith(PREFIX) for _, line in lines):
        return "prefix"
    return "tab" if sum("\t" in line for _, line in lines) >= _MOSTLY * len(lines) else "space"


def _cut(path: str, number: int, line: str, mark: LabelMark, needed: bool = True) -> tuple[str, str]:
    """Before a tab, a label may be several words."""
    label, *rest = line.split("\t" if mark == "tab" and "\t" in line else None, 1)
    text = "".join(rest).lstrip()
    if text.startswith(PREFIX):
        raise DataError(f"{path}, line {number} has several labels. An example can have only one.")
    if label == PREFIX:
        raise DataError(f"{path}, line {number} has no label after {PREFIX}.")
    if mark == "prefix" and not label.startswith(PREFIX) and not needed:
        return "", line
    return label.removeprefix(PREFIX), text


def _has_labels(path: str, lines: Lines, mark: LabelMark, request: Request) -> bool:
    """Whether a file that needs no labels has them all the same. They must not be read as the first word."""
    if mark == "prefix":
        return True
    if mark == "space" and request.layout.label_mark != "space":
        return False
    is_label = looks_numeric if request.layout.targets == "numbers" else set(request.known_labels).__contains__
    words = [_cut(path, number, line, mark)[0] for number, line in lines]
    if sum(is_label(tidy(word)) for word in words) < _MOSTLY * len(lines):
        return False
    found = f"{path}: the lines start with labels, such as {quoted(words[0])}, which are not read as text."
    if mark == "space":  # only a guess
        log.warning("%s If they are part of the text, start each line with '%s? '.", found, PREFIX)
    else:
        log.info("%s", found)
    return True
