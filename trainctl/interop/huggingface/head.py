"""The layers that give a run's output, as the head of one of `transformers`' task classes."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from msgspec.structs import replace

from trainctl.core.arrays import Array
from trainctl.core.errors import UsageError
from trainctl.nn.layers.augmentation import Augmentation
from trainctl.nn.layers.base import Layer, Node
from trainctl.nn.layers.combine import Concat
from trainctl.nn.layers.dense import Dense
from trainctl.nn.layers.dropout import Dropout
from trainctl.nn.layers.layer_norm import LayerNorm
from trainctl.nn.layers.pooling import FirstStep, GlobalAvgPool
from trainctl.nn.network import Network
from trainctl.pretrained.families.architecture import Architecture, ImageArchitecture
from trainctl.pretrained.fields import Fields
from trainctl.store.model_file import StoredModel

_WEIGHT, _BIAS = "head.output.weight", "head.output.bias"


@dataclass(frozen=True)
class AddedHead:
    family: Architecture  # as the task class
    tensors: dict[str, Array]  # by the names that the parts of that class's head have here


def other_nodes(network: Network, name: str) -> list[Node]:
    """Those beside the layer `name` that act on a prediction."""
    outside = (node for node in network.live_nodes if not node.name.startswith(f"{name}."))
    return [node for node in outside if not isinstance(node.layer, Dropout | Augmentation)]


def added_head(stored: StoredModel, nodes: Sequence[Node], family: Architecture) -> AddedHead | None:
    """The other nodes, if they compute what a task class's head does."""
    for task, parts in _task_heads(family, stored.network.output.features):
        if len(parts) == len(nodes) and all(map(_computes, nodes, parts)):
            tensors = {}
            for node, part in zip(nodes, parts, strict=True):
                if isinstance(part, Dense) and part.use_bias:
                    tensors[f"{part.name}.bias"] = np.zeros(node.shape.features, np.float32)
                tensors |= {f"{part.name}.{own}": stored.tensors[kept] for own, kept in node.tensors.items()}
            return AddedHead(task, task.from_plain_head(tensors))
        if (
            isinstance(task, ImageArchitecture)
            and task.adds_mean
            and _reads_both(nodes)
            and _computes(nodes[3], parts[-1])
        ):
            return AddedHead(task, _for_patches_mean(stored, nodes))
    return None


def _reads_both(nodes: Sequence[Node]) -> bool:
    """Whether a fourth and last layer reads the first step beside the mean of all steps."""
    if [type(node.layer) for node in nodes[:-1]] != [FirstStep, GlobalAvgPool, Concat]:
        return False
    first, mean, joined, _ = nodes
    return first.inputs == mean.inputs and joined.inputs == (first.name, mean.name)


def _for_patches_mean(stored: StoredModel, nodes: Sequence[Node]) -> dict[str, Array]:
    """The head's mean leaves out the class token, so that token's share moves to its own weights."""
    steps, tensors = nodes[0].input_shapes[0].dims[0], nodes[-1].tensors
    first, mean = np.hsplit(stored.tensors[tensors["weight"]], 2)
    bias = stored.tensors[tensors["bias"]] if "bias" in tensors else np.zeros(len(first), np.float32)
    return {_WEIGHT: np.hstack([first + mean / steps, mean - mean / steps]), _BIAS: bias}


def heads_described(family: Architecture) -> str:
    """As a config would list their layers."""

    def described(layer: Layer) -> str:
        if isinstance(layer, LayerNorm):
            return f"{{type: layer_norm, epsilon: {layer.epsilon}, use_bias: {str(layer.use_bias).lower()}}}"
        if not isinstance(layer, Dense):
            return layer.type_name
        settings = [f"units: {'auto' if layer.name == 'head.output' else layer.units}"]
        settings += [f"activation: {layer.activation}"] * bool(layer.activation)
        settings += ["use_bias: false"] * (not layer.use_bias)
        return f"{{type: dense, {', '.join(settings)}}}"

    return " or ".join(f"[{', '.join(map(described, parts))}]" for _, parts in _task_heads(family, 1))


def _task_heads(family: Architecture, outputs: int) -> Iterator[tuple[Architecture, Sequence[Layer]]]:
    for ending, kind in family.heads.items():
        if kind != "language model":
            name = family.base_class.removesuffix("Model") + ending
            task = replace(family, architectures=(name,), num_labels=outputs)
            yield task, [part for part in task.plain_head() if not isinstance(part, Dropout)]


def _computes(node: Node, part: Layer) -> bool:
    layer = node.layer
    if isinstance(layer, Dense) and isinstance(part, Dense):
        reads_image = node.input_shapes[0].kind == "image"
        same = (layer.units, layer.activation) == (part.units, part.activation)
        return same and not reads_image and (part.use_bias or not layer.use_bias)
    if isinstance(layer, LayerNorm) and isinstance(part, LayerNorm):
        return layer.epsilon == part.epsilon and ("bias" in node.tensors) == part.use_bias
    return type(layer) is type(part)


def in_target_units(stored: StoredModel, tensors: dict[str, Array]) -> dict[str, Array]:
    """The run scales its outputs back after the network. An export must do so in its last layer."""
    if stored.loss.level_names or getattr(stored.loss, "prediction", "z") != "z":
        raise UsageError(
            f"A transformers model cannot turn the outputs of the loss {stored.loss.type_name} into predictions. "
            "Use --format onnx."
        )
    mean, std = stored.preprocessing.target_mean, stored.preprocessing.target_std
    if mean is None or std is None:
        return tensors
    if _BIAS not in tensors:
        raise UsageError(
            "The run standardises its target, and this head has no bias with which to give the target's own units. "
            "Train with data.standardize_target: false, or use --format onnx."
        )
    weight, bias = tensors[_WEIGHT] * std[:, None], tensors[_BIAS] * std + mean
    return tensors | {_WEIGHT: weight.astype(np.float32), _BIAS: bias.astype(np.float32)}


def label_fields(stored: StoredModel) -> Fields:
    """What config.json says of the outputs, from which a pipeline chooses softmax, sigmoid or neither."""
    loss, preprocessing, outputs = stored.loss, stored.preprocessing, stored.network.output.features
    if loss.targets == "none":
        return {}
    # A single sigmoid output speaks for the second of its two classes.
    labels = (preprocessing.class_names or preprocessing.target_names or [])[-outputs:]
    labels = labels if len(labels) == outputs else list(map(str, range(outputs)))
    classifies = "single_label_classification" if outputs > 1 else None
    return {
        "id2label": dict(enumerate(labels)),
        "label2id": {label: index for index, label in enumerate(labels)},
        "problem_type": "multi_label_classification"
        if loss.yes_or_no
        else classifies
        if loss.one_class
        else "regression",
    }
