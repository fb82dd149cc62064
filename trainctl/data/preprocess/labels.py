"""Class names: finding them in the training data, and holding other splits to them."""

import logging
from collections import Counter
from collections.abc import Callable, Collection

import numpy as np

from trainctl.core.arrays import Array
from trainctl.core.errors import DataError
from trainctl.core.examples import NO_TARGET, UNSEEN_CLASS, Column
from trainctl.core.shapes import Shape
from trainctl.core.wording import counted, listed, quoted, suggestion
from trainctl.data import limits
from trainctl.data.layout import Layout
from trainctl.data.raw import Coded, Origin, Raw, Values
from trainctl.data.spelling import NESTED, loose, respellings, sorted_names, tidy

MOST_UNSEEN = 0.05
log = logging.getLogger("trainctl")


def renamer(label_map: dict[str, str]) -> Callable[[str], str]:
    renames = {tidy(old): tidy(new) for old, new in label_map.items()}
    return lambda label: renames.get(name := tidy(label), name)


def single_labels(labels: Coded, layout: Layout) -> Coded:
    """With a `label_separator`, each example's labels are the parts of its cell."""
    if not (separator := layout.label_separator):
        return labels
    sets = [name.split(NESTED if name.startswith(NESTED) else separator) for name in labels.names]
    parts = Coded.of_sequences([[part for part in found if part.strip()] for found in sets])
    assert parts.lengths is not None
    lengths, ends = parts.lengths[labels.codes], np.cumsum(parts.lengths)[labels.codes]
    shifts = np.repeat(ends - np.cumsum(lengths), lengths)  # from a label's place in the result to that in `parts`
    return Coded(parts.names, parts.codes[np.arange(len(shifts)) + shifts], lengths)


def real_labels(labels: Column) -> Array:
    """Class indices, without their padding."""
    if labels.lengths is None or len(labels.values) == labels.lengths.sum():
        return labels.values
    padded = labels.values.reshape(len(labels), -1)
    return padded[np.arange(padded.shape[1]) < labels.lengths[:, None]]


def settle_spellings(raw: Raw, layout: Layout, usual_names: Collection[str]) -> dict[str, str]:
    """`label_map`, extended to take a rarer spelling of a training label, such as YES for yes, to the usual one."""
    label_map = layout.label_map
    if not isinstance(raw.labels, Coded):
        return label_map
    labels = single_labels(raw.labels, layout).renamed(tidy)
    pinned = {tidy(old) for old in label_map}
    if unused := sorted(pinned - set(labels.names)):
        log.info(
            "%s has no label %s, which label_map renames.%s",
            raw.origin.path,
            listed(unused),
            suggestion(unused[0], labels.names),
        )
    merges = respellings(labels.names, labels.counts().tolist())
    known = {loose(name): name for name in usual_names}
    merges |= {name: known[loose(name)] for name in labels.names if loose(name) in known}
    merges = {rare: usual for rare, usual in merges.items() if rare not in pinned and rare not in usual_names}
    if merges:
        rare, usual = next(iter(merges.items()))
        log.warning(
            "%s: the label %s is read as %s%s. To keep them apart, set label_map: {%s: %s}.",
            raw.origin[labels.first_example_with(labels.names.index(rare))],
            *(quoted(rare), quoted(usual), f", and {len(merges) - 1} more like it" if len(merges) > 1 else ""),
            *(quoted(rare), quoted(rare)),
        )
    rename = renamer(label_map)
    return label_map | {rare: rename(usual) for rare, usual in merges.items()}


def example_classes(labels: Values | None, layout: Layout) -> Array | None:
    """A number for each example's class; None unless an example has one class."""
    if labels is None or layout.targets != "classes" or layout.per_step or layout.label_separator:
        return None
    return labels.renamed(renamer(layout.label_map)).codes if isinstance(labels, Coded) else labels.values


def warn_of_lost_classes(raw: Raw, layout: Layout, kept: int, key: str) -> None:
    if isinstance(raw.labels, Coded):
        labels = single_labels(raw.labels, layout).renamed(renamer(layout.label_map))
        gone = (labels.counts() > 0) & (labels.part(0, kept).counts() == 0)
        lost = sorted_names({labels.names[code] for code in np.flatnonzero(gone)} - {""})
    elif (classes := example_classes(raw.labels, layout)) is not None:
        lost = [str(label) for label in sorted(set(classes.tolist()) - {NO_TARGET, *classes[:kept].tolist()})]
    else:
        return
    if lost:
        log.warning(
            "`%s: %d` keeps the first examples of %s, and so loses %s: %s.",
            *(key, kept, raw.origin.path, counted(len(lost), "class", "classes"), listed(lost)),
        )


