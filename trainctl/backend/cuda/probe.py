"""The first use of a kind of GPU, with each driver, compares a small network's results there with NumPy's."""

import functools
import hashlib
from collections.abc import Callable

import numpy as np

from trainctl.backend.cuda.driver import Gpu
from trainctl.backend.cuda.executable import Executable
from trainctl.backend.cuda.loader import digest
from trainctl.backend.jit import cache
from trainctl.backend.lanes import Workload
from trainctl.backend.tensor import Tensor
from trainctl.backend.workspace import Workspace
from trainctl.core.errors import TrainctlError
from trainctl.core.examples import Column, Examples
from trainctl.core.shapes import Shape
from trainctl.ir.graph import Graph, Value, Weight
from trainctl.ir.operations.data import Input, Output
from trainctl.ir.operations.elementwise import Activation
from trainctl.ir.operations.product import Product

_ROWS, _INPUTS, _UNITS = 67, 261, 35  # past a tile, a part of the depth, and a warp
_TOLERANCE = 1e-5  # relative. Products in plain TF32 would miss it a hundred times over


@functools.cache
def require_sound(gpu: Gpu, compile_graph: Callable[..., Executable]) -> None:
    key = f"cuda_probe_{hashlib.sha256(digest() + repr((gpu.model, gpu.version)).encode()).hexdigest()[:24]}"
    if cache.holds(key):
        return
    random, shape = np.random.default_rng(0), Shape("vector", (_INPUTS,))
    x, found = random.normal(size=(_ROWS, _INPUTS)).astype(np.float32), np.zeros((_ROWS, _UNITS), np.float32)
    tensor = Tensor("weight", (_UNITS, _INPUTS))
    tensor.data = random.normal(size=tensor.shape) / _INPUTS**0.5

    graph, examples = Graph(), Examples({"x": Column(x, shape)}, None, np.arange(_ROWS))
    scores = graph.add(Product(graph.add(Input("x", y=Value(shape))), Weight(tensor.name, tensor.shape)))
    graph.add(Output("y", graph.add(Activation(scores, "softmax"))))
    workload = Workload.of(examples, _ROWS, 1, 1, device=gpu.name)
    program = compile_graph(graph, {tensor.name: tensor}, examples.inputs, workload, Workspace())
    program.write_to("y", found)
    program.start(examples.indices, _ROWS, _ROWS)
    program.run()

    powers = np.exp(x.astype(np.float64) @ tensor.data.T)
    if not np.allclose(found, powers / powers.sum(axis=1, keepdims=True), rtol=_TOLERANCE, atol=0):
        raise TrainctlError(
            f"{gpu.name} ({gpu.model}) gave wrong results in a check of trainctl's kernels. Use --device cpu."
        )
    cache.write(key, b"passed")
