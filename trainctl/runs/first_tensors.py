"""The tensors that a new run works out from its training split, in place of drawing them."""

import numpy as np

from trainctl.core.arrays import Array
from trainctl.core.errors import ConfigError
from trainctl.data.dataset import Dataset
from trainctl.runs.least_squares import least_squares_tensors
from trainctl.runs.rules import Rules
from trainctl.store.task import Task
from trainctl.training.scoring import HALF, fitted_scoring


def tensors_from_data(task: Task, rules: Rules, dataset: Dataset) -> dict[str, Array]:
    """Those of `least_squares`; and for counts the last bias, so that they start at their mean and not at 1."""
    by_least_squares, found = rules.started_from_data(), dict[str, Array]()
    for name, output in task.by_name.items():
        if not output.loss.takes_counts:
            continue
        own = task.of_output(name)
        if any(tensor in by_least_squares for node in own.network.live_nodes for tensor in node.tensors.values()):
            raise ConfigError("least_squares cannot fit poisson's outputs, which are logs. Remove it.", ("params",))
        node, training = own.network.output_node, dataset.splits["train"].of_output(name)
        is_linear = node.layer.type_name == "dense" and getattr(node.layer, "activation", None) in (None, "none")
        if is_linear and (bias := node.tensors.get("bias")) and bias not in rules.initializers():
            mean = np.array(fitted_scoring(HALF, output.loss, own.label_width, training).mean_label)
            found |= {bias: output.loss.outputs_for(mean).astype(np.float32)} if mean.size else {}
    return found | least_squares_tensors(task.network, by_least_squares, dataset)
