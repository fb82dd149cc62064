"""Attributions arranged for people: bars per column, weights per word, and maps. The ui package draws them."""

import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from trainctl.core.arrays import Array
from trainctl.core.wording import counted
from trainctl.data.encoders.subwords import SubwordEncoder
from trainctl.data.forecast import Forecasts
from trainctl.data.needs import DEFAULT_INPUT
from trainctl.inference.explain.attribution import STEPS, Attributions, Question
from trainctl.inference.explain.completeness import Completeness, error_text
from trainctl.inference.targets import Targets, visible
from trainctl.store.folder import RunFolder
from trainctl.store.model_file import StoredModel

_MOST_BARS = 12


@dataclass(frozen=True)
class Bars:
    """The largest first."""

    name: str
    labels: list[str]
    values: Array
    signed: bool = True

    @classmethod
    def ranked(cls, labels: Sequence[str], values: Array, signed: bool = True) -> "Bars":
        """The smallest of many are summed into one bar, so that the bars still add up."""
        order = np.argsort(-np.abs(values), kind="stable")
        if len(order) <= _MOST_BARS:
            return cls("", [labels[index] for index in order], values[order], signed)
        shown, rest = np.split(order, [_MOST_BARS - 1])
        names = [*(labels[index] for index in shown), f"the other {len(rest):,} together"]
        return cls("", names, np.append(values[shown], values[rest].sum()), signed)

    @property
    def shares(self) -> Array:
        """Each value as a share of the longest bar."""
        values = np.nan_to_num(self.values)
        return values / (np.abs(values).max() or 1)

    @property
    def figures(self) -> list[str]:
        return [_figure(value, "+" if self.signed else "") for value in self.values]


@dataclass(frozen=True)
class Words:
    name: str
    tokens: list[str]
    weights: Array
    separator: str


@dataclass(frozen=True)
class HeatMap:
    name: str
    caption: str
    weights: Array  # (H, W), or (features, steps)
    image: Array | None  # the input, (C, H, W)


Panel = Bars | Words | HeatMap


@dataclass(frozen=True)
class Card:
    title: str
    caption: str
    panels: list[Panel]


@dataclass(frozen=True)
class Explanation:
    title: str
    method: str
    completeness: str
    advice: str
    overall: Card | None
    cards: list[Card]

    @property
    def all_cards(self) -> list[Card]:
        return [self.overall, *self.cards] if self.overall else self.cards

    @property
    def only_images(self) -> bool:
        panels = (panel for card in self.cards for panel in card.panels)
        return all(isinstance(panel, HeatMap) and panel.image is not None for panel in panels)


def has_bars(model: StoredModel) -> bool:
    return bool(model.preprocessing.features) or any(s.kind in ("vector", "id") for s in model.network.inputs.values())


def _figure(value: float, sign: str = "") -> str:
    return f"{value:{sign},.0f}" if 1000 <= abs(value) < 1e9 else f"{value:{sign}#.3g}".rstrip(".")


