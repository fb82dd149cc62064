"""Batch normalisation, with statistics over the whole micro-batch: all threads, contexts and ranks."""

from collections.abc import Sequence
from typing import Annotated, ClassVar

import msgspec
import numpy as np

from trainctl.core.examples import Array
from trainctl.core.settings.base import Positive
from trainctl.core.shapes import Kind, Shape
from trainctl.kernels.memory import Buffer
from trainctl.nn.layers.base import IMAGE, VECTOR, Arrays, Layer, Mode, Node, Sample, Tensors, along_features
from trainctl.nn.layers.plan import Backward, Plan, Value
from trainctl.nn.layers.tensors import TensorSpec


class BatchNorm(Layer, frozen=True, kw_only=True, tag="batch_norm"):
    """Standardises each feature over the micro-batch in training, and by running statistics otherwise."""

    momentum: Annotated[float, msgspec.Meta(ge=0, le=1)] = 0.9
    epsilon: Positive = 1e-5

    accepts: ClassVar[tuple[Kind, ...]] = ("vector", "image")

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

    def plan(self, plan: Plan, node: Node, inputs: Sequence[Value], tensors: Tensors) -> Value:
        x, weight, bias = inputs[0], tensors["weight"], tensors["bias"]
        running = tensors["running_mean"].storage, tensors["running_var"].storage
        from_batch = plan.team.train_mode and not (weight.is_frozen and bias.is_frozen)
        y, moments = plan.new_value(x.shape, x.layout), plan.keep(2 * x.width)  # means, then 1/σ
        totals = None
        if from_batch:
            mine, summed = plan.team.sum_over_lanes(plan, plan.lane, (node.name, "forward"), 2 * x.width + 1)
            plan.call("batch_norm.sum_inputs", mine, x.buffer, x.rows, x.width)
            totals = summed()
        momentum = self.momentum if plan.lane == 0 else -1.0  # one lane moves the running statistics
        plan.call("batch_norm.choose_moments", moments, totals, *running, x.width, momentum, self.epsilon)
        plan.call("batch_norm.forward", y.buffer, x.buffer, moments, weight.storage, bias.storage, x.rows, x.width)

        def backward(back: Backward, dy: Buffer) -> None:
            mine, summed = plan.team.sum_over_lanes(back, plan.lane, (node.name, "backward"), 2 * x.width + 1)
            sinks = back.sink(weight), back.sink(bias)
            back.call("batch_norm.sum_gradients", mine, dy, x.buffer, moments, x.rows, x.width, *sinks)
            if back.wants(x):
                arguments = (
                    x.buffer,
                    moments,
                    weight.storage,
                    summed() if from_batch else None,
                    back.temporary(3 * x.width),
                )
                back.call("batch_norm.backward", dy, *arguments, x.rows, x.width)
                back.give(x, dy)

        return plan.record(y, [x], [weight, bias], backward)

    def reference(self, node: Node, batch: Sequence[Sequence[Array]], tensors: Arrays, mode: Mode) -> list[Array]:
        x = np.stack([inputs[0] for inputs in batch])
        mean, variance = tensors["running_mean"], tensors["running_var"]
        if mode.train and not {node.tensors["weight"], node.tensors["bias"]} <= mode.frozen:
            others = (0, *range(2, x.ndim))
            mean, variance = x.mean(others), x.var(others)
        mean, variance, weight, bias = (
            along_features(values, node.shape) for values in (mean, variance, tensors["weight"], tensors["bias"])
        )
        return list((x - mean) / np.sqrt(variance + self.epsilon) * weight + bias)
