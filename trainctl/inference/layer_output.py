"""A trained model that ends at one of its layers."""

from msgspec.structs import replace

from trainctl.core.errors import UsageError
from trainctl.core.wording import listed, quoted, suggestion
from trainctl.nn.losses import OutputSum
from trainctl.nn.network import Network
from trainctl.store.model_file import StoredModel
from trainctl.store.task import TaskOutput


def up_to_layer(model: StoredModel, name: str) -> StoredModel:
    """Its outputs are plain numbers. `name` may be that of a block or a pretrained layer, or of a part of one."""
    model, within = model.member_with(name)
    name = within or model.network.output_node.name
    whole, stored = model.network, model.preprocessing
    names = [node.name for node in whole.nodes]
    if whole.node_name(name) not in names:
        outermost = [str(layer.name) for layer in whole.layers]
        advice = suggestion(name, [*names, *whole.composites]) or f" Its layers are {listed(outermost, 30)}."
        raise UsageError(f"The model has no layer {quoted(name)}.{advice}")
    nodes = whole.nodes[: names.index(whole.node_name(name)) + 1]
    used = {tensor for node in nodes for tensor in node.tensors.values()}
    adapters = {matrix: lora for matrix, lora in whole.adapters.items() if matrix in used}
    network = Network([node.layer for node in nodes], whole.inputs, adapters=adapters, from_nodes=True)
    return replace(
        model,
        network=network,
        preprocessing=replace(stored.with_targets({}, {}), weight=None),
        outputs=(TaskOutput(loss=OutputSum()),),
        window=0,
        tensors={tensor: model.tensors[tensor] for tensor in network.tensors},
    )
