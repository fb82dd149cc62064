"""The starter configs for labelled lines, tagged sentences and plain text."""

import itertools
from collections import Counter

from trainctl.core.errors import DataError
from trainctl.core.wording import counted
from trainctl.data.layout import DataNeeds, Layout, Request
from trainctl.data.loading import load_dataset
from trainctl.data.settings import DataSettings
from trainctl.data.sources.conll import is_conllu
from trainctl.data.sources.lines import PREFIX
from trainctl.data.starter.draft import Draft, recurrent_layers, scalar, text_layers
from trainctl.data.tables.header import csv_reader
from trainctl.data.text_files import line_blocks, unix_ends

_SAMPLED_BLOCKS = 16
_EVEN = 0.95


def text_format(path: str) -> str:
    """For a file whose name does not say."""
    blocks = line_blocks(path, Request(Layout(format="text", targets="classes"), labels=True), long_lines=True)
    lines = unix_ends("".join(block.text for block in itertools.islice(blocks, _SAMPLED_BLOCKS))).split("\n")
    filled = [text for line in lines if (text := line.strip()) and not text.startswith("#")]
    if not any(line.strip() for line in lines):
        raise DataError(f"{path} is empty.")
    if not filled:
        return "text"
    if path.lower().removesuffix(".gz").endswith((".conll", ".conllu")) or is_conllu(filled[:1000]):
        return "conll"
    if filled[0].startswith(PREFIX):
        return "lines"
    if filled[0].startswith('{"'):
        return "table"
    width, even = Counter(len(line.split()) for line in filled).most_common(1)[0]
    if 2 <= width <= 4 and even >= _EVEN * len(filled) and "\n\n" in "\n".join(map(str.strip, lines)).strip():
        return "conll"
    for delimiter in "\t;|,":
        widths = Counter(map(len, csv_reader(filled[:1000], delimiter, strict=False)))
        width, even = widths.most_common(1)[0]
        if width > 1 and even >= _EVEN * widths.total() > 2:
            return "table"
    first_words = Counter(line.split()[0] for line in filled)
    recurring = sum(count for count in first_words.values() if count > 2)
    few = 1 < len(first_words) <= min(len(filled) / 3, 2 * len(filled) ** 0.5)
    return "lines" if few and recurring >= _EVEN * len(filled) else "text"


def suggest_for_text(path: str, format: str) -> Draft:
    """The file is loaded as the run would load it, which also shows any fault in it now."""
    data = [f"source: {format}", f"train: {scalar(path)}"]
    if format == "text":
        dataset = load_dataset(DataSettings(source="text", train=path, tokens="char"), DataNeeds())
        pieces = len(dataset.splits["train"])
        data += ["tokens: char", "sequence_length: 64"]
        data += ["validation: 0.1  # the end of the file, held out to judge the model"] * (pieces >= 10)
        layers = ["{type: embedding, output_dim: 32}", f"{{type: lstm, hidden_size: {256 if pieces > 2000 else 128}}}"]
        title = "Predicts each next character of a text. `trainctl generate` then writes more of it."
        return Draft(
            title,
            pieces,
            data,
            layers,
            metrics="[perplexity, accuracy]",
            learning_rate=0.005,
            updates=1000,
            epoch_range=(1, 60),
        )
    dataset = load_dataset(DataSettings(source="conll" if format == "conll" else "lines", train=path), DataNeeds())
    count, classes = len(dataset.splits["train"]), dataset.preprocessing.output_size or 0
    data.append("buckets: auto  # a batch holds texts of similar length")
    if format == "conll":
        title = f"Gives each word one of {counted(classes, 'tag')}, learnt from {counted(count, 'sentence')}."
        layers = ["{type: embedding, output_dim: 64}", *recurrent_layers()]
        return Draft(
            title, count, data, layers, metrics="[accuracy]", learning_rate=0.005, updates=1200, epoch_range=(3, 40)
        )
    data += ["lowercase: true", "max_vocabulary: 30000", "max_length: 400"]
    title = f"Sorts texts into {counted(classes, 'class', 'classes')}, learnt from {counted(count, 'line')}."
    return Draft(title, count, data, text_layers(), updates=1500, epoch_range=(3, 30))
