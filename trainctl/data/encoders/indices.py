"""Labels that are bare class indices, as arrays have them."""

from typing import Any, Self

import numpy as np
from msgspec.structs import replace

from trainctl.core.arrays import Array
from trainctl.core.errors import DataError
from trainctl.core.examples import NO_TARGET, Column
from trainctl.core.settings.base import Count
from trainctl.core.shapes import Shape
from trainctl.core.wording import counted, quoted
from trainctl.data.batch import Origin, Padded, Strings
from trainctl.data.encoders.base import Encoder, Fitting, Remarks, require_sound
from trainctl.data.encoders.checks import as_indices, checked_lengths, native, refuse
from trainctl.data.sources.base import Source

NAME_THE_CLASSES = 'If -1 is a class, name the classes, as in label_map: {-1: "no", 1: "yes"}.'


class IndexEncoder(Encoder, frozen=True, kw_only=True, tag="indices"):
    width: Count = 1
    classes: list[str] | None = None  # a named data set gives its indices names
    label_map: dict[str, str] = {}
    sigmoid: bool = False
    per_step: bool = False

    def __post_init__(self) -> None:
        require_sound(self.are_indices(self.label_map), "labels")
        require_sound(self.classes is None or len(self.classes) == self.width, "classes")

    @staticmethod
    def are_indices(label_map: dict[str, str]) -> bool:
        return all(label.removeprefix("-").isdecimal() for label in label_map.values())

    def read(self, cells: Any, origin: Origin, source: Source) -> Column:
        if isinstance(cells, Strings):  # the folders of images
            if odd := [name for name in cells.names if not (name.isdecimal() and len(name) < 10)]:
                raise DataError(
                    f"{origin.path}: the classes are indices, so name the folders 0, 1..., not {quoted(odd[0])}."
                )
            cells = Padded(cells.look_up(int))
        labels, lengths = class_array(cells, self.column, self.per_step, bool(self.label_map), origin)
        if labels.dtype.kind in "US":
            raise DataError(f"{origin.path}: {self.column!r} contains text, but the training data had class indices.")
        if self.label_map:
            distinct, places = np.unique(labels, return_inverse=True)
            renamed = np.array([float(self.label_map.get(str(label), label)) for label in distinct.tolist()])
            problem = f"after `label_map`, {self.column!r} must contain class indices"
            labels = as_indices(renamed[places].reshape(labels.shape), lengths, NO_TARGET, problem, origin)
        if self.sigmoid:
            refuse(
                labels, lengths, lambda part: part > 1, f"sigmoid_cross_entropy needs 0 or 1 in {self.column!r}", origin
            )
        shape = Shape("tokens", labels.shape[1:], lengths is not None) if self.per_step else Shape("id", ())
        return Column.from_padded(labels, shape, lengths)

    def fit(self, values: Column, fitting: Fitting) -> Self:
        """The range is that of the whole file, whatever its `limit`."""
        labels = real_labels(values)
        low, high = int(labels.min()), int(labels.max())
        if high == NO_TARGET:
            raise DataError(f"{fitting.source.path}: {self.column!r} has only -1, which means unlabelled.")
        if (low, high) == (NO_TARGET, 1) and labels.all() and str(NO_TARGET) not in self.label_map:
            raise DataError(
                f"{fitting.source.path}: {self.column!r} has only -1, which means unlabelled, and 1. {NAME_THE_CLASSES}"
            )
        return replace(self, width=1 if self.sigmoid else max(high + 1, self.width))

    def transform(self, values: Column, origin: Origin, remarks: Remarks) -> Column:
        tell_of_unlabelled(real_labels(values) == NO_TARGET, "-1", origin, remarks)
        return values


def class_array(
    cells: Padded, name: str, per_step: bool, is_mapped: bool, origin: Origin
) -> tuple[Array, Array | None]:
    """(N) or (N, T), of text or integers; and the steps' lengths, if any."""
    labels, lengths = native(cells.values), None
    if not per_step and labels.size == len(labels):
        labels = labels.reshape(-1)
    if labels.ndim != 1 + per_step:
        raise DataError(
            f"{origin.path}: {name!r} has the shape {labels.shape}, but needs one class index per "
            f"{'step' if per_step else 'example'}. If it is one-hot, save {name}.argmax(-1)."
        )
    if per_step and cells.lengths is not None:
        lengths = checked_lengths(cells.lengths, labels.shape[1], origin)
    if labels.dtype.kind not in "US":
        problem = f"this loss needs class indices in {name!r} (-1 for none)"
        labels = as_indices(labels, lengths, -(2**31) if is_mapped else NO_TARGET, problem, origin)
    return labels, lengths


def real_labels(labels: Column) -> Array:
    """Without their padding."""
    if labels.lengths is None or labels.starts is None or len(labels.values) == labels.lengths.sum():
        return labels.values
    moves = np.repeat(labels.starts - (np.cumsum(labels.lengths) - labels.lengths), labels.lengths)
    return labels.values[moves + np.arange(len(moves))]


def tell_of_unlabelled(unlabelled: Array, mark: str, origin: Origin, remarks: Remarks) -> None:
    def message(count: int) -> str:
        found = f"{count:,} of {counted(remarks.counts['', 'labels'], 'label')} are {mark}"
        advice = f" {NAME_THE_CLASSES}" if mark == "-1" else ""
        return f"{origin.path}: {found}, which means unlabelled, so they are ignored.{advice}"

    remarks.add("", "labels", unlabelled.size)
    remarks.add("", "unlabelled", np.count_nonzero(unlabelled), message)
