"""Tagged sentences: CoNLL-U, or a word and its tags on each line with a blank line between sentences."""

import dataclasses
import itertools
import logging
import re
from collections import Counter
from collections.abc import Iterator

import numpy as np
from msgspec.structs import replace

from trainctl.core.errors import ConfigError, DataError
from trainctl.core.wording import counted, quoted
from trainctl.data import limits
from trainctl.data.formats.text_files import filled_lines, numbered_lines
from trainctl.data.layout import DEFAULT_INPUT, DataNeeds, Layout, Request, common_layout
from trainctl.data.raw import Coded, Origin, Raw
from trainctl.data.settings import DataSettings
from trainctl.data.spelling import are_headings, tidy

CONLLU_COLUMNS = ("ID", "FORM", "LEMMA", "UPOS", "XPOS", "FEATS", "HEAD", "DEPREL", "DEPS", "MISC")
_ID = re.compile(r"\d{1,9}([-.]\d{1,9})?", re.ASCII)
_SENTENCES_PER_BLOCK = 1000
_SAMPLED_LINES = 1000

Lines = Iterator[tuple[int, str]]


@dataclasses.dataclass
class _Sentence:
    line: int
    words: list[str] = dataclasses.field(default_factory=list)
    tags: list[str] = dataclasses.field(default_factory=list)


def survey(path: str, settings: DataSettings, needs: DataNeeds) -> Layout:
    if needs.targets == "numbers":
        raise ConfigError("conll gives a tag for each word, which needs a cross-entropy loss", ("loss",))
    layout = replace(common_layout(settings, needs, "conll"), per_step=True, tag_column=tag_number(settings.tag_column))
    if isinstance(settings.tag_column, str) and not is_conllu(_sample(path, Request(layout))):
        raise ConfigError("only CoNLL-U has named columns. Give the column's number, from 1", ("data", "tag_column"))
    return layout


def tag_number(column: int | str | None) -> int | None:
    if not isinstance(column, str):
        return column
    if column.upper() not in CONLLU_COLUMNS:
        names = ", ".join(CONLLU_COLUMNS[2:])
        raise ConfigError(f"give a column's number, from 1, or for CoNLL-U one of {names}", ("data", "tag_column"))
    return CONLLU_COLUMNS.index(column.upper()) + 1


def read(path: str, request: Request) -> Iterator[Raw]:
    sample = _sample(path, request)
    lines = itertools.chain.from_iterable(numbered_lines(path, request))
    if is_conllu(sample):
        sentences = _conllu(path, lines, request)
    elif request.labels or not request.new_file or _has_word_lines(sample, request):
        sentences = _columns(path, lines, request, sample)
    else:
        request.tell(f"{path}: read as one sentence a line.", logging.INFO)
        sentences = (_Sentence(number, line.split()) for block in filled_lines(path, request) for number, line in block)
    while block := list(itertools.islice(sentences, _SENTENCES_PER_BLOCK)):
        words = Coded.of_sequences([sentence.words for sentence in block])
        tags = Coded.of_sequences([sentence.tags for sentence in block]) if request.labels else None
        origin = Origin(path, np.array([sentence.line for sentence in block]))
        yield Raw(len(block), origin, {DEFAULT_INPUT: words}, labels=tags)


def _sample(path: str, request: Request) -> list[str]:
    lines = (line.strip() for block in numbered_lines(path, replace(request, quiet=True)) for _, line in block)
    return list(itertools.islice((line for line in lines if line and not line.startswith("#")), _SAMPLED_LINES))


def cells_of(line: str) -> list[str]:
    """Between tabs, a word may hold spaces."""
    return [cell.strip() for cell in line.strip().split("\t")] if "\t" in line.strip() else line.split()


def is_conllu(sample: list[str]) -> bool:
    rows = list(map(cells_of, sample))
    return 2 * sum(len(row) == len(CONLLU_COLUMNS) and bool(_ID.fullmatch(row[0])) for row in rows) > len(rows)


def _has_word_lines(sample: list[str], request: Request) -> bool:
    """Whether a file that needs no tags has a word on each line, rather than a sentence."""
    rows, known = list(map(cells_of, sample)), set(request.known_labels)
    word_lines = sum(
        len(row) == 1 or "\t" in line or not known.isdisjoint(map(tidy, row[1:] if len(row) <= 4 else row[-1:]))
        for line, row in zip(sample, rows, strict=True)
    )
    return word_lines >= 0.9 * len(rows)


