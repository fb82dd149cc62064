"""A network with its data's preprocessing, its loss and its metrics: what training and evaluation both need."""

from __future__ import annotations

from typing import TYPE_CHECKING

import msgspec
import numpy as np

from trainctl.core.arrays import Array
from trainctl.core.errors import ConfigError
from trainctl.core.examples import Examples
from trainctl.core.wording import counted, listed, quoted, suggestion
from trainctl.data.needs import DataNeeds
from trainctl.data.pipeline import Pipeline
from trainctl.nn.layers.wiring import data_inputs
from trainctl.nn.losses import Loss
from trainctl.nn.network import Network
from trainctl.training.metrics import Metric, RankScore, TopKAccuracy, check_metrics, measure
from trainctl.training.scoring import Scoring, class_counts

if TYPE_CHECKING:
    from collections.abc import Sequence

    from trainctl.nn.layers import Layer
    from trainctl.nn.layers.piecewise import Rescale
    from trainctl.nn.objective import Objective
    from trainctl.training.tally import Tally


class Task(msgspec.Struct, frozen=True):
    network: Network
    preprocessing: Pipeline
    loss: Loss
    metrics: tuple[Metric, ...]
    class_weights: Array | None
    scoring: Scoring | None = None  # older and imported models have none

    def __post_init__(self) -> None:
        outputs = self.network.output.features
        check_output(self.network, self.preprocessing, self.loss)
        check_metrics(self.metrics, self.loss, outputs)
        if self.class_weights is not None and len(self.class_weights) != outputs:
            raise ConfigError(f"There are {len(self.class_weights)} class weights for {outputs} classes.", ("loss",))
        if self.scoring:
            self.scoring.check(self.loss, self.output_width)

    @property
    def output_width(self) -> int:
        """Outputs per target."""
        output = self.network.output
        return output.features if output.has_steps else output.size

    @property
    def class_names(self) -> list[str]:
        """Of the classes that a Tally counts: a sigmoid's are no and yes."""
        count = 2 if self.loss.yes_or_no else self.network.output.features
        return self.preprocessing.class_names or [str(index) for index in range(count)]

    def objective(self) -> Objective:
        from trainctl.nn.objective import Objective

        top_k = tuple(sorted({metric.k for metric in self.metrics if isinstance(metric, TopKAccuracy)}))
        keep_scores = any(isinstance(metric, RankScore) for metric in self.metrics)
        keep_scores |= bool(self.scoring and self.scoring.has_threshold)
        return Objective(self.loss, self.network.output, self.class_weights, top_k, keep_scores)

    def measure(self, tally: Tally, prefix: str = "") -> dict[str, float | None]:
        if self.scoring:
            tally = self.scoring.of_split(tally, prefix.removesuffix("_"))
        values = measure(self.metrics, tally, self.preprocessing.target_std)
        return {prefix + name: value for name, value in values.items()}


def in_member_units(preprocessing: Pipeline, scale: Rescale) -> Pipeline:
    """`scale` takes the member's output to the units of `preprocessing`."""
    mean, std = preprocessing.target_mean, preprocessing.target_std
    assert mean is not None and std is not None
    return preprocessing.with_target_scales(mean + std * np.array(scale.offset), std * np.array(scale.factor))


def data_needs(layers: Sequence[Layer], loss: Loss) -> DataNeeds:
    inputs, id_inputs = data_inputs(layers)
    return DataNeeds(
        inputs,
        id_inputs,
        loss.targets,
        multi_label=loss.yes_or_no,
        output_has_steps=lambda shapes: Network(layers, shapes, auto_units=1).output.has_steps,
    )


def check_output(network: Network, preprocessing: Pipeline, loss: Loss) -> None:
    """Where the data fixes the output's width, the last layer must have it."""
    names, wanted, last = preprocessing.class_names, preprocessing.output_size, network.nodes[-1]
    read_as = preprocessing.target_kind
    if read_as != loss.targets and not (loss.yes_or_no and read_as == "numbers"):
        raise ConfigError(f"{loss.type_name} cannot be used with labels read as {read_as}.", ("loss",))
    if loss.targets == "none" or wanted is None or network.output.features == wanted:
        return
    if network.output.kind == "image" and read_as == "numbers" and network.output.size == wanted:
        return  # a number for each of its values, row-major
    if preprocessing.next_token:
        reason = f"the vocabulary has {wanted:,} tokens"
    elif names and loss.yes_or_no:
        reason = f"{loss.type_name} takes one output for the two classes ({listed(names, quotes=False)})"
    elif names:
        reason = f"the data has {wanted:,} classes ({listed(names, quotes=False)})"
    elif loss.targets == "numbers" or loss.yes_or_no:
        reason = f"the data has {counted(wanted, 'target')} per example"
    elif network.output.features < wanted:
        reason = f"the labels go up to {wanted - 1:,}"
    else:
        return  # bare indices: a wider output only has classes that never occur
    has_units = hasattr(last.layer, "units")
    advice = f"Write units: {wanted}, or units: auto." if has_units else "End with {type: dense, units: auto}."
    if getattr(network.layers[-1], "head", False):
        advice = "Remove `head`, and end with layers of your own, the last {type: dense, units: auto}."
    key = (*last.key, "units") if has_units else last.key
    raise ConfigError(f"{last.name} gives {network.output.features:,} outputs, but {reason}. {advice}", key)


def class_weights(loss: Loss, names: list[str] | None, classes: int, training: Examples) -> Array | None:
    if (weighting := loss.class_weighting) is None:
        return None
    if weighting == "balanced":  # as in scikit-learn: every class that occurs weighs the same in all
        counts = class_counts(training, classes)
        return np.where(counts > 0, counts.sum() / (max(np.count_nonzero(counts), 1) * counts.clip(1)), 1.0)
    index_of = {name: index for index, name in enumerate(names or map(str, range(classes)))}
    weights = np.ones(classes)
    for name, weight in weighting.items():
        if name not in index_of:
            advice = suggestion(name, index_of).lstrip() or f"The classes are {listed(index_of, quotes=False)}."
            raise ConfigError(f"There is no class {quoted(name)}. {advice}", ("loss", "class_weight", name))
        weights[index_of[name]] = weight
    return weights
