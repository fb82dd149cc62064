"""Dividing each row by its root mean square, whose inverse `inverses` keeps."""

import math

from trainctl.backend.cpu.jit.pointers import Floats, given
from trainctl.backend.cpu.jit.vectors import WIDTH, fma, lane_sum, load, splat, store


def forward(y: Floats, x: Floats, inverses: Floats, weight: Floats, rows: int, width: int, epsilon: float) -> None:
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


def backward(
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
