"""Tagged sentences: CoNLL-U, or a word and its tags on each line with a blank line between sentences."""

import dataclasses
import itertools
import logging
import re
from collections import Counter
from collections.abc import Iterator, Sequence

import numpy as np

from trainctl.core.errors import DataError
from trainctl.core.wording import counted, quoted
from trainctl.data import limits
from trainctl.data.batch import Batch, Origin, Strings
from trainctl.data.settings import CONLLU_COLUMNS
from trainctl.data.sources.base import LABELS, TEXT, Request, Source
from trainctl.data.sources.text_files import TextFile
from trainctl.data.spelling import are_headings, tidy
from trainctl.data.words import words_of

_ID = re.compile(r"\d{1,9}([-.]\d{1,9})?", re.ASCII)
_SENTENCES_PER_BLOCK = 1000
_SAMPLED_LINES = 1000


@dataclasses.dataclass
class _Sentence:
    line: int = 0
    words: list[str] = dataclasses.field(default_factory=list)
    tags: list[str] = dataclasses.field(default_factory=list)
    text: str = ""  # if it came as that


def cells_of(line: str) -> list[str]:
    """Between tabs, a word may hold spaces. It may also be one, such as U+3000: only ASCII spaces separate."""
    if not line.strip():
        return []
    if "\t" in line.strip(" \t") or line.startswith(" \t"):
        return [cell.strip() or cell[:1] for cell in line.rstrip(" \t").lstrip("\t").split("\t")]
    return [cell for cell in line.strip("\t").split(" ") if cell]


def is_conllu(sample: list[str]) -> bool:
    rows = list(map(cells_of, sample))
    return 2 * sum(len(row) == len(CONLLU_COLUMNS) and bool(_ID.fullmatch(row[0])) for row in rows) > len(rows)


