"""The layer library. Importing a layer's module registers it."""

from trainctl.nn.layers import (  # noqa: F401
    activation,
    attention,
    augmentation,
    average,
    batch_norm,
    combine,
    composite,
    convolution,
    dense,
    dropout,
    embedding,
    formula,
    l2_normalize,
    layer_norm,
    learned_rows,
    piecewise,
    pooling,
    position,
    quantile_bins,
    recurrent,
    reshape,
    rms_norm,
    scale,
    slice,
    transformer,
    upsample,
)
from trainctl.nn.layers.base import Layer

__all__ = ["Layer"]
