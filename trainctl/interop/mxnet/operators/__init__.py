"""A rule for each of MXNet's operators that can be imported. Importing a family's module registers its rules."""

from trainctl.interop.mxnet.operators import arithmetic, outputs, pooling, recurrent, shapes, weighted  # noqa: F401
from trainctl.interop.mxnet.operators.rules import RULES

__all__ = ["RULES"]
