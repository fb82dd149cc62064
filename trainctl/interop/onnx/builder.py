"""An ONNX graph under construction. Only this module and `model` touch the onnx package."""

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from trainctl.core.arrays import Array
from trainctl.core.extras import require
from trainctl.ir.graph import Value, Weight


@dataclass(frozen=True)
class Padded:
    """A batch in the ONNX graph. Sequences are (N, T, F), and whatever lies beyond their `lengths` is junk."""

    name: str
    lengths: str | None = None  # int64 (N,); None when every step is real


class Builder:
    """Each method adds nodes, and returns the name of their result."""

    def __init__(self, tensors: Mapping[str, Array]) -> None:
        self.onnx = require("onnx", "onnx")
        self.nodes: list[Any] = []
        self.initializers: dict[str, Any] = {}
        self.scope = ""  # the layer being written, after which its nodes are named
        self.values: dict[Value, Padded] = {}
        self.stored = tensors

    def __getitem__(self, value: Value) -> Padded:
        return self.values[value]

    def op(self, operator: str, *inputs: str, output: str | None = None, **attributes: object) -> str:
        name = output or f"/{self.scope}/{operator}_{len(self.nodes)}"
        self.nodes.append(self.onnx.helper.make_node(operator, inputs, [name], name, **attributes))
        return name

    def cast(self, value: str, dtype: type[np.generic]) -> str:
        return self.op("Cast", value, to=self.onnx.helper.np_dtype_to_tensor_dtype(np.dtype(dtype)))

    def integers(self, values: int | Sequence[int]) -> str:
        return self._initializer(f"/int64/{values}", lambda: np.array(values, np.int64))

    def number(self, value: float) -> str:
        return self._initializer(f"/float/{value!r}", lambda: np.array(value, np.float32))

    def tensors(self, *weights: Weight | None) -> list[str]:
        """The stored tensors that are given, under their own names. Layers that share one get the same."""
        return [self._initializer(w.name, functools.partial(self.stored.__getitem__, w.name)) for w in weights if w]

    def derived(self, weight: Weight, purpose: str, make: Callable[[], Array]) -> str:
        """A rearrangement of stored tensors, likewise written once for all layers that share them."""
        return self._initializer(f"{weight.name}.{purpose}", make)

    def steps(self, sequences: str) -> str:
        """0, 1… for each step of their padded length."""
        count = self.op("Gather", self.op("Shape", sequences), self.integers(1))
        return self.op("Range", self.integers(0), count, self.integers(1))

    def constant(self, name: str, values: Array) -> str:
        return self._initializer(f"/{name}", lambda: values)

    def masked(self, value: Padded, filler: str, rank: int = 3) -> str:
        """The value with `filler` in its padding. Selecting, unlike multiplying, also clears a NaN."""
        if value.lengths is None:
            return value.name
        real = self.op("Less", self.steps(value.name), self.op("Unsqueeze", value.lengths, self.integers([1])))
        if rank == 3:
            real = self.op("Unsqueeze", real, self.integers([2]))
        return self.op("Where", real, value.name, filler)

    def _initializer(self, name: str, make: Callable[[], Array]) -> str:
        if name not in self.initializers:
            self.initializers[name] = self.onnx.numpy_helper.from_array(make(), name)
        return name
