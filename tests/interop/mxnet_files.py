"""Writes MXNet's two files without MXNet, in the form of any of its versions."""

import json
import struct
from pathlib import Path

import numpy as np

SAVED = Path(__file__).parent / "mxnet_models"  # by MXNet itself: see make_mxnet_models.py
SYMBOL, PARAMS = "model-symbol.json", "model-0000.params"
MARKS = {"0.x": None, "0.11": 0xF993FAC8, "1.x": 0xF993FAC9, "numpy": 0xF993FACA}
TYPES = ["float32", "float64", "float16", "uint8", "int32", "int8", "int64"]


def array_bytes(array, version="1.x", shape=None):
    shape = array.shape if shape is None else shape
    if MARKS[version] is None:
        start = struct.pack(f"<I{len(shape)}I", len(shape), *shape)
    else:
        storage = b"" if version == "0.11" else struct.pack("<i", 0)
        start = struct.pack("<I", MARKS[version]) + storage + struct.pack(f"<i{len(shape)}q", len(shape), *shape)
    return start + struct.pack("<3i", 2, 1, TYPES.index(array.dtype.name)) + array.tobytes()


def params_bytes(arrays, version="1.x"):
    """An array may be given as its bytes."""
    parts = [array if isinstance(array, bytes) else array_bytes(array, version) for array in arrays.values()]
    names = [struct.pack("<Q", len(name.encode())) + name.encode() for name in arrays]
    return b"".join([struct.pack("<3Q", 0x112, 0, len(arrays)), *parts, struct.pack("<Q", len(names)), *names])


def write_model(operators, arrays=None):
    """An operator is (op, name, inputs by name, attributes). A name that none of them has is a variable."""
    nodes, places = [], {}
    for op, name, inputs, attributes in operators:
        for variable in (source for source in inputs if source not in places):
            places[variable] = len(nodes)
            nodes.append({"op": "null", "name": variable, "inputs": []})
        entries = [[places[source], 0, 0] for source in inputs]
        places[name] = len(nodes)
        nodes.append({"op": op, "name": name, "attrs": {k: str(v) for k, v in attributes.items()}, "inputs": entries})
    Path(SYMBOL).write_text(json.dumps({"nodes": nodes, "heads": [[len(nodes) - 1, 0, 0]]}))
    Path(PARAMS).write_bytes(params_bytes(arrays or {}))


def expected(folder):
    """The input, MXNet's output, and the name of the head to choose."""
    with np.load(folder / "expected.npz") as found:
        return found["x"], found["outputs"], str(found["output"]) if "output" in found else None
