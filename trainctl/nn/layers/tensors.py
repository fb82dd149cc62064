"""What a layer's stored tensors look like."""

import math
from typing import Literal

import msgspec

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

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def can_use(self, axes: tuple[int, ...]) -> bool:
        """Whether a tensor made for another network lies in memory as this one's layers need."""
        return axes == (self.axes or tuple(range(len(self.shape)))) or self.takes_any_order