def _conllu(path: str, lines: Lines, request: Request) -> Iterator[_Sentence]:
    """Sentences end where the ids start again, so a lost or stray blank line does no harm."""
    column = _tag_place(path, request.layout.tag_column or 4, len(CONLLU_COLUMNS))
    sentence, last_id = _Sentence(0), 0
    for number, line in lines:
        row = line.split("\t")
        if len(row) != len(CONLLU_COLUMNS) or not row[0].isdecimal():
            row = cells_of(line)
        if not row or row[0].startswith("#"):
            continue
        if len(row) != len(CONLLU_COLUMNS):
            raise DataError(
                f"{path}, line {number} has {counted(len(row), 'column')}; CoNLL-U needs 10, separated by tabs."
            )
        if not (found := _ID.fullmatch(row[0])):
            raise DataError(f"{path}, line {number}, column ID: {quoted(row[0])} is not a word's number.")
        if found[1]:  # the range of a multi-word token, or an empty node
            continue
        if int(row[0]) <= last_id:
            yield sentence
            sentence = _Sentence(0)
        last_id, tag = int(row[0]), row[column].strip()
        _add(path, number, sentence, row[1].strip(), "" if tag == "_" else tag)
    if sentence.words:
        yield sentence


def _columns(path: str, lines: Lines, request: Request, sample: list[str]) -> Iterator[_Sentence]:
    width = Counter(len(cells_of(line)) for line in sample).most_common(1)[0][0] if sample else 2
    if request.labels and width == 1:
        raise DataError(f"{path} has no tags: a line needs a word, white space and its tag.")
    column = _tag_place(path, request.layout.tag_column or width, width) if request.labels else 0
    tabbed = any("\t" in line for line in sample)
    word = int(width > 2 and _is_numbered(sample))
    if request.layout.tag_column == 1 and request.layout.version > 1 and width > 1:
        word = 1
    last_cells = {cells_of(line)[-1] for line in sample} | {"#"}  # the Penn Treebank tags # as #
    sentence, at_top = _Sentence(0), True

    def is_comment(line: str, row: list[str]) -> bool:
        """The word # has its tags beside it. Above a sentence, a line that only has as many words is a comment."""
        if len(row) != width or (tabbed and "\t" not in line):
            return True
        is_above = request.layout.version > 1 and not sentence.words and not tabbed and row[0] == "#"
        return is_above and ("=" in row[1:-1] or not (row[-1] in last_cells or row[-1].isupper()))

    for number, line in lines:
        row = cells_of(line)
        if not row or row[0] == "-DOCSTART-":
            if sentence.words:
                yield sentence
            sentence = _Sentence(0)
        elif row[0].startswith("#") and is_comment(line, row):
            continue
        elif len(row) != width:
            raise DataError(
                f"{path}, line {number} has {counted(len(row), 'column')}, but the other lines have {width}."
            )
        else:
            if at_top and are_headings(row[word], row[-1]):
                request.tell(f"{path}, line {number} is a header, and is skipped.", logging.INFO)
            else:
                _add(path, number, sentence, row[word], row[column])
            at_top = False
    if sentence.words:
        yield sentence


def _is_numbered(sample: list[str]) -> bool:
    """Whether the lines start with the word's number in its sentence. The first line may be a header."""
    firsts = [cells_of(line)[0] for line in sample[1:]]
    if not all(first.isdecimal() and len(first) < 10 for first in firsts):
        return False
    numbers = list(map(int, firsts))
    return len(numbers) > 1 and all(after <= 1 or after == before + 1 for before, after in itertools.pairwise(numbers))


def _tag_place(path: str, column: int, width: int) -> int:
    if column > width:
        raise DataError(f"{path} has {width} columns, but `tag_column` is {column}.")
    return column - 1


def _add(path: str, number: int, sentence: _Sentence, word: str, tag: str) -> None:
    sentence.line = sentence.line or number
    sentence.words.append(word)
    sentence.tags.append(tag)
    if len(sentence.words) > limits.SENTENCE_WORDS:
        raise DataError(
            f"{path}, line {sentence.line}: a sentence of more than {limits.SENTENCE_WORDS:,} words, the limit. "
            "Put a blank line between sentences."
        )
