"""Short ways to write a file and load it."""

import struct
from pathlib import Path

import numpy as np

from trainctl.data.loading import load_dataset
from trainctl.data.needs import DataNeeds, OutputNeeds
from trainctl.data.new_data import chunk_from, read_examples
from trainctl.data.settings import DataSettings
from trainctl.store.migrate import read_pipeline

NUMBERS = DataNeeds(outputs=[OutputNeeds("numbers")])
SIGMOID = DataNeeds(outputs=[OutputNeeds(multi_label=True)])
IDS = DataNeeds(id_inputs={"data"})


def write(name, content):
    Path(name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return str(Path(name).absolute())


def save(name="data.npz", **arrays):
    np.savez(name, **arrays)
    return str(Path(name).absolute())


def idx_bytes(array):
    code = {"uint8": 0x08, "int16": 0x0B, "float32": 0x0D}[array.dtype.name]
    header = bytes([0, 0, code, array.ndim]) + struct.pack(f">{array.ndim}I", *array.shape)
    return header + array.astype(array.dtype.newbyteorder(">")).tobytes()


def load(source, train=None, needs=None, **settings):
    return load_dataset(DataSettings(source=source, train=train, **settings), needs or DataNeeds())


def table(content, needs=None, target="label", **settings):
    return load("table", write("train.csv", content), needs, target=target, **settings)


def stored(dataset):
    """The preprocessing as a model's file gives it back."""
    return read_pipeline(dataset.preprocessing.to_json())


def values(dataset, split="train", name="data"):
    examples = dataset.splits[split]
    return examples.inputs[name].padded(examples.indices)


def labels(dataset, split="train"):
    examples = dataset.splits[split]
    return examples.labels.padded(examples.indices, fill=-1)


def cells(dataset, column):
    """A table column's training cells, as the network sees them, turned back into text."""
    return [dataset.preprocessing.column_values(row)[column] for row in values(dataset)]


def predicted(dataset, path, name="data"):
    """Each example's input, read from a new file."""
    chunks = read_examples(path, stored(dataset), labels=False)
    return [
        chunk.examples.inputs[name].padded(np.array([index]))[0] for chunk in chunks for index in chunk.examples.indices
    ]


def examples_from(data, pipeline):
    return chunk_from(data, pipeline).examples