class ConllFile(Source):
    def __init__(self, path: str, request: Request) -> None:
        super().__init__(path, request)
        self._file = TextFile(self)
        lines = (line for _, line in self._lines() if line.strip() and not line.lstrip().startswith("#"))
        self.sample = list(itertools.islice(lines, _SAMPLED_LINES))

    def _lines(self) -> Iterator[tuple[int, str]]:
        return itertools.chain.from_iterable(self._file.numbered_lines())

    def batches(self, columns: Sequence[str]) -> Iterator[Batch]:
        if is_conllu(self.sample):
            sentences = self._conllu()
        elif self.request.labels or not self.request.new_file or self._has_word_lines():
            sentences = self._columns()
        else:
            self.tell(f"{self.path}: read as one sentence a line.", logging.INFO)
            sentences = (
                _Sentence(number, words_of(line), text=line)
                for block in self._file.filled_lines(trimmed=False)
                for number, line in block
            )
        sentences = (sentence for sentence in sentences if sentence.words)
        while block := list(itertools.islice(sentences, _SENTENCES_PER_BLOCK)):
            words, tags = [sentence.words for sentence in block], [sentence.tags for sentence in block]
            texts = [sentence.text for sentence in block] if block[0].text else None
            origin = Origin(self.path, np.array([sentence.line for sentence in block]), texts=texts)
            yield Batch({TEXT: Strings.of_sequences(words), LABELS: Strings.of_sequences(tags)}, origin)

    def _has_word_lines(self) -> bool:
        """Whether a file that needs no tags has a word on each line, rather than a sentence."""
        rows, known = list(map(cells_of, self.sample)), set(self.request.known_labels or ())
        word_lines = sum(
            len(row) == 1 or "\t" in line or not known.isdisjoint(map(tidy, row[1:] if len(row) <= 4 else row[-1:]))
            for line, row in zip(self.sample, rows, strict=True)
        )
        return word_lines >= 0.9 * len(rows)

    def _conllu(self) -> Iterator[_Sentence]:
        """Sentences end where the ids start again, so a lost or stray blank line does no harm."""
        column, sentence, last_id = self._tag_place(4, len(CONLLU_COLUMNS)), _Sentence(), 0
        for number, line in self._lines():
            row = line.split("\t")
            if len(row) != len(CONLLU_COLUMNS) or not row[0].isdecimal():
                row = cells_of(line)
            if not row or row[0].startswith("#"):
                continue
            if len(row) != len(CONLLU_COLUMNS):
                found = counted(len(row), "column")
                raise DataError(f"{self.path}, line {number} has {found}; CoNLL-U needs 10, separated by tabs.")
            if not (parts := _ID.fullmatch(row[0])):
                raise DataError(f"{self.path}, line {number}, column ID: {quoted(row[0])} is not a word's number.")
            if parts[1]:  # the range of a multi-word token, or an empty node
                continue
            if int(row[0]) <= last_id:
                yield sentence
                sentence = _Sentence()
            last_id, tag = int(row[0]), row[column].strip()
            self._add(number, sentence, row[1].strip() or row[1][:1], "" if tag == "_" else tag)
        yield sentence

    def _columns(self) -> Iterator[_Sentence]:
        request, rows = self.request, list(map(cells_of, self.sample))
        width = Counter(map(len, rows)).most_common(1)[0][0] if rows else 2
        if request.labels and width == 1:
            raise DataError(f"{self.path} has no tags: a line needs a word, white space and its tag.")
        column = self._tag_place(width, width) if request.labels else 0
        tabbed = any("\t" in line for line in self.sample)
        word = int((width > 2 and _are_numbered(rows)) or (request.reading.tag_column == 1 and width > 1))
        last_cells = {row[-1] for row in rows} | {"#"}  # the Penn Treebank tags # as #
        sentence, at_top = _Sentence(), True

        def is_comment(line: str, row: list[str]) -> bool:
            """The word # has its tags beside it. Above a sentence, a line that only has as many words is a comment."""
            if len(row) != width or (tabbed and "\t" not in line):
                return True
            is_above = request.follows("comments above") and not sentence.words and not tabbed and row[0] == "#"
            return is_above and ("=" in row[1:-1] or not (row[-1] in last_cells or row[-1].isupper()))

        for number, line in self._lines():
            row = cells_of(line)
            if len(row) != width and len(line.split()) == width:  # another kind of space stands between the cells
                row = line.split()
            if not row or row[0] == "-DOCSTART-":
                yield sentence
                sentence = _Sentence()
            elif row[0].startswith("#") and is_comment(line, row):
                continue
            elif len(row) != width:
                found = counted(len(row), "column")
                raise DataError(f"{self.path}, line {number} has {found}, but the other lines have {width}.")
            else:
                if at_top and are_headings(row[word], row[-1]):
                    self.tell(f"{self.path}, line {number} is a header, and is skipped.", logging.INFO)
                else:
                    self._add(number, sentence, row[word], row[column])
                at_top = False
        yield sentence

    def _tag_place(self, usual: int, width: int) -> int:
        if (column := self.request.reading.tag_column or usual) > width:
            raise DataError(f"{self.path} has {width} columns, but `tag_column` is {column}.")
        return column - 1

    def _add(self, number: int, sentence: _Sentence, word: str, tag: str) -> None:
        sentence.line = sentence.line or number
        sentence.words.append(word)
        sentence.tags.append(tag)
        if len(sentence.words) > limits.SENTENCE_WORDS:
            raise DataError(
                f"{self.path}, line {sentence.line}: a sentence of more than {limits.SENTENCE_WORDS:,} words, the "
                "limit. Put a blank line between sentences."
            )


def _are_numbered(rows: list[list[str]]) -> bool:
    """Whether the lines start with the word's number in its sentence. The first line may be a header."""
    if not all(row[0].isdecimal() and len(row[0]) < 10 for row in rows[1:]):
        return False
    numbers = [int(row[0]) for row in rows[1:]]
    return len(numbers) > 1 and all(after <= 1 or after == before + 1 for before, after in itertools.pairwise(numbers))


SOURCE = ConllFile
