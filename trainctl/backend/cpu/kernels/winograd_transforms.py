"""The changes of basis in Winograd's F(4 × 4, 3 × 3), on a vector of channels at a time.

Along one axis, 6 inputs d and 3 weights g give the 4 outputs OUTPUTSᵀ · ((WEIGHTS · g) × (INPUTS · d)). The matrices
come from evaluating polynomials at five points and at infinity. Along both axes, each of the 36 products is a *plane*.
"""

from typing import Any

import numpy as np
from numba import types
from numpy.polynomial.polynomial import polyfromroots, polyvalfromroots

from trainctl.backend.jit.pointers import FLOAT, WORD, primitive
from trainctl.backend.jit.vectors import (
    VECTOR,
    WIDTH,
    emit_at_least,
    emit_fma,
    emit_load,
    emit_load_part,
    emit_store,
    emit_store_part,
    floats,
    vector,
)
from trainctl.core.arrays import Array

_POINTS = np.array([0, 0.75, -0.75, 1.5, -1.5])  # a quarter of the rounding error of the usual 0, ±1, ±2
_MIRRORED = 1, 3  # the next point is this one's negative, so the two share their even and odd sums
_OTHERS = [np.delete(_POINTS, index) for index in range(len(_POINTS))]
_ints, _int = types.CPointer(types.int64), types.int64


def _powers(count: int) -> Array:
    return np.vstack([np.vander(_POINTS, count, increasing=True), np.eye(count)[-1]])


INPUTS = np.array([*(np.append(polyfromroots(roots), 0) for roots in _OTHERS), polyfromroots(_POINTS)])  # (6, 6)
WEIGHTS = _powers(3) / np.array([*map(polyvalfromroots, _POINTS, _OTHERS), 1])[:, None]  # (6, 3)
OUTPUTS = _powers(4)  # (6, 4)


def _weighted(builder: Any, factors: Array, values: list[Any]) -> Any:
    """Σ factor · value, without the products by 0 and 1."""
    total = None
    for factor, value in sorted(zip(factors.tolist(), values, strict=True), key=lambda term: term[0] != 1):
        constant = VECTOR([factor] * WIDTH)
        if factor == 1:
            total = value if total is None else builder.fadd(total, value)
        elif factor:
            total = builder.fmul(constant, value) if total is None else emit_fma(builder, constant, value, total)
    return total


def _evaluate(builder: Any, matrix: Array, values: list[Any]) -> list[Any]:
    """matrix · values."""
    results = [_weighted(builder, matrix[0], values)]
    for row in matrix[_MIRRORED,]:
        mirror = matrix[len(results) + 1]
        even, odd = (row + mirror) / 2, (row - mirror) / 2
        scale = odd[np.flatnonzero(odd)[-1]]
        parts = [_weighted(builder, even, values), _weighted(builder, odd / scale, values)]
        results += [_weighted(builder, np.array([1, sign * scale]), parts) for sign in (1, -1)]
    return [*results, _weighted(builder, matrix[-1], values)]


def _interpolate(builder: Any, matrix: Array, values: list[Any]) -> list[Any]:
    """matrixᵀ · values."""
    folded, values = matrix.copy(), list(values)
    for at in _MIRRORED:
        folded[at : at + 2] = (matrix[at] + matrix[at + 1]) / 2, (matrix[at] - matrix[at + 1]) / 2
        values[at : at + 2] = builder.fadd(*values[at : at + 2]), builder.fsub(*values[at : at + 2])
    return [_weighted(builder, column, values) for column in folded.T]


def _place(builder: Any, table: Any, index: int, offset: Any) -> Any:
    start = builder.inttoptr(builder.load(builder.gep(table, [WORD(index)])), FLOAT.as_pointer())
    return builder.gep(start, [offset])


def _plane(builder: Any, planes: Any, stride: Any, index: int) -> Any:
    return builder.gep(planes, [builder.mul(stride, WORD(index))])


def to_planes(matrix: Array) -> Any:
    """planes = matrix · square · matrixᵀ. `table` has the address of each of the square's pixels, line by line.

    The vector starts `offset` floats into each pixel, and has zeros after `count` of them.
    """
    side = matrix.shape[1]

    @primitive(types.void, floats, _int, _ints, _int, _int)
    def transform(builder: Any, planes: Any, stride: Any, table: Any, offset: Any, count: Any) -> None:
        def emit(load: Any) -> None:
            lines = [
                _evaluate(builder, matrix, [load(_place(builder, table, i * side + j, offset)) for j in range(side)])
                for i in range(side)
            ]
            for j, column in enumerate(zip(*lines, strict=True)):
                for i, value in enumerate(_evaluate(builder, matrix, list(column))):
                    emit_store(builder, _plane(builder, planes, stride, 6 * i + j), value)

        with builder.if_else(builder.icmp_signed(">=", count, WORD(WIDTH)), likely=True) as (whole, part):
            with whole:
                emit(lambda place: emit_load(builder, place))
            with part:
                emit(lambda place: emit_load_part(builder, place, count))

    return transform


def from_planes(matrix: Array, adds: bool) -> Any:
    """square = max(floor, bias + matrixᵀ · planes · matrix), or is added to. The rest is as in `to_planes`."""
    side = matrix.shape[1]

    @primitive(types.void, _ints, _int, _int, floats, _int, vector, vector)
    def transform(builder: Any, table: Any, offset: Any, count: Any, planes: Any, stride: Any, *rest: Any) -> None:
        bias, floor = rest

        def emit(load: Any, store: Any) -> None:
            places = ([_plane(builder, planes, stride, 6 * i + j) for i in range(6)] for j in range(6))
            columns = [_interpolate(builder, matrix, [emit_load(builder, at) for at in column]) for column in places]
            for i, line in enumerate(zip(*columns, strict=True)):
                for j, value in enumerate(_interpolate(builder, matrix, list(line))):
                    place = _place(builder, table, i * side + j, offset)
                    store(place, emit_at_least(builder, builder.fadd(value, load(place) if adds else bias), floor))

        with builder.if_else(builder.icmp_signed(">=", count, WORD(WIDTH)), likely=True) as (whole, part):
            with whole:
                emit(lambda place: emit_load(builder, place), lambda place, value: emit_store(builder, place, value))
            with part:
                emit(
                    lambda place: emit_load_part(builder, place, count),
                    lambda place, value: emit_store_part(builder, place, value, count),
                )

    return transform
