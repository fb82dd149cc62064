"""Class names: finding them in the training data, and holding other splits to them."""

import logging
from collections import Counter
from collections.abc import Callable, Sequence

import numpy as np

from trainctl.core.errors import DataError
from trainctl.core.examples import NO_TARGET, Array
from trainctl.core.wording import counted, listed, quoted, suggestion
from trainctl.data.layout import Layout
from trainctl.data.raw import Coded, Raw, Values
from trainctl.data.spelling import respellings, sorted_names, tidy

MOST_UNSEEN = 0.05
log = logging.getLogger("trainctl")


def renamer(label_map: dict[str, str]) -> Callable[[str], str]:
    renames = {tidy(old): tidy(new) for old, new in label_map.items()}
    return lambda label: renames.get(name := tidy(label), name)


def settle_spellings(raw: Raw, label_map: dict[str, str]) -> dict[str, str]:
    """`label_map`, extended to take a rarer spelling of a training label, such as YES for yes, to the usual one."""
    if not isinstance(raw.labels, Coded):
        return label_map
    labels = raw.labels.renamed(tidy)
    pinned = {tidy(old) for old in label_map}
    if unused := sorted(pinned - set(labels.names)):
        log.info(
            "%s has no label %s, which label_map renames.%s",
            raw.origin.path,
            listed(unused),
            suggestion(unused[0], labels.names),
        )
    merges = respellings(labels.names, labels.counts().tolist())
    merges = {rare: usual for rare, usual in merges.items() if rare not in pinned}
    if merges:
        rare, usual = next(iter(merges.items()))
        log.warning(
            "%s: the label %s is read as %s%s. To keep them apart, set label_map: {%s: %s}.",
            raw.origin[labels.first_example_with(labels.names.index(rare))],
            *(quoted(rare), quoted(usual), f", and {len(merges) - 1} more likewise" * (len(merges) > 1)),
            *(quoted(rare), quoted(rare)),
        )
    rename = renamer(label_map)
    return label_map | {rare: rename(usual) for rare, usual in merges.items()}


def example_classes(labels: Values | None, layout: Layout) -> Array | None:
    """A number for each example's class; None unless an example has one class."""
    if labels is None or layout.targets != "classes" or layout.per_step:
        return None
    return labels.renamed(renamer(layout.label_map)).codes if isinstance(labels, Coded) else labels.values


def warn_of_lost_classes(raw: Raw, layout: Layout, kept: int, key: str) -> None:
    if isinstance(raw.labels, Coded):
        labels = raw.labels.renamed(renamer(layout.label_map))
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


def fit_classes(labels: Coded, training: Array, layout: Layout, path: str) -> list[str]:
    labels = labels.renamed(renamer(layout.label_map))
    names = sorted_names({labels.names[code] for code in np.flatnonzero(labels.counts(training))} - {""})
    if not names:
        raise DataError(f"{path}: no training example has a label.")
    if layout.sigmoid and len(names) != 2:
        raise DataError(
            f"{path}: sigmoid_cross_entropy needs two classes, and training has {len(names):,}: {listed(names)}. "
            "Use softmax_cross_entropy, or join classes with `label_map`."
        )
    if len(names) == 1:
        log.warning("%s: every training example has the same label, %s.", path, quoted(names[0]))
    elif len(names) > max(20, len(training) / 2) and not layout.per_step:
        advice = "If the target is a quantity, use `loss: mse`."
        if layout.format == "lines":
            advice += " A line starts with its label and white space; for other files, use `source: table`."
        found = f"{counted(len(names), 'class', 'classes')} in {counted(len(training), 'training example')}"
        log.warning("%s has %s, such as %s. %s", path, found, quoted(names[0]), advice)
    return names


def report_unseen(unseen: Counter[str], total: int, classes: Sequence[str], first_place: str) -> None:
    count = unseen.total()
    names = [name for name, _ in unseen.most_common()]
    found = f"{count:,} of {total:,} labels ({count / total:.1%}) are not in the training data: {listed(names)}"
    if count > MOST_UNSEEN * total:
        raise DataError(
            f"{first_place}: {found}. Training has {listed(classes, 20)}.{suggestion(names[0], classes)} "
            "Mend the file, or rename labels with `label_map: {OLD: NEW}`."
        )
    log.warning("%s: %s. They are left out of the loss and count as wrong.", first_place, found)
