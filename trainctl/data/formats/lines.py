"""One example a line: a label, white space, and the text. Labels with fastText's prefix may stand anywhere."""

import itertools
import logging
import re
from collections.abc import Iterator

import numpy as np
from msgspec.structs import replace

from trainctl.core.errors import DataError
from trainctl.core.examples import Column
from trainctl.core.shapes import Shape
from trainctl.core.wording import counted, quoted
from trainctl.data.formats.text_files import Lines, filled_lines
from trainctl.data.layout import DEFAULT_INPUT, DataNeeds, LabelMark, Layout, Request, Role, common_layout
from trainctl.data.numbers import looks_numeric, number_in, shown_mark
from trainctl.data.raw import Coded, Origin, Raw
from trainctl.data.settings import DataSettings
from trainctl.data.spelling import are_headings, tidy
from trainctl.data.tokens import tokenize

PREFIX = "__label__"
PREFIXED = re.compile(rf"(?<!\S){PREFIX}(\S*)")
_MOSTLY = 0.9


def survey(path: str, settings: DataSettings, needs: DataNeeds) -> Layout:
    layout = common_layout(settings, needs, "lines")
    blocks = filled_lines(path, Request(layout, quiet=True))
    first = next(blocks, [])
    layout = replace(layout, label_mark=_label_mark(first))
    if layout.sigmoid and layout.label_mark == "prefix" and not layout.label_separator:
        lines = itertools.chain(first, itertools.chain.from_iterable(blocks))
        if any(len(set(PREFIXED.findall(line))) > 1 for _, line in lines):
            return replace(layout, label_separator=" ")
    return layout


def read(path: str, request: Request) -> Iterator[Raw]:
    blocks, layout = filled_lines(path, request), request.layout
    if (first := next(blocks, None)) is None:
        return
    label, *rest = first[0][1].split(None, 1)
    if len(first) > 1 and are_headings("".join(rest), label):
        request.tell(f"{path}, line {first.pop(0)[0]} is a header, and is skipped.", logging.INFO)
    mark = _label_mark(first)
    labelled = request.labels or not request.new_file or _has_labels(path, first, mark, request)
    textless: list[int] = []
    unprefixed: list[int] = []
    for lines in itertools.chain([first], blocks):
        rows = [(n, *(_cut(path, n, line, mark, request) if labelled else ("", line))) for n, line in lines]
        if request.labels:
            textless += [number for number, _, text in rows if not text]
            unprefixed += [number for number, line in lines if mark == "prefix" and PREFIX not in line]
            rows = [row for row in rows if row[2]]
        if not rows:
            continue
        origin, names = Origin(path, np.array([row[0] for row in rows])), Coded.of(row[1] for row in rows)
        labels = None if not request.labels else _numbers(names, origin) if layout.targets == "numbers" else names
        texts = tokenize((row[2] for row in rows), layout.tokens_of(DEFAULT_INPUT))
        yield Raw(len(rows), origin, {DEFAULT_INPUT: texts}, labels=labels)
    if textless:
        found = counted(len(textless), "line")
        request.tell(f"{path}: skipped {found} with a label and no text, first line {textless[0]}.")
    if unprefixed:
        found = counted(len(unprefixed), "line")
        request.tell(
            f"{path}: the first word is taken as the label of {found} with no {PREFIX}, first line {unprefixed[0]}."
        )


def _label_mark(lines: Lines) -> LabelMark:
    if any(PREFIX in line and PREFIXED.search(line) for _, line in lines):
        return "prefix"
    return "tab" if sum("\t" in line for _, line in lines) >= _MOSTLY * len(lines) else "space"


def _cut(path: str, number: int, line: str, mark: LabelMark, request: Request) -> tuple[str, str]:
    """The label and the text. Before a tab, a label may be several words."""
    if PREFIX in line and (labels := list(dict.fromkeys(PREFIXED.findall(line)))):
        separator = request.layout.label_separator
        if len(labels) > 1 and request.labels and not separator:
            raise DataError(
                f"{path}, line {number} has several labels. To learn sets of labels, train with "
                "`loss: sigmoid_cross_entropy`."
            )
        if "" in labels:
            raise DataError(f"{path}, line {number} has no label after {PREFIX}.")
        return (separator or " ").join(labels), re.sub(rf"{PREFIXED.pattern}\s*", "", line).strip()
    if mark == "prefix" and not request.labels:
        return "", line
    label, *rest = line.split("\t" if mark == "tab" and "\t" in line else None, 1)
    return label, "".join(rest).lstrip()


def _numbers(labels: Coded, origin: Origin) -> Column:
    mark, values = shown_mark(labels.names) or ".", []
    for code, name in enumerate(labels.names):
        try:
            if mark == "." and "," in name and not shown_mark(labels.names):
                raise ValueError("has a separator that could mean decimals or thousands. Write it as in 1234 or 1.234")
            values.append(number_in(name, Role("label", "target"), mark))
        except ValueError as problem:
            raise DataError(f"{origin[labels.first_example_with(code)]}: the label {quoted(name)} {problem}.") from None
    return Column(np.array(values)[labels.codes, None], Shape("vector", (1,)))


def _has_labels(path: str, lines: Lines, mark: LabelMark, request: Request) -> bool:
    """Whether a file that needs no labels has them all the same. They must not be read as the first word."""
    layout = request.layout
    if mark == "prefix" or (mark == "space" and layout.label_mark != "space"):
        return mark == "prefix"
    is_label = looks_numeric if layout.targets == "numbers" else set(request.known_labels).__contains__
    words = [_cut(path, number, line, mark, request)[0] for number, line in lines]
    if sum(is_label(tidy(word.split(layout.label_separator or "\n")[0])) for word in words) < _MOSTLY * len(lines):
        return False
    found = f"{path}: the lines start with labels, such as {quoted(words[0])}, which are not read as text."
    if mark == "space":  # only a guess
        request.tell(f"{found} If they are part of the text, start each line with '{PREFIX}? '.")
    else:
        request.tell(found, logging.INFO)
    return True
