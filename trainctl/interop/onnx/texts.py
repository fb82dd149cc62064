"""A text's inputs of an ONNX graph. Its standard operators cannot cut a string into characters, or normalise one, so a
text comes as the ids and the mask that a tokenizer.json gives.
"""

import itertools
import json
import re
import unicodedata
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from trainctl.data.encoders.subwords import SegmentEncoder, SubwordEncoder
from trainctl.data.encoders.text import PLAIN_MARKS, TextEncoder
from trainctl.data.pipeline import Pipeline
from trainctl.interop.onnx.builder import Builder, Padded
from trainctl.store.ownership import TOKENIZER_MARK

MASK, SEGMENT = "_mask", ".segment"  # after a column's name
_BREAK = "\U0010ffff"  # stands between tokens. It is no character, so texts do not have it
_UNKNOWN = "<unknown token>"  # which has a space, as no word does
_LAST_PLANE_IN_USE = 0x40000  # by letters
_NFC = {"type": "NFC"}
_PADDING = {
    "pad_token": TOKENIZER_MARK,
    "pad_id": 0,
    "pad_type_id": 0,
    "strategy": "BatchLongest",
    "direction": "Right",
}


class TokenizerFile(NamedTuple):
    input: str
    columns: tuple[str, ...]
    name: str
    content: str


def text_inputs(graph: Builder, pipeline: Pipeline, stem: str) -> tuple[dict[str, Padded], list[TokenizerFile]]:
    """By input of the network; and a tokenizer for each text, and for each word feature that needs its letters."""
    values, files = dict[str, Padded](), list[TokenizerFile]()
    for name, text in pipeline.encoders.items():
        if not isinstance(text, TextEncoder | SubwordEncoder) or name in pipeline.word_features:
            continue
        features = {own: pipeline.encoders[own] for own, of in pipeline.word_features.items() if of == name}
        steps = _Steps(graph, text)
        if isinstance(text, SubwordEncoder):
            definitions = {text.column: _published(text, pipeline.max_length)}
            values[name] = steps.fitted(steps.ids, text.tokenizer.start or 0)
        else:
            words = _words(text, features.get(f"{name}.pair"))
            definitions = {text.column: _own(text, words)}
            ids = steps.fitted(steps.ids, words[""])
            is_known = graph.op("Less", ids.name, graph.integers(len(text.vocabulary)))
            values[name] = Padded(graph.op("Where", is_known, ids.name, graph.integers(0)), ids.lengths)
        for own, feature in features.items():
            if isinstance(feature, SegmentEncoder):
                values[own] = steps.fitted(steps.declared(SEGMENT), 0)
            elif isinstance(feature, TextEncoder) and feature.feature == "pair":
                values[own] = _pairs(graph, ids, words, feature)
            elif isinstance(feature, TextEncoder):
                definitions[f"{text.column}.{feature.feature}"] = _own(feature, _ids(feature))
                values[own] = steps.fitted(steps.declared(f".{feature.feature}"), 0)
        for input, definition in definitions.items():
            file = f"{stem}.{len(files) + 1}-{re.sub(r'[^A-Za-z0-9._-]+', '_', input)[:40]}.json"
            files.append(TokenizerFile(input, text.columns, file, json.dumps({"padding": _PADDING} | definition)))
    return values, files


class _Steps:
    """Declares a text's ids and its mask, and works out its lengths."""

    def __init__(self, graph: Builder, text: TextEncoder | SubwordEncoder) -> None:
        graph.scope, self._graph, self._column = text.column, graph, text.column
        self.ids = self.declared("")
        self._mask = real = graph.cast(self._widened(self.declared(MASK)), np.bool_)
        if isinstance(text, SubwordEncoder) and (padding := text.tokenizer.padding) is not None:
            is_padding = graph.op("Equal", self._widened(self.ids), graph.integers(padding))
            real = graph.op("And", real, graph.op("Not", is_padding))
        last = graph.op("Where", real, graph.steps(real), graph.integers(0))  # so an empty text has one step too
        lengths = graph.op("Add", graph.op("ReduceMax", last, axes=[1], keepdims=0), graph.integers(1))
        self._lengths, self._longest = lengths, graph.op("ReduceMax", lengths, axes=[0])

    def declared(self, suffix: str) -> str:
        return self._graph.input(self._column + suffix, np.int64, ["batch", f"{self._column}_time"])

    def fitted(self, ids: str, blank: int) -> Padded:
        """As wide as the longest text. An empty one gets `blank`."""
        graph = self._graph
        ids = graph.op("Where", self._mask, self._widened(ids), graph.integers(blank))
        return Padded(graph.op("Slice", ids, graph.integers([0]), self._longest, graph.integers([1])), self._lengths)

    def _widened(self, values: str) -> str:
        return self._graph.op("Pad", values, self._graph.integers([0, 0, 0, 1]))


def _ids(encoder: TextEncoder) -> dict[str, int]:
    return dict(zip([_UNKNOWN, *encoder.vocabulary[1:]], itertools.count()))


