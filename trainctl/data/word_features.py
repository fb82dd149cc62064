"""Further inputs for a text, with a token for each of its words, by which a model can read words that it never saw."""

import itertools
import re
from collections.abc import Callable, Collection

import numpy as np
from msgspec.structs import replace

from trainctl.core.errors import ConfigError
from trainctl.data.layout import DataNeeds, Layout
from trainctl.data.raw import Coded, Raw
from trainctl.data.settings import DataSettings, as_names

NAME = re.compile(r"(?P<text>.+)\.(?P<feature>pair|shape|(prefix|suffix)[1-9])", re.DOTALL)


def split_needs(needs: DataNeeds, settings: DataSettings) -> tuple[DataNeeds, dict[str, str]]:
    """The needs with each word feature's text in its place; and by word feature, that text's input."""
    if settings.format not in ("table", "lines", "conll"):
        return needs, {}
    columns = {*as_names(settings.text_columns), *as_names(settings.id_columns)}
    texts = {name: found["text"] for name in needs.id_inputs if name not in columns and (found := NAME.fullmatch(name))}

    def as_texts(names: Collection[str]) -> list[str]:
        return list(dict.fromkeys(texts.get(name, name) for name in names))

    return replace(needs, inputs=as_texts(needs.inputs), id_inputs=as_texts(needs.id_inputs)), texts


def with_word_features(raw: Raw, layout: Layout) -> Raw:
    added = {}
    for name, text in layout.word_features.items():
        words = raw.inputs.get(text)
        if not isinstance(words, Coded) or words.lengths is None or text in layout.tokenizers:
            raise ConfigError(
                f"A layer reads {name!r}, but {text!r} is not a text input with its own vocabulary.", ("network",)
            )
        feature = name.rpartition(".")[2]
        added[name] = _pairs(words) if feature == "pair" else words.renamed(_spelling(feature))
    return replace(raw, inputs=raw.inputs | added)


def _spelling(feature: str) -> Callable[[str], str]:
    if feature == "shape":
        return _shape
    letters = int(feature[-1])
    part = slice(letters) if feature.startswith("prefix") else slice(-letters, None)
    return lambda word: word[part].lower()


def _shape(word: str) -> str:
    """McCoy-2 is ulul-d."""
    kinds = ("u" if c.isupper() else "l" if c.isalpha() else "d" if c.isdigit() else c for c in word)
    return "".join(kind for kind, _ in itertools.groupby(kinds))


def _pairs(words: Coded) -> Coded:
    """Each word after the one before it, with a space between. A text's first word comes after nothing."""
    assert words.lengths is not None
    names, before = [*words.names, ""], np.roll(words.codes, 1).astype(np.int64)
    before[np.cumsum(words.lengths) - words.lengths] = len(words.names)
    pairs, codes = np.unique(before * len(names) + words.codes, return_inverse=True)
    spelled = [f"{names[pair // len(names)]} {names[pair % len(names)]}" for pair in pairs.tolist()]
    return Coded(spelled, codes.astype(np.int32), words.lengths)
