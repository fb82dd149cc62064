"""A network and its loss in plain float64 NumPy, each example unpadded. Kernels are checked against them."""

from collections.abc import Mapping, Sequence

import numpy as np

from trainctl.core.examples import Array
from trainctl.nn.layers.base import Mode
from trainctl.nn.losses import MAE, MSE, Huber, Loss, OutputSum, SigmoidCrossEntropy, SoftmaxCrossEntropy
from trainctl.nn.network import Network


def reference_forward(
    network: Network, tensors: Mapping[str, Array], inputs: Mapping[str, Sequence[Array]], mode: Mode
) -> list[Array]:
    """`tensors` go by their stored names. `inputs[name][i]` is example i, and so is the result's i-th array."""
    values = dict(inputs)
    for node in network.live_nodes:
        batch = list(zip(*(values[name] for name in node.inputs), strict=True))
        own = {local: tensors[stored] for local, stored in node.tensors.items()}
        values[node.name] = node.layer.reference(node, batch, own, mode)
    return list(values[network.nodes[-1].name])


def reference_loss(loss: Loss, outputs: Array, labels: Array, mode: Mode) -> Array:
    """The loss of each target. `outputs` is (targets, width); `labels` is alike, or (targets,) class indices."""
    if isinstance(loss, OutputSum):
        return outputs.sum(1)
    width = outputs.shape[1]
    if labels.ndim == 1:  # −1 is no target
        outputs, classes = outputs[labels >= 0], labels[labels >= 0]
        one_yes_or_no = width == 1 and isinstance(loss, SigmoidCrossEntropy)
        labels = 1.0 * (classes[:, None] == np.arange(width) + one_yes_or_no)
    if isinstance(loss, SoftmaxCrossEntropy):
        by_index = loss.class_weight if isinstance(loss.class_weight, dict) else {}
        weights = np.array([by_index.get(str(index), 1.0) for index in labels.argmax(1)])
        wanted = labels * (1 - loss.label_smoothing) + loss.label_smoothing / width
        return weights * (wanted * (np.logaddexp.reduce(outputs, 1, keepdims=True) - outputs)).sum(1)
    if isinstance(loss, SigmoidCrossEntropy):
        return (np.logaddexp(0, outputs) - outputs * labels).mean(1)
    distance = np.abs(outputs - labels)
    if isinstance(loss, MSE):
        return (distance**2).mean(1)
    if isinstance(loss, MAE):
        error = outputs - labels
        return (error * mode.is_positive(error) - error * mode.is_positive(-error)).mean(1)
    if isinstance(loss, Huber):
        return np.where(distance <= loss.delta, distance**2 / 2, loss.delta * (distance - loss.delta / 2)).mean(1)
    raise NotImplementedError(f"The loss {loss.type_name} has no float64 reference.")
