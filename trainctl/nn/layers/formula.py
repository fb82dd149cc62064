"""A layer that is written in the config, as an expression."""

import keyword
from collections.abc import Sequence
from typing import ClassVar, Self

import msgspec
from msgspec.structs import replace

from trainctl.core.arrays import Array
from trainctl.core.errors import ConfigError
from trainctl.core.shapes import Shape
from trainctl.core.wording import counted, quoted
from trainctl.ir import expression as expressions
from trainctl.ir.graph import Graph, Value
from trainctl.nn.initializers import Initializer
from trainctl.nn.layers.base import (
    IMAGE,
    SEQUENCE,
    VECTOR,
    Arrays,
    Layer,
    LayerWeights,
    Mode,
    Node,
    Sample,
    along_features,
    feature_axis,
)
from trainctl.nn.layers.combine import common_shape
from trainctl.nn.layers.expressions import evaluate
from trainctl.nn.layers.tensors import TensorSpec

_ONLY_INPUT = "x"


def _is_name(name: str) -> bool:
    return name.isidentifier() and not keyword.iskeyword(name)


class Formula(Layer, frozen=True, kw_only=True, tag="formula"):
    """An expression of its inputs and of learned weights, for each element."""

    expression: str
    weights: dict[str, Initializer] = msgspec.field(default_factory=dict)  # each has a number for every feature
    names: tuple[str, ...] | None = None  # what the expression calls the inputs

    streams: ClassVar[bool] = True

    @classmethod
    def samples(cls) -> list[Sample]:
        def sample(expression: str, shape: Shape, inputs: str = "x", **weights: str) -> Sample:
            settings = {"expression": expression, "names": list(inputs), "weights": weights}
            return Sample(settings, (shape,) * len(inputs))

        return [
            sample("where(a > 0, a, 0.1 * a) * sigmoid(w * b) / sqrt(mean(b ** 2) + 1)", SEQUENCE, "ab", w="ones"),
            sample("where(x >= 0, log(x + 1), sin(x)) + erf(x) - cos(x / 2)", VECTOR),
            sample("maximum(a, b) - max(b) + (abs(a) + 1) ** -p", IMAGE, "ab", p="ones"),
        ]

    def reading(self, inputs: Sequence[str]) -> Self:
        names = tuple(inputs) if self.names is None else self.names
        if not inputs or len(names) != len(inputs):
            key = "names" if inputs else "inputs"
            raise ConfigError(f"has {counted(len(names), 'name')} for {counted(len(inputs), 'input')}.", (key,))
        self._check_names(names)
        alias = (_ONLY_INPUT,) * (len(names) == 1 and _ONLY_INPUT not in (*names, *self.weights))
        used = expressions.names_in(expressions.parse(self.expression, (*alias, *names, *self.weights)))
        for name in (*(() if set(alias) & set(used) else names), *self.weights):
            if name not in used:
                raise ConfigError(
                    f"does not use {quoted(name)} in its expression. Use it, or remove it.",
                    ("weights", name) if name in self.weights else ("expression",),
                )
        return replace(self, names=names)

    def _check_names(self, names: tuple[str, ...]) -> None:
        key = "inputs" if self.names is None else "names"
        for place, name in enumerate(names if len(names) > 1 else ()):
            if name in names[:place] or not _is_name(name):
                raise ConfigError(
                    f"cannot tell an input by the name {quoted(name)}. Give each a name of its own for the expression, "
                    "as in names: [a, b].",
                    (key,),
                )
        for name, initializer in self.weights.items():
            if name in names or not _is_name(name):
                advice = "an input has that name" if name in names else "use letters and digits, and no Python keyword"
                raise ConfigError(f"cannot call a weight {quoted(name)}: {advice}.", ("weights", name))
            if initializer.from_data:
                raise ConfigError(f"cannot start a weight by {initializer.type_name}. Try ones.", ("weights", name))

    def output_shape(self, shapes: Sequence[Shape]) -> Shape:
        return common_shape(shapes, same_features=True)

    def tensor_specs(self, shapes: Sequence[Shape]) -> dict[str, TensorSpec]:
        shape = (shapes[0].features,)
        return {name: TensorSpec(shape, "ones", initializer=chosen) for name, chosen in self.weights.items()}

    def _places(self) -> dict[str, int]:
        """Among the inputs, of each name that the expression uses for one."""
        assert self.names is not None
        used = expressions.names_in(expressions.parse(self.expression))
        return {name: self.names.index(name) if name in self.names else 0 for name in used if name not in self.weights}

    def build(self, graph: Graph, node: Node, inputs: Sequence[Value], weights: LayerWeights) -> Value:
        terms = {name: inputs[place] for name, place in self._places().items()} | dict(weights)
        return graph.add(expressions.as_map(expressions.parse(self.expression), terms, node.shape.features))

    def reference_example(self, node: Node, inputs: Sequence[Array], tensors: Arrays, mode: Mode) -> Array:
        named = {name: inputs[place] for name, place in self._places().items()}
        named |= {name: along_features(tensors[name], node.shape) for name in self.weights}
        return evaluate(expressions.parse(self.expression), named, inputs[0].shape, feature_axis(node.shape), mode)
