"""A learned factor."""

from collections.abc import Sequence

from trainctl.core.examples import Array
from trainctl.core.shapes import Shape
from trainctl.kernels.memory import Buffer
from trainctl.nn.layers.base import IMAGE, SEQUENCE, VECTOR, Arrays, Layer, Mode, Node, Sample, Tensors, along_features
from trainctl.nn.layers.plan import Backward, Plan, Value
from trainctl.nn.layers.tensors import TensorSpec


class Scale(Layer, frozen=True, kw_only=True, tag="scale"):
    """Multiplies by one learned number, or by one for each feature."""

    per_feature: bool = False

    @classmethod
    def samples(cls) -> list[Sample]:
        return [Sample({}, (SEQUENCE,)), *(Sample({"per_feature": True}, (shape,)) for shape in (VECTOR, IMAGE))]

    def tensor_specs(self, shapes: Sequence[Shape]) -> dict[str, TensorSpec]:
        return {"weight": TensorSpec((shapes[0].features if self.per_feature else 1,), "ones")}

    def plan(self, plan: Plan, node: Node, inputs: Sequence[Value], tensors: Tensors) -> Value:
        x, weight = inputs[0], tensors["weight"]
        y = plan.new_value(x.shape, x.layout)
        plan.call("elementwise.scale", y.buffer, x.buffer, weight.storage, weight.size, x.rows, x.width)

        def backward(back: Backward, dy: Buffer) -> None:
            if (sink := back.sink(weight)) is not None:
                back.call("elementwise.add_scale_gradient", sink, weight.size, dy, x.buffer, x.rows, x.width)
            if back.wants(x):
                back.call("elementwise.scale", dy, dy, weight.storage, weight.size, x.rows, x.width)
                back.give(x, dy)

        return plan.record(y, [x], [weight], backward)

    def reference_example(self, node: Node, inputs: Sequence[Array], tensors: Arrays, mode: Mode) -> Array:
        return inputs[0] * along_features(tensors["weight"], node.shape)