def _words(text: TextEncoder, pairs: Any) -> dict[str, int]:
    """The text's vocabulary, then "" and any others that only the `pairs` have."""
    ids = _ids(text)
    for word in ("", *(word for pair in (pairs.vocabulary[1:] if pairs else ()) for word in _halves(pair))):
        ids.setdefault(word, len(ids))
    return ids


def _halves(pair: str) -> tuple[str, str]:
    """Among characters, either half may itself be a space. The first is empty at a text's start."""
    at = pair.rindex(" ", 0, max(len(pair) - 1, 1))
    return pair[:at], pair[at + 1 :]


def _pairs(graph: Builder, ids: Padded, words: dict[str, int], pairs: TextEncoder) -> Padded:
    halves = {number: _halves(pair) for number, pair in enumerate(pairs.vocabulary) if number}
    table = {words[first] * len(words) + words[second]: number for number, (first, second) in halves.items()}
    before = graph.op("Pad", ids.name, graph.integers([0, 1, 0, 0]), graph.integers(words[""]))
    before = graph.op("Slice", before, *map(graph.integers, ([0], [-1], [1])))
    keys = graph.op("Add", graph.op("Mul", before, graph.integers(len(words))), ids.name)
    return Padded(graph.look_up(keys, table or {0: 0}, 0), ids.lengths)


def _published(encoder: SubwordEncoder, max_length: int | None) -> dict[str, Any]:
    """A pretrained model's tokenizer, which cuts texts as `Tokenizer.finished` does."""
    tokenizer, definition = encoder.tokenizer, json.loads(encoder.tokenizer.definition)
    definition.pop("padding", None)
    if tokenizer.splits_special:
        definition["added_tokens"] = [own for own in definition["added_tokens"] if not own["special"]]
    cut = {"max_length": encoder.longest(max_length), "direction": "Left" if tokenizer.keeps_end else "Right"}
    return definition | {"truncation": cut | {"strategy": "LongestFirst", "stride": 0}}


def _own(encoder: TextEncoder, ids: dict[str, int]) -> dict[str, Any]:
    """`TextEncoder`'s steps in its own order, as rewrites of the text that put a break after each token."""
    space, letter, other = _class(str.isspace), _class(str.isalnum), f"[^{_BREAK}]"
    steps = [_replace(rf"\A{space}+|(?<!{space}){space}+\z", "")]
    steps += [_NFC] * (encoder.tokens != "whitespace")
    if encoder.tokens != "char":
        steps.append(_replace(f"{space}+", _BREAK))
    if encoder.tokens != "whitespace":
        mark = _class(lambda c: "\u0300" <= c <= "\uffff" and unicodedata.category(c)[0] == "M")
        word = f"{letter}(?:{letter}|{mark})*|" * (encoder.tokens == "word")
        steps.append(_replace(rf"(?:{word}{other})\K", _BREAK))
    if encoder.feature == "shape":
        kinds = {"l": lambda c: c.isalpha() and not c.isupper(), "u": str.isupper, "d": str.isdigit}
        steps += [*(_replace(_class(test), kind) for kind, test in kinds.items()), _replace(r"([\s\S])\K\1+", "")]
    elif encoder.feature:
        kept = f"{other}{{{encoder.feature[6:]}}}"
        rest = rf"{kept}\K{other}+" if encoder.feature.startswith("prefix") else f"{other}+(?={kept})"
        steps.append(_replace(f"(?<!{other}){rest}", ""))
    if encoder.tokens != "char":
        steps += _NFC, *(_replace(chr(mark), chr(plain)) for mark, plain in PLAIN_MARKS.items())
    if encoder.lowercase or encoder.feature not in ("", "shape"):
        # Python gives a word's last sigma its final form, and the tokenizer's Lowercase does not.
        passed = r"\p{Case_Ignorable}*+"
        steps += _replace(rf"\p{{Cased}}{passed}\KΣ(?!{passed}\p{{Cased}})", "ς"), {"type": "Lowercase"}
    return {
        "version": "1.0",
        "added_tokens": [],
        "normalizer": {"type": "Sequence", "normalizers": steps},
        "pre_tokenizer": {"type": "Split", "pattern": {"String": _BREAK}, "behavior": "Removed", "invert": False},
        "model": {"type": "WordLevel", "unk_token": _UNKNOWN, "vocab": ids},
    }


def _replace(pattern: str, content: str) -> dict[str, Any]:
    return {"type": "Replace", "pattern": {"Regex": pattern}, "content": content}


def _class(test: Callable[[str], bool]) -> str:
    """The characters that pass it, written out, since libraries follow different versions of Unicode."""
    passes = np.fromiter(map(test, map(chr, range(_LAST_PLANE_IN_USE))), bool)
    edges = np.flatnonzero(np.diff(passes, prepend=False, append=False)).reshape(-1, 2).tolist()
    return "[" + "".join(rf"\x{{{first:x}}}-\x{{{end - 1:x}}}" for first, end in edges) + "]"
