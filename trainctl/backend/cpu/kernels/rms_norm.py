"""Dividing each row, or each query and key of attention, by its root mean square, whose inverse `inverses` keeps."""

import math

from trainctl.backend.jit.pointers import Floats, address, given, inline
from trainctl.backend.jit.vectors import WIDTH, copy, fma, lane_sum, load, splat, store


@inline
def _normalise(y: Floats, x: Floats, inverses: Floats, weight: Floats, rows: int, width: int, epsilon: float) -> None:
    for row in range(rows):
        values, squares = x + row * width, splat(0.0)
        for j in range(0, width, WIDTH):
            value = load(values + j, width - j)
            squares = fma(value, value, squares)
        inverses[row] = 1 / math.sqrt(lane_sum(squares) / width + epsilon)
        inverse = splat(inverses[row])
        for j in range(0, width, WIDTH):
            left = width - j
            store(y + (row * width + j), load(values + j, left) * inverse * load(weight + j, left), left)


@inline
def _back(
    dx: Floats, dy: Floats, x: Floats, inverses: Floats, weight: Floats, rows: int, width: int, dw: Floats
) -> None:
    """dx may be dy, and `dw` null."""
    for row in range(rows):
        values, gradients = x + row * width, dy + row * width
        inverse, aligned = splat(inverses[row]), splat(0.0)
        for j in range(0, width, WIDTH):
            left = width - j
            product = load(values + j, left) * inverse * load(gradients + j, left)
            if given(dw):
                store(dw + j, load(dw + j, left) + product, left)
            aligned = fma(product, load(weight + j, left), aligned)
        aligned = splat(lane_sum(aligned) / width) * inverse
        for j in range(0, width, WIDTH):
            left = width - j
            gradient = load(gradients + j, left) * load(weight + j, left)
            store(dx + (row * width + j), (gradient - load(values + j, left) * aligned) * inverse, left)


def forward(y: Floats, x: Floats, inverses: Floats, weight: Floats, rows: int, width: int, epsilon: float) -> None:
    _normalise(y, x, inverses, weight, rows, width, epsilon)


def backward(
    dx: Floats, dy: Floats, x: Floats, inverses: Floats, weight: Floats, rows: int, width: int, dw: Floats
) -> None:
    _back(dx, dy, x, inverses, weight, rows, width, dw)


def forward_heads(
    y: Floats,
    x: Floats,
    inverses: Floats,
    q_weight: Floats,
    k_weight: Floats,
    rows: int,
    heads: int,
    kv_heads: int,
    size: int,
    epsilon: float,
) -> None:
    """A row stacks queries, keys and values."""
    for row in range(rows):
        q, kept = row * (heads + 2 * kv_heads) * size, inverses + row * (heads + kv_heads)
        k, v = q + heads * size, q + (heads + kv_heads) * size
        _normalise(y + q, x + q, kept, q_weight, heads, size, epsilon)
        _normalise(y + k, x + k, kept + heads, k_weight, kv_heads, size, epsilon)
        copy(y + v, x + v, kv_heads * size)


def backward_heads(
    dx: Floats,
    dy: Floats,
    x: Floats,
    inverses: Floats,
    q_weight: Floats,
    k_weight: Floats,
    rows: int,
    heads: int,
    kv_heads: int,
    size: int,
    d_q_weight: Floats,
    d_k_weight: Floats,
) -> None:
    for row in range(rows):
        q, kept = row * (heads + 2 * kv_heads) * size, inverses + row * (heads + kv_heads)
        k, v = q + heads * size, q + (heads + kv_heads) * size
        _back(dx + q, dy + q, x + q, kept, q_weight, heads, size, d_q_weight)
        _back(dx + k, dy + k, x + k, kept + heads, k_weight, kv_heads, size, d_k_weight)
        if address(dx) != address(dy):
            copy(dx + v, dy + v, kv_heads * size)
