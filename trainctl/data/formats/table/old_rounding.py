"""Runs of format 1 rounded numbers of over 15 digits in their last place, and their data's digest depends on that."""

import numpy as np
import pyarrow.compute as pc

from trainctl.core.arrays import Array
from trainctl.data.formats.table.cells import Cells, from_texts, select, to_numpy

_PARTS = r"^ ?[-+]?(?P<whole>\d*)(?P<mark>[.,]?)(?P<decimals>\d*)(?:[eE]\+?(?P<exponent>-?\d\d?))?$"


def round_as_format_1(cells: Cells, values: Array) -> None:
    """In place. `values` are the cells' plain numbers."""
    found = pc.extract_regex(cells, _PARTS)
    rows = np.flatnonzero(to_numpy(found.is_valid(), np.uint8) & ~np.isnan(values))
    whole, mark, decimals, exponent = select(found, rows).flatten()
    text = pc.binary_join_element_wise(whole, pc.replace_substring_regex(mark, ".", "0"), decimals, from_texts([""])[0])
    total = np.zeros(len(rows))
    for start in range(0, 32, 8):  # eight digits at a time, with a 0 in the mark's place
        total = total * 1e8 + to_numpy(
            pc.utf8_slice_codeunits(pc.utf8_lpad(text, 32, "0"), start, start + 8), np.float64
        )
    scale = 10.0 ** to_numpy(pc.utf8_length(decimals), np.int64)
    total = (total - np.rint(total / (10 * scale)) * scale * (9 * to_numpy(pc.utf8_length(mark), np.int64))) / scale
    power = to_numpy(pc.utf8_lpad(exponent, 1, "0"), np.int64)
    total = np.where(power < 0, total / 10.0 ** np.abs(power), total * 10.0 ** np.abs(power))
    lengths = to_numpy(pc.utf8_length(text), np.int64)
    has_exponent = to_numpy(pc.utf8_length(exponent), np.int64) > 0
    was_rounded = (lengths <= 32) & (~has_exponent | (has_exponent.sum() > 16))  # a few exponents were read exactly
    values[rows[was_rounded]] = np.copysign(total, values[rows])[was_rounded]