def fit_classes(labels: Coded, training: Array, layout: Layout) -> list[str]:
    labels = single_labels(labels, layout).renamed(renamer(layout.label_map))
    return sorted_names({labels.names[code] for code in np.flatnonzero(labels.counts(training))} - {""})


def check_classes(names: list[str], examples: int, layout: Layout, path: str) -> None:
    if not names:
        raise DataError(f"{path}: no training example has a label.")
    if layout.label_separator and not 2 <= len(names) <= limits.CLASSES:
        raise DataError(
            f"{path}: sets of labels need from 2 to {limits.CLASSES:,} labels, but there are {len(names):,}."
        )
    if layout.sigmoid and not layout.label_separator and len(names) != 2:
        raise DataError(
            f"{path}: sigmoid_cross_entropy needs two classes, but the training data has {len(names):,}: "
            f"{listed(names)}. Use softmax_cross_entropy, merge classes with `label_map`, or split sets of labels "
            "with `label_separator`."
        )
    if len(names) == 1:
        log.warning("%s: every training example has the same label, %s.", path, quoted(names[0]))
    elif len(names) > max(20, examples / 2) and not layout.per_step:
        advice = "To predict a number, use `loss: mse`."
        if layout.format == "lines":
            advice += " A line starts with its label and white space; for other files, use `source: table`."
        found = f"{counted(len(names), 'class', 'classes')} in {counted(examples, 'training example')}"
        log.warning("%s has %s, such as %s. %s", path, found, quoted(names[0]), advice)


class ClassEncoder:
    """Numbers one file's labels, block by block. `report` then tells of those that training lacks."""

    def __init__(self, classes: list[str], layout: Layout) -> None:
        self._classes, self._layout = classes, layout
        self._numbers = {name: number for number, name in enumerate(classes)} | {"": NO_TARGET}
        for truth in {"true", "false"}.intersection(lowered := [name.lower() for name in classes]):
            spellings = (truth, truth.title(), truth.upper())  # as JSON, pandas and Excel write the same cell
            self._numbers = dict.fromkeys(spellings, lowered.index(truth)) | self._numbers
        self._unseen, self._first_unseen, self._total = Counter[str](), "", 0

    def encode(self, labels: Coded, origin: Origin) -> Column:
        labels = single_labels(labels, self._layout).renamed(renamer(self._layout.label_map))
        numbers = labels.look_up(lambda name: self._numbers.get(name, UNSEEN_CLASS))
        self._total += int((numbers != NO_TARGET).sum())
        if len(unseen := labels.codes[numbers == UNSEEN_CLASS]):
            self._first_unseen = self._first_unseen or origin[labels.first_example_with(unseen[0])]
            self._unseen.update(labels.names[code] for code in unseen.tolist())
        if labels.lengths is None:
            return Column(numbers, Shape("id", ()))
        if not self._layout.label_separator:
            return labels.as_column(numbers, Shape("tokens", (int(labels.lengths.max()),), ragged=True))
        shape = len(labels), len(self._classes)
        limits.check_fits(shape[0] * shape[1], f"{origin.path}: its sets of labels", "Merge labels with `label_map`.")
        flags = np.zeros(shape, np.uint8)
        flags[np.repeat(np.arange(shape[0]), labels.lengths)[numbers >= 0], numbers[numbers >= 0]] = 1
        return Column(flags, Shape("vector", shape[1:]))

    def report(self) -> None:
        if not (count := self._unseen.total()):
            return
        names, classes, total = [name for name, _ in self._unseen.most_common()], self._classes, self._total
        found = f"{count:,} of {total:,} labels ({count / total:.1%}) are not in the training data: {listed(names)}"
        if count > MOST_UNSEEN * total:
            raise DataError(
                f"{self._first_unseen}: {found}. The training labels are "
                f"{listed(classes, 20)}.{suggestion(names[0], classes)} Fix the file, or rename labels with "
                "`label_map: {OLD: NEW}`."
            )
        fate = "left out" if self._layout.label_separator else "left out of the loss and count as wrong"
        log.warning("%s: %s. They are %s.", self._first_unseen, found, fate)
