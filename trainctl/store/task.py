"""A network with its preprocessing and its outputs' losses and metrics: what training and evaluation both need."""

from __future__ import annotations

import functools
from typing import TYPE_CHECKING, Any, Self

import msgspec
import numpy as np
from msgspec.structs import replace

from trainctl.core.arrays import Array
from trainctl.core.errors import OUTPUT, ConfigError, UsageError, about_output
from trainctl.core.examples import Examples
from trainctl.core.settings.base import NonNegative
from trainctl.core.wording import counted, listed, quoted, suggestion
from trainctl.data.needs import DataNeeds, OutputNeeds
from trainctl.data.pipeline import Pipeline
from trainctl.data.settings import as_names
from trainctl.nn.contrast import check_pair
from trainctl.nn.ensemble import ensemble_of
from trainctl.nn.layers.wiring import data_inputs
from trainctl.nn.losses import Contrastive, Loss, OutputSum
from trainctl.nn.network import Network
from trainctl.nn.outputs import OutputLoss, output_layers, output_names, score_name
from trainctl.training.entities import are_entity_tags
from trainctl.training.metrics import TINY, EntityF1, Metric, RankScore, check_metrics, measure, top_ks
from trainctl.training.scoring import Scoring, class_counts
from trainctl.training.tally import Tally

if TYPE_CHECKING:
    from collections.abc import Iterator, Mapping, Sequence
    from contextlib import AbstractContextManager

    from trainctl.core.shapes import Shape
    from trainctl.nn.layers import Layer
    from trainctl.nn.layers.base import Node
    from trainctl.nn.layers.piecewise import Rescale
    from trainctl.nn.objective import Objective
    from trainctl.training.settings import OutputSettings


class TaskOutput(OutputLoss, frozen=True, kw_only=True):
    metrics: tuple[Metric, ...] = ()
    class_weights: tuple[NonNegative, ...] | None = None
    scoring: Scoring | None = None  # older and imported models have none

    @property
    def is_tuned(self) -> bool:
        return bool(self.scoring and self.scoring.is_tuned)


