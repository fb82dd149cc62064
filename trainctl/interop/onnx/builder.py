"""An ONNX graph under construction. Only this module touches the onnx package."""

import functools
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from importlib.metadata import version
from typing import Any

import numpy as np

from trainctl.core.arrays import Array
from trainctl.core.bfloat16 import all_widened
from trainctl.core.errors import UsageError
from trainctl.core.extras import require
from trainctl.ir.graph import Value, Weight

# The oldest operator sets with LayerNormalization, and with string operators, so that older runtimes load the file.
OPSET, STRINGS_OPSET = 17, 20
_ML, _ML_OPSET = "ai.onnx.ml", 4
Dims = Sequence[str | int]


@dataclass(frozen=True)
class Padded:
    """A batch in the ONNX graph. Sequences are (N, T, F), and whatever lies beyond their `lengths` is junk."""

    name: str
    lengths: str | None = None  # int64 (N,); None when every step is real


class Builder:
    """Each method adds nodes, and returns the name of their result."""

    def __init__(self, tensors: Mapping[str, Array], opset: int = OPSET) -> None:
        self.onnx, self.opset = require("onnx", "onnx"), opset
        self.inputs: list[Any] = []
        self.outputs: list[Any] = []
        self.nodes: list[Any] = []
        self._every_node: list[Any] = []  # with those in branches
        self.initializers: dict[str, Any] = {}
        self.scope = ""  # the layer being written, after which its nodes are named
        self.values: dict[Value, Padded] = {}
        self.stored = all_widened(tensors)

    def __getitem__(self, value: Value) -> Padded:
        return self.values[value]

    def input(self, name: str, dtype: Any, dims: Dims) -> str:
        self.inputs.append(self._declared(name, dtype, dims))
        return name

    def output(self, name: str, value: str, dtype: Any, dims: Dims) -> None:
        self.outputs.append(self._declared(self.op("Identity", value, output=name), dtype, dims))

    def op(self, operator: str, *inputs: str, output: str | None = None, others: int = 0, **attributes: Any) -> str:
        """`others` counts the operator's further results, which nothing reads."""
        if operator.startswith("Reduce") and "axes" in attributes and self.opset > OPSET:
            inputs = (*inputs, self.integers(attributes.pop("axes")))
        name = output or f"/{self.scope}/{operator}_{len(self._every_node)}"
        results = [name, *(f"{name}/{number}" for number in range(others))]
        self.nodes.append(self.onnx.helper.make_node(operator, inputs, results, name, **attributes))
        self._every_node.append(self.nodes[-1])
        return name

    def either(self, condition: str, if_so: Callable[[], str], otherwise: Callable[[], str], dtype: Any) -> str:
        """Only the nodes of one branch run. Each gives one value for each example."""
        outer, branches = self.nodes, {}
        for key, build in (("then_branch", if_so), ("else_branch", otherwise)):
            self.nodes = []
            result = self._declared(self.op("Identity", build()), dtype, ["batch"])
            branches[key] = self.onnx.helper.make_graph(self.nodes, key, [], [result])
        self.nodes = outer
        return self.op("If", condition, **branches)

    def look_up(self, keys: str, table: Mapping[str, int] | Mapping[int, int], default: int) -> str:
        """The table must not be empty."""
        own = {"keys_strings" if isinstance(next(iter(table)), str) else "keys_int64s": list(table)}
        values = {"values_int64s": list(table.values()), "default_int64": default}
        return self.op("LabelEncoder", keys, domain=_ML, **own, **values)  # type: ignore[arg-type]

    def column(self, values: str) -> str:
        """From (N) to (N, 1)."""
        return self.op("Unsqueeze", values, self.integers([1]))

    def cast(self, value: str, dtype: type[np.generic]) -> str:
        return self.op("Cast", value, to=self.onnx.helper.np_dtype_to_tensor_dtype(np.dtype(dtype)))

    def integers(self, values: int | Sequence[int]) -> str:
        return self._initializer(f"/int64/{values}", lambda: np.array(values, np.int64))

    def number(self, value: float) -> str:
        return self._initializer(f"/float/{value!r}", lambda: np.array(value, np.float32))

    def doubles(self, values: float | Sequence[float] | Array) -> str:
        array = np.asarray(values, np.float64)
        return self.constant(f"double/{len(self.initializers) if array.ndim else array}", array)

    def text(self, value: str) -> str:
        return self.constant(f"text/{value}", np.array(value, object))

    def tensors(self, *weights: Weight | None) -> list[str]:
        """The stored tensors that are given, under their own names. Layers that share one get the same."""
        return [self._initializer(w.name, functools.partial(self.stored.__getitem__, w.name)) for w in weights if w]

    def derived(self, weight: Weight, purpose: str, make: Callable[[], Array]) -> str:
        """A rearrangement of stored tensors, written once for all layers that share them."""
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
        real = self.op("Less", self.steps(value.name), self.column(value.lengths))
        if rank == 3:
            real = self.op("Unsqueeze", real, self.integers([2]))
        return self.op("Where", real, value.name, filler)

    def model(self, metadata: Mapping[str, str]) -> Any:
        """An onnx.ModelProto."""
        helper, used = self.onnx.helper, {name for node in self._every_node for name in node.input}
        names = Counter([*self.initializers, *(value.name for value in (*self.inputs, *self.outputs))])
        if taken := [name for name, count in names.items() if count > 1]:
            raise UsageError(
                f"The name {taken[0]!r} is reserved in the ONNX file, but an input of this network uses it. "
                "Rename that column or array, and train again."
            )
        initializers = [tensor for name, tensor in self.initializers.items() if name in used]
        opsets = [helper.make_opsetid("", self.opset)]
        opsets += [helper.make_opsetid(_ML, _ML_OPSET)] * any(node.domain == _ML for node in self._every_node)
        model = helper.make_model_gen_version(
            helper.make_graph(self.nodes, "network", self.inputs, self.outputs, initializers),
            opset_imports=opsets,
            producer_name="trainctl",
            producer_version=version("trainctl"),
        )
        helper.set_model_props(model, metadata)
        return model

    def _declared(self, name: str, dtype: Any, dims: Dims) -> Any:
        helper = self.onnx.helper
        return helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(np.dtype(dtype)), dims)

    def _initializer(self, name: str, make: Callable[[], Array]) -> str:
        if name not in self.initializers:
            self.initializers[name] = self.onnx.numpy_helper.from_array(make(), name)
        return name


def signature(values: Iterable[Any]) -> list[tuple[str, str, str]]:
    """The name, type and shape of each of a model's inputs, or outputs."""
    helper, rows = require("onnx.helper", "onnx"), []
    for value in values:
        tensor = value.type.tensor_type
        dims = ", ".join(dim.dim_param or str(dim.dim_value) for dim in tensor.shape.dim)
        kind = str(helper.tensor_dtype_to_np_dtype(tensor.elem_type)).replace("object", "string")
        rows.append((value.name, kind, f"({dims})"))
    return rows
