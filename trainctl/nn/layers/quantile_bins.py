"""An encoding of numbers that gives a network the sharp steps and the indifference to outliers that trees have."""

import itertools
from collections.abc import Sequence
from statistics import NormalDist
from typing import Annotated, Any, ClassVar, Self

import msgspec
import numpy as np
from msgspec.structs import replace

from trainctl.core.arrays import Array
from trainctl.core.errors import ConfigError
from trainctl.core.settings.base import Count, Natural
from trainctl.core.shapes import Kind, Shape
from trainctl.ir.constants import SOFT_LIMIT
from trainctl.ir.graph import Graph, Value
from trainctl.ir.operations.bins import Bins, BinTable
from trainctl.nn.layers.base import Arrays, Layer, LayerWeights, Mode, Node, Sample

Edge = Annotated[float, msgspec.Meta(ge=-1e30, le=1e30)]
_AS_IT_STANDS = (-1.0, 1.0)  # this ramp leaves 0 and 1 as they are
_NARROWEST = 1e-20  # so that a slope fits float32
import os


class QuantileBins(Layer, frozen=True, kw_only=True, tag="quantile_bins"):
    """Gives each number as a ramp over each of its bins, beside a softly clipped copy. It takes NaN for missing."""

    bins: Annotated[int, msgspec.Meta(ge=1, le=1000)] = 32
    min_count: Count = 20
    edges: tuple[tuple[Edge, ...], ...] | None = None  # of each feature
    flagged: tuple[Natural, ...] = ()  # the features that get an output for being missing

    accepts: ClassVar[tuple[Kind, ...]] = ("vector", "sequence")
    streams: ClassVar[bool] = True
    takes_missing: ClassVar[bool] = True

    def __post_init__(self) -> None:
        for feature, edges in enumerate(self.edges or ()):
            if len(edges) < 2 or np.diff(np.array(edges, np.float32)).min() < _NARROWEST:
                raise ConfigError("list two edges or more for each feature, in rising order", ("edges", feature))

    @classmethod
    def samples(cls) -> list[Sample]:
        given = {"edges": [[-1, 1], [-2, -0.5, 0, 0.25, 3], [0, 0.5]], "flagged": [1, 2]}
        return [
            Sample(given, (Shape("vector", (3,)),)),
            Sample({"bins": 5}, (Shape("sequence", (7, 3), ragged=True),)),
        ]

    @property
    def needs_fitting(self) -> bool:
        return self.edges is None

    def fit(self, rows: Array) -> dict[str, Any]:
        missing = np.isnan(rows)
        edges = [self._fit_edges(column[~gaps]) for column, gaps in zip(rows.T, missing.T, strict=True)]
        return {"edges": edges, "flagged": np.flatnonzero(missing.any(axis=0)).tolist()}

    def _fit_edges(self, values: Array) -> Sequence[float]:
        """Quantiles, in which a value that fills more than a bin counts as one bin: the others get the rest."""
        distinct, counts = np.unique(values.astype(np.float32), return_counts=True)
        if np.isin(distinct, (0, 1)).all():
            return _AS_IT_STANDS
        per_bin = len(values) / self.bins
        for _ in range(20):
            per_bin = max(np.minimum(counts, per_bin).sum() / self.bins, self.min_count)
        filled = np.minimum(counts, per_bin).cumsum() / per_bin
        inner = distinct[np.searchsorted(filled, np.arange(0.5, filled[-1]))]
        edges = np.unique(np.r_[distinct[0], inner, distinct[-1]])
        edges = edges[np.r_[True, np.diff(edges) >= _NARROWEST]]
        return edges.tolist() if len(edges) > 1 else _AS_IT_STANDS

    def resolved(self, shapes: Sequence[Shape], auto_units: int | None) -> Self:
        if self.edges is not None:
            return self
        normal = tuple(NormalDist().inv_cdf((edge + 0.5) / (self.bins + 1)) for edge in range(self.bins + 1))
        return replace(self, edges=(normal,) * shapes[0].features)

    def output_shape(self, shapes: Sequence[Shape]) -> Shape:
        features, count = shapes[0].features, len(self.edges or ())
        if count != features:
            raise ConfigError(f"has edges for {count:,} features, but gets {features:,}.", ("edges",))
        if max(self.flagged, default=0) >= features:
            raise ConfigError(
                f"flags feature {max(self.flagged)}, but they run from 0 to {features - 1}.", ("flagged",)
            )
        return shapes[0].with_features(len(self._table().sources))

    def _table(self) -> BinTable:
        by_feature = [np.array(edges, np.float32) for edges in self.edges or ()]
        ramps = [
            (feature, low, high, (low + high) / 2, 2 * _height(edges) / (high - low))
            for feature, edges in enumerate(by_feature)
            for low, high in itertools.pairwise(edges.tolist())
        ]
        copies = [
            (feature, 0, 0, *_centre_and_gain(edges)) for feature, edges in enumerate(by_feature) if len(edges) > 2
        ]
        sources, *numbers = zip(*ramps, *copies, *((feature, 0, 0, 0, 0) for feature in self.flagged), strict=True)
        return BinTable(len(ramps), len(copies), np.array(sources, np.int64), *np.array(numbers, np.float32))

    def build(self, graph: Graph, node: Node, inputs: Sequence[Value], weights: LayerWeights) -> Value:
        return graph.add(Bins(inputs[0], self._table()))

    def reference_example(self, node: Node, inputs: Sequence[Array], tensors: Arrays, mode: Mode) -> Array:
        ramps, copies, missing = [], [], np.isnan(inputs[0])
        for feature, listed in enumerate(self.edges or ()):
            edges, known = np.array(listed, np.float32).astype(np.float64), ~missing[..., feature, None]
            x, lows, highs = np.nan_to_num(inputs[0][..., feature, None]), edges[:-1], edges[1:]
            clipped = np.where(mode.is_positive(x - highs), highs, np.where(mode.is_positive(x - lows), x, lows))
            ramps.append(known * _height(edges) * (2 * (clipped - lows) / (highs - lows) - 1))
            if len(edges) > 2:
                centre, gain = _centre_and_gain(edges)
                copies.append(known * (z := (x - centre) * gain) / np.hypot(1, z / SOFT_LIMIT))
        return np.concatenate([*ramps, *copies, missing[..., list(self.flagged)]], axis=-1)


def _height(edges: Array) -> float:
    """A feature's ramps together weigh the same, however many they are."""
    return min(1.0, float(os.environ.get("H", 1)) * (len(edges) - 1) ** -float(os.environ.get("P", 0.5)))


def _centre_and_gain(edges: Array) -> tuple[float, float]:
    """From the median and the quartiles of the edges, which no outlier moves."""
    lower, centre, upper = np.quantile(edges.astype(np.float64), [0.25, 0.5, 0.75]).tolist()
    return centre, 1 / (upper - lower)
