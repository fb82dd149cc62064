"""Layer normalisation of each row. `moments` keeps each row's mean and 1/σ."""

import math

from trainctl.backend.jit.pointers import Floats, given
from trainctl.backend.jit.vectors import WIDTH, fma, lane_sum, load, padded, splat, store


def forward(
    y: Floats, x: Floats, moments: Floats, weight: Floats, rows: int, width: int, bias: Floats, epsilon: float
) -> None:
    for row in range(rows):
        values, total, squares = x + row * width, splat(0.0), splat(0.0)
        for j in range(0, width, WIDTH):  # around the first value, so that a large mean costs no precision
            total += padded(load(values + j, width - j) - values[0], width - j, 0.0)
        moments[2 * row] = values[0] + lane_sum(total) / width
        mean = splat(moments[2 * row])
        for j in range(0, width, WIDTH):
            centred = padded(load(values + j, width - j) - mean, width - j, 0.0)
            squares = fma(centred, centred, squares)
        moments[2 * row + 1] = 1 / math.sqrt(lane_sum(squares) / width + epsilon)
        for j in range(0, width, WIDTH):
            left = width - j
            standard = (load(values + j, left) - mean) * moments[2 * row + 1]
            store(y + (row * width + j), fma(standard, load(weight + j, left), load(bias + j, left)), left)


def backward(
    dx: Floats, dy: Floats, x: Floats, moments: Floats, weight: Floats, rows: int, width: int, dw: Floats
) -> None:
    """dx may be dy, and `dw` null."""
    for row in range(rows):
        values, gradients = x + row * width, dy + row * width
        mean, inverse = splat(moments[2 * row]), splat(moments[2 * row + 1])
        plain, aligned = splat(0.0), splat(0.0)
        for j in range(0, width, WIDTH):
            left = width - j
            standard, gradient = (load(values + j, left) - mean) * inverse, load(gradients + j, left)
            if given(dw):
                store(dw + j, fma(gradient, standard, load(dw + j, left)), left)
            gradient *= load(weight + j, left)
            plain, aligned = plain + gradient, fma(gradient, standard, aligned)
        plain, aligned = splat(lane_sum(plain) / width), splat(lane_sum(aligned) / width)
        for j in range(0, width, WIDTH):
            left = width - j
            standard = (load(values + j, left) - mean) * inverse
            gradient = load(gradients + j, left) * load(weight + j, left)
            store(dx + (row * width + j), (gradient - plain - standard * aligned) * inverse, left)