class CardMaker:
    """Makes a card of each of the first `most` examples, and ranks the columns over all of them."""

    def __init__(self, model: StoredModel, question: Question, most: int) -> None:
        self._model, self._question, self._most = model, question, most
        self._targets = Targets(model)
        self._cards: list[Card] = []
        self._examples = 0
        self._columns: list[str] = []
        self._sizes: Array | float = 0.0  # per column, the sum of the attributions' magnitudes

    def add(self, found: Attributions) -> None:
        scales = self._targets.scales[found.target]
        if has_bars(self._model):
            self._columns, by_column = self._by_column(found)
            by_column = by_column * scales[:, None]
            self._sizes = self._sizes + np.abs(by_column).sum(axis=0)
        for position in range(min(len(scales), self._most - len(self._cards))):
            panels = list(self._spread_panels(found, position, scales[position]))
            if self._columns:
                cells = zip(self._columns, self._cells(found, position), strict=True)
                panels.append(Bars.ranked([f"{column} = {cell}" for column, cell in cells], by_column[position]))
            self._cards.append(Card(self._title(found, position), self._caption(found, position), panels))
        self._examples += len(scales)

    def explanation(self, source: str, completeness: Completeness) -> Explanation:
        question, overall = self._question, None
        if len(self._columns) > 1 and self._examples > 1:
            bars = Bars.ranked(self._columns, np.asarray(self._sizes) / self._examples, signed=False)
            caption = f"The mean size of each attribution, over the first {self._examples:,} examples"
            overall = Card("What matters most", caption, [bars])
        steps = counted(question.steps, "step") if question.steps else f"{STEPS[0]} steps or more"
        method = "Gradients" if question.method == "gradient" else f"Integrated gradients, {steps}"
        path = self._model.path
        title = f"{(RunFolder(path.parent).holds_run() and path.parent.name) or path.name} on {source}"
        return Explanation(title, method, completeness.summary, completeness.advice, overall, self._cards)

    def _by_column(self, found: Attributions) -> tuple[list[str], Array]:
        """Names, and (n, columns): a table's one-hot features are summed back into their column."""
        stored, names, parts = self._model.preprocessing, [], []
        for name, values in found.by_input.items():
            kind = stored.inputs[name].kind
            if kind == "id":
                names.append(self._label(name))
                parts.append(values[:, None])
            elif name == DEFAULT_INPUT and stored.features:
                values = values.sum(axis=1) if kind == "sequence" else values  # a forecast's history
                names += stored.widths
                parts.append(np.add.reduceat(values, np.cumsum([0, *stored.widths.values()])[:-1], axis=1))
                if stored.summary:  # whose other inputs have a value for each target
                    others = sum(own for other, own in found.by_input.items() if other != name)
                    parts[-1][:, list(map(names.index, stored.summary.targets))] += others
            elif kind == "vector" and not stored.summary:
                names += [f"{'x' if name == DEFAULT_INPUT else name}[{index}]" for index in range(values.shape[1])]
                parts.append(values)
        return names, np.concatenate(parts, axis=1)

    def _cells(self, found: Attributions, position: int) -> Iterator[str]:
        """The example's value in each of `_by_column`'s columns."""
        stored = self._model.preprocessing
        for name, shape in self._model.network.inputs.items():
            if shape.kind == "id":
                yield stored.spelled(name, [int(_input(found, name, position))])[0]
            elif name == DEFAULT_INPUT and stored.features:
                vector, row = np.atleast_2d(_input(found, name, position))[-1], found.batch.examples.indices[position]
                yield from map(stored.column_values(vector, found.batch.origin, row).__getitem__, stored.widths)
            elif shape.kind == "vector" and not stored.summary:
                yield from map("{:.4g}".format, _input(found, name, position))

    def _spread_panels(self, found: Attributions, position: int, scale: float) -> Iterator[Panel]:
        """One for each input that is spread over steps or pixels."""
        stored = self._model.preprocessing
        inputs = {name: stored.inputs[name] for name in found.by_input}
        for name, shape in inputs.items():
            values, weights = _input(found, name, position), found.by_input[name][position] * scale
            label = self._label(name) if len(inputs) > 1 else ""
            if shape.kind == "image":
                yield HeatMap(label, "attribution", weights.sum(axis=0), values)
            elif shape.kind == "sequence":
                caption = f"{counted(len(values), 'step')} across, {counted(shape.features, 'feature')} down"
                yield HeatMap(label, caption, weights[: len(values)].T, None)
            elif shape.kind == "tokens":
                are_subwords = isinstance(encoder := stored.encoders[name], SubwordEncoder)
                written = None if are_subwords else (found.batch.tokens or {}).get(name)
                tokens = list(written[position]) if written else stored.spelled(name, values.tolist())
                is_spaced = not are_subwords and getattr(encoder, "tokens", "") != "char"
                yield Words(label, tokens, weights[: len(tokens)], " " * is_spaced)

    def _label(self, name: str) -> str:
        """A table's only text or id column is the input `data`, but is shown under its own name."""
        stored = self._model.preprocessing
        return (
            " + ".join(stored.encoders[name].columns) if stored.format == "table" and name in stored.encoders else name
        )

    def _title(self, found: Attributions, position: int) -> str:
        batch, targets, outputs = found.batch, self._targets, found.outputs[position]
        title = os.path.basename(batch.names[position]) if batch.names else f"Example {batch.first + position + 1}"
        if isinstance(origin := batch.origin, Forecasts) and origin.series.names:
            title += f", {origin.series.name(int(origin.series.of(origin.ends[batch.examples.indices[position]])))}"
        if targets.per_step and self._question.step is None:
            return title
        target = found.target[position]
        if targets.has_classes:
            guess = int(targets.class_indices(outputs))
            return f"{title}: {visible(targets.names[guess])} ({targets.probabilities(outputs)[guess]:.1%})"
        if targets.is_multi_label:
            return f"{title}: {self._output_name(target)} ({targets.probabilities(outputs)[target]:.1%})"
        return f"{title}: {self._output_name(target)} = {targets.numbers(outputs)[target]:.6g}"

    def _caption(self, found: Attributions, position: int) -> str:
        target, step = found.target[position], self._question.step
        scale = self._targets.scales[target]
        where = ""
        if self._targets.per_step:
            where = " over all steps" if step is None else " at the last step" if step == -1 else f" at step {step}"
        change, error = _figure(found.change[position] * scale, "+"), abs(found.delta[position] * scale)
        if self._model.loss.takes_raw_labels:  # its prediction may be a function of the output, as a count is
            where = f", raw output{where}"
        return (
            f"{self._output_name(target)}{where}: {change} from the baseline (completeness error {error_text(error)})"
        )

    def _output_name(self, target: int) -> str:
        name = visible(self._targets.output_names[target])
        if self._targets.has_classes:
            return f"Score for {name}"
        return name if self._model.preprocessing.target_names else f"output {name}"


def _input(found: Attributions, name: str, position: int) -> Array:
    examples = found.batch.examples
    return examples.inputs[name].padded(examples.indices[position : position + 1])[0]
