"""Batch normalisation, with statistics over the whole micro-batch: all threads, contexts and ranks."""

from collections.abc import Sequence
from typing import Annotated, ClassVar

import msgspec
import numpy as np

from trainctl.core.arrays import Array
from trainctl.core.settings.base import Positive
from trainctl.core.shapes import Kind, Shape
from trainctl.ir.graph import Graph, Value
from trainctl.ir.operations import norms
from trainctl.nn.layers.base import IMAGE, VECTOR, Arrays, Layer, LayerWeights, Mode, Node, Sample, along_features
from trainctl.nn.layers.tensors import TensorSpec

_RUNNING = ("running_mean", "running_var")


class BatchNorm(Layer, frozen=True, kw_only=True, tag="batch_norm"):
    """Standardises each feature over the micro-batch in training, and by running statistics otherwise."""

    momentum: Annotated[float, msgspec.Meta(ge=0, le=1)] = 0.9
    epsilon: Positive = 1e-5

    accepts: ClassVar[tuple[Kind, ...]] = ("vector", "image")
    uses_batch_statistics: ClassVar[bool] = True

    @classmethod
    def samples(cls) -> list[Sample]:
        return [Sample({}, (VECTOR,)), Sample({"epsilon": 0.1}, (IMAGE,))]

    def tensor_specs(self, shapes: Sequence[Shape]) -> dict[str, TensorSpec]:
        size = (shapes[0].features,)
        return {
            "weight": TensorSpec(size, "ones"),
            "bias": TensorSpec(size, "zeros"),
            "running_mean": TensorSpec(size, "zeros", is_statistic=True),
            "running_var": TensorSpec(size, "ones", is_statistic=True),
        }

    def build(self, graph: Graph, node: Node, inputs: Sequence[Value], weights: LayerWeights) -> Value:
        weight, bias, running = weights["weight"], weights["bias"], (weights["running_mean"], weights["running_var"])
        from_batch = graph.train_mode and not (weight.frozen and bias.frozen)
        return graph.add(norms.BatchNorm(inputs[0], weight, bias, *running, self.momentum, self.epsilon, from_batch))

    def _batch_statistics(self, node: Node, x: Array, mode: Mode) -> tuple[Array, ...]:
        """The mean and the variance, unless it uses the running ones."""
        if not mode.train or {node.tensors["weight"], node.tensors["bias"]} <= mode.frozen:
            return ()
        others = (0, *range(2, x.ndim))
        return x.mean(others), x.var(others)

    def reference_statistics(self, node: Node, batch: Sequence[Sequence[Array]], tensors: Arrays, mode: Mode) -> Arrays:
        found = zip(_RUNNING, self._batch_statistics(node, np.stack([x for (x,) in batch]), mode), strict=False)
        return {name: self.momentum * tensors[name] + (1 - self.momentum) * new for name, new in found}

    def reference(self, node: Node, batch: Sequence[Sequence[Array]], tensors: Arrays, mode: Mode) -> list[Array]:
        x = np.stack([inputs[0] for inputs in batch])
        mean, variance = self._batch_statistics(node, x, mode) or (tensors[name] for name in _RUNNING)
        mean, variance, weight, bias = (
            along_features(values, node.shape) for values in (mean, variance, tensors["weight"], tensors["bias"])
        )
        return list((x - mean) / np.sqrt(variance + self.epsilon) * weight + bias)
