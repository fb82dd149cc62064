"""A network in plain float64 NumPy, each example unpadded. Kernels are checked against it."""

from collections.abc import Mapping, Sequence

import numpy as np

from trainctl.core.arrays import Array
from trainctl.nn.layers.base import Arrays, Mode, Node
from trainctl.nn.layers.tensors import ADAPTER_FACTOR
from trainctl.nn.network import Network


def own_tensors(network: Network, node: Node, tensors: Arrays) -> dict[str, Array]:
    """From stored names to the layer's own, with the factor of each adapter."""
    own = {local: tensors[stored] for local, stored in node.tensors.items() if stored in tensors}
    adapters = {local: network.adapters[stored] for local, stored in node.tensors.items() if stored in network.adapters}
    alphas = {local: 2 * lora.rank if lora.alpha is None else lora.alpha for local, lora in adapters.items()}
    return own | {local + ADAPTER_FACTOR: np.array(alphas[local] / adapters[local].rank) for local in adapters}


def reference_forward(
    network: Network, tensors: Arrays, inputs: Mapping[str, Sequence[Array]], mode: Mode
) -> list[Array]:
    """`tensors` go by their stored names. `inputs[name][i]` is example i, and so is the result's i-th array."""
    values = dict(inputs)
    for node in network.live_nodes:
        batch = list(zip(*(values[name] for name in node.inputs), strict=True))
        values[node.name] = node.layer.reference(node, batch, own_tensors(network, node, tensors), mode)
    return list(values[network.output_node.name])
