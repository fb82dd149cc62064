"""Convolution with one filter per channel, vectorised over the channels.

Output pixel p reads tap t of channel c at x[patches[p] + taps[t] + c]. Weights are (taps, channels).
"""

from trainctl.backend.cpu.kernels.constants import DEPTHWISE_BLOCK
from trainctl.backend.jit.pointers import Floats, Ints, given
from trainctl.backend.jit.vectors import WIDTH, at_least, fma, load, splat, store


def forward(
    y: Floats,
    x: Floats,
    weights: Floats,
    patches: Ints,
    pixels: int,
    taps: Ints,
    tap_count: int,
    channels: int,
    bias: Floats,
    floor: float,
) -> None:
    """Four pixels at a time, so that their sums overlap; at the end the last pixel is repeated."""
    for p0 in range(0, pixels, 4):
        p1, p2, p3 = min(p0 + 1, pixels - 1), min(p0 + 2, pixels - 1), min(p0 + 3, pixels - 1)
        x0, x1, x2, x3 = x + patches[p0], x + patches[p1], x + patches[p2], x + patches[p3]
        for c in range(0, channels, WIDTH):
            left = channels - c
            y0 = y1 = y2 = y3 = load(bias + c, left) if given(bias) else splat(0.0)
            for tap in range(tap_count):
                weight, at = load(weights + (tap * channels + c), left), taps[tap] + c
                y0, y1 = fma(load(x0 + at, left), weight, y0), fma(load(x1 + at, left), weight, y1)
                y2, y3 = fma(load(x2 + at, left), weight, y2), fma(load(x3 + at, left), weight, y3)
            store(y + (p0 * channels + c), at_least(y0, floor), left)
            store(y + (p1 * channels + c), at_least(y1, floor), left)
            store(y + (p2 * channels + c), at_least(y2, floor), left)
            store(y + (p3 * channels + c), at_least(y3, floor), left)


def add_weight_gradient(
    dw: Floats, x: Floats, dy: Floats, patches: Ints, pixels: int, taps: Ints, tap_count: int, channels: int
) -> None:
    """Three taps at a time; at the end the last tap is repeated, and its repeats are thrown away."""
    for first in range(0, pixels, DEPTHWISE_BLOCK):
        for c in range(0, channels, WIDTH):
            left = channels - c
            for tap in range(0, tap_count, 3):
                x0, x1 = x + (taps[tap] + c), x + (taps[min(tap + 1, tap_count - 1)] + c)
                x2 = x + (taps[min(tap + 2, tap_count - 1)] + c)
                w0 = w1 = w2 = splat(0.0)
                for pixel in range(first, min(first + DEPTHWISE_BLOCK, pixels)):
                    gradient, at = load(dy + (pixel * channels + c), left), patches[pixel]
                    w0, w1 = fma(load(x0 + at, left), gradient, w0), fma(load(x1 + at, left), gradient, w1)
                    w2 = fma(load(x2 + at, left), gradient, w2)
                for k in range(min(3, tap_count - tap)):
                    out = dw + ((tap + k) * channels + c)
                    store(out, load(out, left) + (w0 if k == 0 else w1 if k == 1 else w2), left)


def add_input_gradient(
    dx: Floats, dy: Floats, weights: Floats, patches: Ints, pixels: int, taps: Ints, tap_count: int, channels: int
) -> None:
    for pixel in range(pixels):
        patch = dx + patches[pixel]
        for c in range(0, channels, WIDTH):
            left = channels - c
            gradient = load(dy + (pixel * channels + c), left)
            for tap in range(tap_count):
                out = patch + (taps[tap] + c)
                store(out, fma(gradient, load(weights + (tap * channels + c), left), load(out, left)), left)
