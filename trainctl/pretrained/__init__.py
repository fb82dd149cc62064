"""Models in the `transformers` format: fetching them, their families as ordinary layers, and how they want their input.

Importing the package registers the layer type `pretrained`. The rest is imported only when a network has one.
"""

from trainctl.pretrained.layer import Pretrained

__all__ = ["Pretrained"]
