"""A network in plain float64 NumPy, each example unpadded. Kernels are checked against it."""

from collections.abc import Mapping, Sequence

from trainctl.core.arrays import Array
from trainctl.nn.layers.base import Mode
from trainctl.nn.lora import merged
from trainctl.nn.network import Network


def reference_forward(
    network: Network, tensors: Mapping[str, Array], inputs: Mapping[str, Sequence[Array]], mode: Mode
) -> list[Array]:
    """`tensors` go by their stored names. `inputs[name][i]` is example i, and so is the result's i-th array."""
    values, tensors = dict(inputs), merged(tensors, network.adapters)
    for node in network.live_nodes:
        batch = list(zip(*(values[name] for name in node.inputs), strict=True))
        own = {local: tensors[stored] for local, stored in node.tensors.items() if stored in tensors}
        values[node.name] = node.layer.reference(node, batch, own, mode)
    return list(values[network.nodes[-1].name])
