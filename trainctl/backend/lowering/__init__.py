"""From operations to kernel calls: a file for each family in `ir.operations`. Importing one registers its rules."""

from trainctl.backend.lowering import (  # noqa: F401
    convolution,
    data,
    elementwise,
    lookup,
    losses,
    norms,
    pooling,
    product,
    recurrent,
    shapes,
)
