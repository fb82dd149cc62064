"""Labels that are names: a class for each example or step, or a set of labels for each example."""

import functools
import logging
from collections.abc import Sequence
from typing import Annotated, Any, Self

import msgspec
import numpy as np
from msgspec.structs import replace

from trainctl.core.arrays import Array
from trainctl.core.errors import DataError
from trainctl.core.examples import NO_TARGET, UNSEEN_CLASS, Column
from trainctl.core.shapes import Shape
from trainctl.core.wording import counted, listed, quoted, suggestion
from trainctl.data import limits
from trainctl.data.batch import Origin, Padded, Strings
from trainctl.data.encoders.base import Encoder, Fitting, Remarks, require_sound
from trainctl.data.encoders.category import Places, names_in
from trainctl.data.encoders.indices import class_array, tell_of_unlabelled
from trainctl.data.needs import OutputNeeds
from trainctl.data.settings import DataSettings
from trainctl.data.sources.base import Source
from trainctl.data.spelling import NESTED, loose, respellings, sorted_names, tidy

NO_LABEL = "\1"  # a table's cell that is missing; an empty one may be a class, by `label_map`
MOST_UNSEEN = 0.05
log = logging.getLogger("trainctl")


class ClassEncoder(Encoder, frozen=True, kw_only=True, tag="classes"):
    classes: list[str] = []
    label_map: dict[str, str] = {}
    separator: Annotated[str, msgspec.Meta(min_length=1)] | None = None  # between the labels of a set
    sigmoid: bool = False
    per_step: bool = False
    keeps_digits: bool = False  # training had strings such as "250" and "250.0", which stay apart

    def __post_init__(self) -> None:
        require_sound(not self.sigmoid or bool(self.separator) or len(self.classes) in (0, 2), "classes")

    @classmethod
    def of(cls, column: str, settings: DataSettings, needs: OutputNeeds) -> Self:
        label_map, sigmoid = {**(settings.label_map or {}), **needs.label_map}, needs.multi_label
        separator = settings.label_separator if sigmoid else None
        return cls(column=column, label_map=label_map, separator=separator, sigmoid=sigmoid)

    @property
    def width(self) -> int:
        return 1 if self.sigmoid and not self.separator else len(self.classes)

    def read(self, cells: Any, origin: Origin, source: Source) -> Strings:
        if isinstance(cells, Padded):
            return self._from_array(cells, origin)
        names = (
            cells if isinstance(cells, Strings) else names_in(cells, self.column, origin, source, bool(self.separator))
        )
        if source.request.reading.format != "table":
            return names.renamed(self._tidy)
        gaps = [
            name for name in names.names if source.missing.among_words(name) and self._tidy(name) not in self._renames
        ]
        if spelled := [name.strip() for name in gaps if name.strip()]:
            source.tell(
                f"{origin.path}, column {quoted(self.column)}: {quoted(spelled[0])}, which `missing_values` lists, is "
                f"no class. To make it one, set label_map: {{{quoted(spelled[0])}: {quoted(spelled[0])}}}."
            )
        return names.renamed(lambda name: NO_LABEL if name in gaps else self._tidy(name))

    def _from_array(self, cells: Padded, origin: Origin) -> Strings:
        labels, lengths = class_array(cells, self.column, self.per_step, bool(self.label_map), origin)
        if self.per_step:
            lengths = np.full(len(labels), labels.shape[1], np.int64) if lengths is None else lengths
            labels = labels[np.arange(labels.shape[1]) < lengths[:, None]]
        distinct, codes = np.unique(labels, return_inverse=True)
        try:
            if labels.dtype.kind == "U":
                distinct.tobytes().decode("utf-32")  # NumPy itself lets anything pass for a character
            names = [name.decode() if isinstance(name, bytes) else str(name) for name in distinct.tolist()]
        except UnicodeError:
            raise DataError(f"{origin.path}: {self.column!r} contains text that is not valid Unicode.") from None
        no_target = str(NO_TARGET) if labels.dtype.kind == "i" and str(NO_TARGET) not in self.label_map else ""
        names = ["" if name == no_target else name for name in names]
        return Strings(names, codes.astype(np.int32), lengths).renamed(self._tidy)

    def _tidy(self, name: str) -> str:
        return tidy(name, self.keeps_digits)

    @functools.cached_property
    def _renames(self) -> dict[str, str]:
        return {NO_LABEL: ""} | {self._tidy(old): self._tidy(new) for old, new in self.label_map.items()}

    def _single(self, values: Strings) -> Strings:
        """With a separator, each example's labels are the parts of its cell."""
        if not self.separator:
            return values
        parts = values.split(
            lambda cell: [*filter(str.strip, cell.split(NESTED if cell.startswith(NESTED) else self.separator))]
        )
        return parts.renamed(self._tidy)

    def named(self, values: Strings) -> Strings:
        """By class, after `label_map`. "" is none."""
        return self._single(values).renamed(lambda name: self._renames.get(name, name))

    def with_spellings(self, values: Strings, origin: Origin, known: Sequence[str]) -> Self:
        """With a `label_map` that also takes a slip, such as YES for yes, to the usual or the `known` spelling."""
        labels, pinned = self._single(values), self._renames
        if unused := sorted(pinned.keys() - {NO_LABEL, *labels.names}):
            hint = suggestion(unused[0], labels.names)
            log.info("%s has no label %s, which label_map renames.%s", origin.path, listed(unused), hint)
        slips, unclear = respellings(labels.names, labels.counts().tolist())
        usual = {loose(name): name for name in known}
        slips |= {name: usual[loose(name)] for name in labels.names if loose(name) in usual}
        slips = {rare: name for rare, name in slips.items() if rare not in pinned and rare not in known}
        for rare, name in (slips | unclear).items():
            where = f"{origin[labels.first_example_with(labels.names.index(rare))]}: the label {quoted(rare)}"
            apart = f"label_map: {{{quoted(rare)}: {quoted(rare)}}}"
            if rare in slips:
                log.info("%s is read as %s. To keep them apart, set %s.", where, quoted(slips[rare]), apart)
            elif not {rare, name} & {*pinned, *known}:
                raise DataError(
                    f"{where} differs from {quoted(name)} only in case, and both are common. Keep them apart with "
                    f"{apart}, or merge them with label_map: {{{quoted(rare)}: {quoted(name)}}}."
                )
        return replace(self, label_map=self.label_map | {rare: pinned.get(name, name) for rare, name in slips.items()})

    def classes_in(self, values: Strings, rows: Array | None = None) -> list[str]:
        labels = self.named(values)
        return sorted_names({labels.names[code] for code in np.flatnonzero(labels.counts(rows))} - {""})

    def fit(self, values: Strings, fitting: Fitting) -> Self:
        names, path, examples = self.classes_in(values, fitting.rows), fitting.source.path, len(fitting.rows)
        if not names:
            raise DataError(f"{path}: no training example has a label.")
        if self.separator and not 2 <= len(names) <= limits.CLASSES:
            raise DataError(
                f"{path}: sets of labels need from 2 to {limits.CLASSES:,} labels, but there are {len(names):,}."
            )
        if self.sigmoid and not self.separator and len(names) != 2:
            raise DataError(
                f"{path}: sigmoid_cross_entropy needs two classes, but the training data has {len(names):,}: "
                f"{listed(names)}. Use softmax_cross_entropy, merge classes with `label_map`, or split sets of labels "
                "with `label_separator`."
            )
        if len(names) == 1:
            log.warning("%s: every training example has the same label, %s.", path, quoted(names[0]))
        elif len(names) > max(20, examples / 2) and not self.per_step:
            advice = "To predict a number, use `loss: mse`."
            if fitting.settings.format == "lines":
                advice += " A line starts with its label and white space; for other files, use `source: table`."
            found = f"{counted(len(names), 'class', 'classes')} in {counted(examples, 'training example')}"
            log.warning("%s has %s, such as %s. %s", path, found, quoted(names[0]), advice)
        return replace(self, classes=names)

    @functools.cached_property
    def _numbers(self) -> Places:
        return Places(self.classes, UNSEEN_CLASS)

    def transform(self, values: Strings, origin: Origin, remarks: Remarks) -> Column:
        labels = self.named(values)
        numbers = labels.look_up(lambda name: self._numbers[name] if name else NO_TARGET)
        remarks.add(self.column, "labelled", np.count_nonzero(numbers != NO_TARGET))
        if len(unseen := labels.codes[numbers == UNSEEN_CLASS]):
            where = origin[labels.first_example_with(unseen[0])]
            names = [labels.names[code] for code in np.unique(unseen)]
            remarks.add(self.column, "unseen", len(unseen), functools.partial(self._of_unseen, where, names, remarks))
        if not self.separator or labels.lengths is None:
            return labels.as_column(numbers)
        shape = len(labels), len(self.classes)
        limits.check_fits(shape[0] * shape[1], f"{origin.path}: its sets of labels", "Merge labels with `label_map`.")
        flags = np.zeros(shape, np.uint8)
        flags[np.repeat(np.arange(shape[0]), labels.lengths)[numbers >= 0], numbers[numbers >= 0]] = 1
        return Column(flags, Shape("vector", shape[1:]))

    def count_unlabelled(self, values: Strings, mark: str, origin: Origin, remarks: Remarks) -> None:
        unlabelled = values.look_up(lambda name: not self._renames.get(name, name))
        tell_of_unlabelled(unlabelled.astype(bool), mark, origin, remarks)

    def _of_unseen(self, where: str, names: list[str], remarks: Remarks, count: int) -> str:
        total = remarks.counts[self.column, "labelled"]
        share = f"{count:,} of {total:,} labels ({count / total:.1%})"
        found = f"{where}: {share} are not in the training data: {listed(names)}"
        if count > MOST_UNSEEN * total:
            raise DataError(
                f"{found}. The training labels are {listed(self.classes, 20)}.{suggestion(names[0], self.classes)} "
                "Fix the file, or rename labels with `label_map: {OLD: NEW}`."
            )
        return f"{found}. They are {'left out' if self.separator else 'left out of the loss and count as wrong'}."
