"""The layer library. Importing a layer's module registers it."""

from trainctl.nn.layers import (  # noqa: F401
    activation,
    batch_norm,
    combine,
    convolution,
    dense,
    dropout,
    embedding,
    layer_norm,
    learned_rows,
    pooling,
    pretrained,
    recurrent,
    reshape,
    scale,
)
from trainctl.nn.layers.base import Layer

__all__ = ["Layer"]