class Task(msgspec.Struct, frozen=True):
    """Code that deals with one output takes `of_output`, and then finds its `loss` and `metrics` here."""

    network: Network
    preprocessing: Pipeline
    outputs: tuple[TaskOutput, ...]
    window: int = 0  # the examples that a contrastive loss compares

    def __post_init__(self) -> None:
        if self.is_contrastive:
            check_pair(self.network)
            check_metrics(self.metrics, self.loss)
            return
        for name, output, locating in self._about_outputs():
            with locating:
                node = self.network.output_nodes[name]
                check_output(self.network, node, self.preprocessing.of_output(name), output.loss)
                check_metrics(output.metrics, output.loss, width := node.shape.features)
                if EntityF1() in output.metrics and not has_entities(self.preprocessing.of_output(name)):
                    raise ConfigError("entity_f1 needs a tag for each step, such as B-PER, I-PER or O.", ("metrics",))
                if output.class_weights is not None and (count := len(output.class_weights)) != width:
                    raise ConfigError(f"There are {count} class weights for {width} classes.", ("loss",))
                if output.scoring:
                    output.scoring.check(output.loss, node.shape.step_size // output.loss.outputs_per_label)

    @property
    def by_name(self) -> dict[str, TaskOutput]:
        return dict(zip(output_names(self.outputs), self.outputs, strict=True))

    def _about_outputs(self) -> Iterator[tuple[str, TaskOutput, AbstractContextManager[None]]]:
        """Each with its name, and a context that points errors at its entry."""
        for place, (name, output) in enumerate(self.by_name.items()):
            yield name, output, about_output(name, place if output.layer else None)

    @property
    def is_contrastive(self) -> bool:
        return isinstance(self.outputs[0].loss, Contrastive)

    def of_output(self, name: str) -> Self:
        """For one of the network's outputs. Each side of a contrastive loss gives plain numbers."""
        if len(self.network.output_nodes) == 1:
            return self
        output = TaskOutput(loss=OutputSum()) if self.is_contrastive else replace(self.by_name[name], weight=1.0)
        return self._narrowed(name, output)

    def _narrowed(self, name: str, output: TaskOutput, **others: Any) -> Self:
        parts = {"network": self.network.of_output(name), "preprocessing": self.preprocessing.of_output(name)}
        return replace(self, outputs=(output,), window=0, **parts | others)

    def chosen_output(self, name: str | None) -> Self:
        """The one that a user names, who need not name the only one."""
        names = list(self.network.output_nodes)
        if name not in (names if len(names) > 1 else (None, self.network.output_node.name)):
            if len(names) == 1:
                raise UsageError("The model has only one output. Remove --output.")
            raise UsageError(f"The model has the outputs {listed(names)}. Choose one, as in --output {names[0]}.")
        return self.of_output(name or OUTPUT)

    def each_scored(self) -> dict[str, Self]:
        """A view for each loss."""
        return {OUTPUT: self} if self.is_contrastive else self.each_output()

    def each_output(self) -> dict[str, Self]:
        return {name: self.of_output(name) for name in self.network.output_nodes}

    @property
    def output(self) -> TaskOutput:
        if len(self.outputs) > 1:
            raise UsageError(f"This is for a model with one output, but this one has {listed(self.by_name)}.")
        return self.outputs[0]

    @property
    def loss(self) -> Loss:
        return self.output.loss

    @property
    def metrics(self) -> tuple[Metric, ...]:
        return self.output.metrics

    @property
    def scoring(self) -> Scoring | None:
        return self.output.scoring

    @property
    def output_width(self) -> int:
        return self.network.output.step_size

    @property
    def label_width(self) -> int:
        return self.output_width // self.loss.outputs_per_label

    @property
    def class_names(self) -> list[str]:
        """The names of the classes that a Tally counts: a sigmoid's are no and yes."""
        count = 2 if self.loss.yes_or_no else self.network.output.features
        return self.preprocessing.class_names or [str(index) for index in range(count)]

    def with_class_weights(self, training: Examples) -> Self:
        outputs = []
        for name, output, locating in self._about_outputs():
            if (weighting := output.loss.class_weighting) is not None:
                names, node = self.preprocessing.of_output(name).class_names, self.network.output_nodes[name]
                with locating:
                    weights = _class_weights(weighting, names, node.shape.features, training.of_output(name))
                output = replace(output, class_weights=tuple(weights.tolist()))
            outputs.append(output)
        return replace(self, outputs=tuple(outputs))

    def tuned_on(self, tally: Tally) -> Self:
        """With the thresholds that are best for its targets, where they are to be chosen."""
        outputs = (
            replace(output, scoring=output.scoring.tuned_on(own)) if output.scoring and output.is_tuned else output
            for output, own in zip(self.outputs, tally.by_output, strict=True)
        )
        return replace(self, outputs=tuple(outputs))

    def objectives(self) -> list[Objective]:
        from trainctl.nn.objective import Objective

        objectives = []
        for name, output, locating in self._about_outputs():
            top_k = top_ks(output.metrics)
            keep_scores = any(isinstance(metric, RankScore) for metric in output.metrics)
            keep_scores |= bool(output.scoring and output.scoring.decides)
            shape = self.network.output_nodes.get(name, self.network.output_node).shape
            tags = tuple(self.preprocessing.of_output(name).class_names or ()) if EntityF1() in output.metrics else ()
            weights = None if output.class_weights is None else np.array(output.class_weights)
            with locating:
                objectives.append(
                    Objective(output.loss, shape, weights, top_k, keep_scores, name, output.weight, self.window, tags)
                )
        return objectives

    def measure(self, tally: Tally, prefix: str = "") -> dict[str, float | None]:
        """While a run trains. The `prefix` names the split."""
        pairs, split = zip(self.outputs, tally.by_output, strict=True), prefix.removesuffix("_")
        decided = [output.scoring.of_split(own, split) if output.scoring else own for output, own in pairs]
        return self.scores(Tally.of_outputs(decided), prefix)

    def scores(self, tally: Tally, prefix: str = "") -> dict[str, float | None]:
        """The total loss first. With several outputs, each one's scores follow, as in kind_accuracy."""
        values = {"loss": tally.mean_loss([output.weight for output in self.outputs])}
        for (name, output), own in zip(self.by_name.items(), tally.by_output, strict=True):
            scores = measure(output.metrics, own, self.preprocessing.of_output(name).target_std)
            values |= {score_name(name, key): value for key, value in scores.items() if (name, key) != (OUTPUT, "loss")}
        return {prefix + name: value for name, value in values.items()}

    def ensemble(self, members: int, scales: Sequence[Rescale] = ()) -> Network:
        """So many copies of its network, averaged. `scales` take each one's targets to the task's units."""
        losses = {name: output.loss for name, output in self.by_name.items()}
        return ensemble_of(self.network, members, losses, [scales_by_output(self.preprocessing, own) for own in scales])


def has_entities(preprocessing: Pipeline) -> bool:
    """Whether one output's labels are tags such as B-PER, one for each step."""
    has_tags = any(getattr(own, "per_step", False) for own in preprocessing.target_encoders)
    return has_tags and are_entity_tags(preprocessing.class_names)


def scales_by_output(preprocessing: Pipeline, scale: Rescale) -> dict[str, Rescale]:
    """A member's scale covers the standardised targets of all outputs, one after another."""
    found, first = {}, 0
    factors, offsets = (np.atleast_1d(own).tolist() for own in (scale.factor, scale.offset))
    for name in preprocessing.targets:
        if count := len(preprocessing.of_output(name).target_scales):
            found[name] = replace(scale, factor=tuple(factors[first:][:count]), offset=tuple(offsets[first:][:count]))
        first += count
    return found


def in_member_units(preprocessing: Pipeline, scale: Rescale) -> Pipeline:
    """`scale` takes the member's output to the units of `preprocessing`."""
    mean, std = preprocessing.target_mean, preprocessing.target_std
    assert mean is not None and std is not None
    return preprocessing.with_target_scales(mean + std * np.array(scale.offset), std * np.array(scale.factor))


def data_needs(layers: Sequence[Layer], outputs: Sequence[OutputSettings]) -> DataNeeds:
    def has_steps(name: str, shapes: dict[str, Shape]) -> bool:
        return Network(layers, shapes, auto_units=1, outputs=output_layers(outputs)).output_nodes[name].shape.has_steps

    needs = []
    for place, (name, own) in enumerate(zip(output_names(outputs), outputs, strict=True)):
        written = place if own.layer or own.target else None
        labels = own.loss.targets, own.loss.yes_or_no, functools.partial(has_steps, name)
        needs.append(
            OutputNeeds(*labels, name, as_names(own.target), written, own.loss.takes_raw_labels, own.label_map or {})
        )
    return DataNeeds(*data_inputs(layers), needs)


def sized_network(layers: Sequence[Layer], outputs: Sequence[OutputLoss], preprocessing: Pipeline) -> Network:
    named = zip(output_names(outputs), outputs, strict=True)
    widths = {name: wanted_outputs(preprocessing.of_output(name), own.loss) for name, own in named}
    return Network(layers, preprocessing.inputs, widths.get(OUTPUT, widths), outputs=output_layers(outputs))


def wanted_outputs(preprocessing: Pipeline, loss: Loss) -> int | None:
    """What `units: auto` means for one output."""
    return preprocessing.output_size and preprocessing.output_size * loss.outputs_per_label


def check_output(network: Network, last: Node, preprocessing: Pipeline, loss: Loss) -> None:
    """Where the data fixes an output's width, its `last` layer must have it."""
    names, wanted = preprocessing.class_names, wanted_outputs(preprocessing, loss)
    read_as = preprocessing.target_kind
    if read_as != loss.targets and not (loss.yes_or_no and read_as == "numbers"):
        raise ConfigError(f"{loss.type_name} cannot be used with labels read as {read_as}.", ("loss",))
    if loss.targets == "none" or wanted is None or last.shape.features == wanted:
        return
    if last.shape.kind == "image" and read_as == "numbers" and last.shape.size == wanted:
        return  # a number for each of its values, row-major
    if preprocessing.next_token:
        reason = f"the vocabulary has {wanted:,} tokens"
    elif names and loss.yes_or_no:
        reason = f"{loss.type_name} takes one output for the two classes ({listed(names, quotes=False)})"
    elif names:
        reason = f"the data has {wanted:,} classes ({listed(names, quotes=False)})"
    elif (levels := loss.outputs_per_label) > 1:
        reason = f"the loss has {levels} levels, and the data {counted(wanted // levels, 'target')} per example"
    elif loss.targets == "numbers" or loss.yes_or_no:
        reason = f"the data has {counted(wanted, 'target')} per example"
    elif last.shape.features < wanted:
        reason = f"the labels go up to {wanted - 1:,}"
    else:
        return  # bare indices: a wider output only has classes that never occur
    has_units = hasattr(last.layer, "units")
    advice = f"Write units: {wanted}, or units: auto." if has_units else "End with {type: dense, units: auto}."
    if getattr(network.layers[-1], "head", False):
        advice = "Remove `head`, and end with layers of your own, the last {type: dense, units: auto}."
    key = (*last.key, "units") if has_units else last.key
    raise ConfigError(f"{last.name} gives {last.shape.features:,} outputs, but {reason}. {advice}", key)


def _class_weights(
    weighting: str | Mapping[str, float], names: list[str] | None, classes: int, training: Examples
) -> Array:
    if isinstance(weighting, str):  # balanced, as in scikit-learn: every class that occurs weighs the same in all
        counts = class_counts(training, classes)
        return np.where(counts > 0, counts.sum() / (max(np.count_nonzero(counts), 1) * counts.clip(TINY)), 1.0)
    index_of = {name: index for index, name in enumerate(names or map(str, range(classes)))}
    weights = np.ones(classes)
    for name, weight in weighting.items():
        if name not in index_of:
            advice = suggestion(name, index_of).lstrip() or f"The classes are {listed(index_of, quotes=False)}."
            raise ConfigError(f"There is no class {quoted(name)}. {advice}", ("loss", "class_weight", name))
        weights[index_of[name]] = weight
    return weights
