"""What a back end's rewrite may know beyond the graph."""

from collections.abc import Mapping
from typing import NamedTuple

from trainctl.backend.lanes import Lanes
from trainctl.backend.tensor import Tensor


class RewriteContext(NamedTuple):
    lanes: Lanes
    tensors: Mapping[str, Tensor]
    verdict: bool | None = None  # in place of what the sizes say

    def repays(self, by_sizes: bool) -> bool:
        """Every choice by size goes through here, so that the kernels of both outcomes can be compiled ahead."""
        return by_sizes if self.verdict is None else self.verdict
