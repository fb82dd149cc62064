"""Reducing rows: over sliding windows, over a whole example, or by taking one step."""

from typing import Literal

from trainctl.core.shapes import Shape
from trainctl.ir.graph import Gradients, Graph, Operation, Saved, Value
from trainctl.ir.sliding_window import Pair, SlidingWindow

Reduction = Literal["max", "avg"]


class Pool(Operation):
    """Without a window, each example becomes a vector. A maximum ignores padding, and a tie goes to the first."""

    x: Value
    reduction: Reduction
    window: SlidingWindow | None = None
    counted: Pair | None = None  # how much padding, on each side, a mean counts as zeros. None is all of it

    def result(self) -> Value:
        return self.window.output(self.x, self.x.width) if self.window else Value(Shape("vector", (self.x.width,)))

    def differentiate(self, graph: Graph, dy: Value) -> Gradients:
        gradient = MaxPoolGradient if self.reduction == "max" else AveragePoolGradient
        yield self.x, graph.add(gradient(dy, self.saved, y=self.x.like()))


class MaxPoolGradient(Operation):
    """Zero, but at each argmax."""

    dy: Value
    forward: Saved


class AveragePoolGradient(Operation):
    dy: Value
    forward: Saved


class LastStep(Operation):
    """Features from `split` on come from the first step instead."""

    x: Value
    split: int

    def result(self) -> Value:
        return Value(Shape("vector", (self.x.width,)))

    def differentiate(self, graph: Graph, dy: Value) -> Gradients:
        yield self.x, graph.add(LastStepGradient(dy, self.split, y=self.x.like()))


class LastStepGradient(Operation):
    dy: Value
    split: int
