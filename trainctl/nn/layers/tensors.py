"""What a layer's stored tensors look like."""

import math
from typing import Literal

import msgspec

from trainctl.nn.initializers import Constant, Initializer, Normal, Ones, Uniform, Zeros

ADAPTER_SUFFIXES = ".lora_a", ".lora_b"  # after the matrix's own name
ADAPTER_FACTOR = ".lora_factor"  # how a layer's reference is told of alpha / rank


class TensorSpec(msgspec.Struct, frozen=True):
    shape: tuple[int, ...]  # as torch.nn has it, and as it is stored in files
    initial: Literal["weight", "embedding", "adapter", "slope", "zeros", "ones"]
    axes: tuple[int, ...] | None = None  # their order in memory, where the kernels want another
    takes_any_order: bool = False
    is_statistic: bool = False
    sparse_grad: bool = False
    adaptable: bool = False  # every layer that uses it does so through `dense.project`
    initializer: Initializer | None = None  # one that the layer's settings choose, in place of `initial`
    across_copies: bool = False  # in a block, every copy of its layer uses the first copy's

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def default_initializer(self, for_weights: Initializer) -> Initializer:
        if self.initializer is not None:
            return self.initializer
        if self.initial == "adapter":
            return Uniform(scale=self.shape[1] ** -0.5)
        if self.initial == "slope":
            return Constant(value=0.25)
        return {"weight": for_weights, "embedding": Normal(sigma=0.1), "zeros": Zeros(), "ones": Ones()}[self.initial]

    def can_use(self, axes: tuple[int, ...]) -> bool:
        """Whether a tensor made for another network lies in memory as this one's layers need."""
        return axes == (self.axes or tuple(range(len(self.shape)))) or self.takes_any_order
