"""Tells what a text file holds, and starts a config for labelled lines, tagged sentences or plain text."""

import itertools
import os
from collections import Counter

from trainctl.core.errors import DataError
from trainctl.data.formats.conll import cells_of, is_conllu
from trainctl.data.formats.lines import PREFIXED
from trainctl.data.formats.text_files import filled_lines, line_blocks, unix_ends
from trainctl.data.layout import Layout, Request
from trainctl.data.numbers import looks_numeric
from trainctl.data.starter.draft import Draft, lacks_spaces, recurrent_layers, text_layers

_QUIETLY = Request(Layout(format="text", targets="classes"), quiet=True)
_SAMPLED_BLOCKS = 16
_EVEN = 0.95
_BY_NAME = {".csv": "table", ".tsv": "table", ".jsonl": "table", ".conll": "conll", ".conllu": "conll"}


def _first_lines(path: str) -> list[str]:
    blocks = itertools.islice(line_blocks(path, _QUIETLY, long_lines=True), _SAMPLED_BLOCKS)
    return [line.strip() for line in unix_ends("".join(block.text for block in blocks)).split("\n")]


def text_format(path: str) -> str:
    """By its content, and only then by its name."""
    lines = _first_lines(path)
    filled = [line for line in lines if line and not line.startswith("#")]
    if not any(lines):
        raise DataError(f"{path} is empty.")
    if not filled:
        return "text"
    if "".join("".join(filled[:3]).split()).startswith(('{"', '[{"')):
        return "table"
    if is_conllu(filled[:1000]) or _has_tagged_sentences(lines):
        return "conll"
    if 2 * sum(bool(PREFIXED.search(line)) for line in filled) > len(filled):
        return "lines"
    if named := _BY_NAME.get(os.path.splitext(path.lower().removesuffix(".gz"))[1]):
        return named
    from trainctl.data.formats.table.delimited import DELIMITERS, csv_reader

    for delimiter in (*DELIMITERS, " "):
        rows = list(csv_reader(filled[:1000], delimiter))
        width, even = Counter(map(len, rows)).most_common(1)[0]
        is_prose = delimiter == " " and 2 * sum(map(looks_numeric, rows[-1])) < width and '"' not in filled[0]
        if width > 1 and even >= _EVEN * (len(rows) - 1) > 1 and not is_prose:
            return "table"
    first_words = Counter(line.split()[0] for line in filled)
    recurring = sum(count for count in first_words.values() if count > 2)
    few = 1 < len(first_words) <= min(len(filled) / 3, 2 * len(filled) ** 0.5)
    return "lines" if few and recurring >= _EVEN * len(filled) else "text"


def _has_tagged_sentences(lines: list[str]) -> bool:
    """Short groups of equally wide lines, each with a word, and with tags that recur at their ends."""
    groups = [list(group) for filled, group in itertools.groupby(lines, bool) if filled]
    rows = [cells_of(line) for group in groups for line in group if not line.startswith("#")]
    width, even = Counter(map(len, rows)).most_common(1)[0]
    # The word comes first, or after its number. A comma and a space after a cell are a table's.
    starts = zip(*(row[: min(width - 1, 2)] for row in rows if len(row) == width), strict=True)
    has_words = any(
        2 * sum(looks_numeric(cell) or " " in cell or cell[1:][-1:] in (",", ";") for cell in cells) < even
        for cells in starts
    )
    has_tags = 2 * len({row[-1] for row in rows}) <= max(len(rows), 20)
    are_sentences = len(groups) > 1 and 1.2 < len(rows) / len(groups) < 100
    return are_sentences and 2 <= width <= 12 and even >= _EVEN * len(rows) and has_words and has_tags


def draft_for_text(path: str, format: str) -> Draft:
    data = {"source": format, "train": path}
    if format == "text":
        size = 256 if os.path.getsize(path) > 128_000 else 128
        layers = [{"type": "embedding", "output_dim": 32}, {"type": "lstm", "hidden_size": size}]
        draft = Draft(
            "Predicts each next character of a text. `trainctl generate` then writes more of it.", data, layers
        )
        draft.doubt("source", "no labels were found, so the file is taken for plain text")
        draft.data |= {"tokens": "char", "sequence_length": 64}
        draft.learning_rate, draft.updates, draft.epoch_range, draft.per_step = 0.005, 1000, (1, 60), True
        return draft
    if format == "conll":
        draft = Draft("Gives each word a tag.", data, [{"type": "embedding", "output_dim": 64}, *recurrent_layers()])
        draft.learning_rate, draft.updates, draft.epoch_range, draft.per_step = 0.005, 1200, (3, 40), True
    else:
        draft = Draft("Sorts texts into classes.", data, text_layers())
        lines = [line for block in filled_lines(path, _QUIETLY) for _, line in block]
        draft.read_text(lacks_spaces([PREFIXED.sub("", line) for line in lines[:500]]))
        if any(len(set(PREFIXED.findall(line))) > 1 for line in lines):
            draft.loss, draft.reasons["loss"] = "sigmoid_cross_entropy", "a line may have several labels"
    draft.set("buckets", "auto", "a batch holds texts of similar length")
    return draft
