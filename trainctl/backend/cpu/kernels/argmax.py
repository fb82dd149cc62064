"""Gradients that come out of max pooling: in each window and channel, one pixel has it all and the others have zero.

`values` and `argmax` are (windows, channels): the gradient, and the pixel that has it.
"""

from trainctl.backend.cpu.kernels.constants import ARGMAX_CHUNK, ARGMAX_VECTORS
from trainctl.backend.jit.pointers import Floats, Int32s, Ints, given, inline
from trainctl.backend.jit.vectors import WIDTH, Vector, fill, fma, load_whole, store_whole

assert ARGMAX_VECTORS == 5, "the loops below are written out for five"
_STREAMS = 8  # neighbouring windows are visited this far apart in time: a load stalls on a recent, shifted store


@inline
def _add_weight_gradient(dw: Floats, x: Floats, offsets: Ints, corners: Ints, gradients: Floats, count: int) -> None:
    x0, x1, x2, x3, x4 = x + offsets[0], x + offsets[1], x + offsets[2], x + offsets[3], x + offsets[4]
    w0, w1, w2, w3, w4 = _load_group(dw)
    for entry in range(count):
        corner, gradient = corners[entry], gradients[entry]
        w0, w1 = fma(load_whole(x0 + corner), gradient, w0), fma(load_whole(x1 + corner), gradient, w1)
        w2, w3 = fma(load_whole(x2 + corner), gradient, w2), fma(load_whole(x3 + corner), gradient, w3)
        w4 = fma(load_whole(x4 + corner), gradient, w4)
    totals = w0, w1, w2, w3, w4
    for k in range(ARGMAX_VECTORS):
        store_whole(dw + k * WIDTH, totals[k])


@inline
def _add_input_gradient(dx: Floats, w: Floats, offsets: Ints, corners: Ints, gradients: Floats, count: int) -> None:
    weights = _load_group(w)
    places = offsets[0], offsets[1], offsets[2], offsets[3], offsets[4]
    for entry in range(count):
        patch, gradient = dx + corners[entry], gradients[entry]
        for k in range(ARGMAX_VECTORS):
            store_whole(patch + places[k], fma(weights[k], gradient, load_whole(patch + places[k])))


@inline
def _load_group(w: Floats) -> tuple[Vector, ...]:
    first, second, third = load_whole(w), load_whole(w + WIDTH), load_whole(w + 2 * WIDTH)
    return first, second, third, load_whole(w + 3 * WIDTH), load_whole(w + 4 * WIDTH)


def convolve_back(
    dw: Floats,
    dx: Floats,
    x: Floats,
    weights: Floats,
    values: Floats,
    argmax: Int32s,
    windows: int,
    filters: int,
    patches: Ints,
    places: Ints,
    taps: int,
    offsets: Ints,
    groups: int,
    by_filter: Floats,
    counts: Ints,
    corners: Ints,
    gradients: Floats,
) -> None:
    """Adds to the gradients of a convolution's weights (taps, filters) and padded input. Either may be null.

    A patch is covered by groups of whole vectors, which start at `offsets`; tap t is float `places[t]` of those. The
    vectors may overhang x and dx. `by_filter` is room for the weights and their gradient in that form.
    """
    size = groups * ARGMAX_VECTORS * WIDTH
    sums, filters_at = by_filter, by_filter + filters * size
    fill(by_filter, 2 * filters * size, 0.0)
    for tap in range(taps if given(dx) else 0):
        for f in range(filters):
            filters_at[f * size + places[tap]] = weights[tap * filters + f]
    for first in range(0, windows, ARGMAX_CHUNK):
        last = min(first + ARGMAX_CHUNK, windows)
        apart = (last - first + _STREAMS - 1) // _STREAMS
        for f in range(filters):
            entry = f * ARGMAX_CHUNK
            for start in range(first, first + apart):
                window = start
                while window < last:
                    value = values[window * filters + f]
                    corners[entry], gradients[entry] = patches[argmax[window * filters + f]], value
                    entry += value != 0
                    window += apart
            counts[f] = entry - f * ARGMAX_CHUNK
        for group in range(groups):
            for f in range(filters):
                at = f * size + group * ARGMAX_VECTORS * WIDTH
                listed = f * ARGMAX_CHUNK
                entries = offsets + group * ARGMAX_VECTORS, corners + listed, gradients + listed, counts[f]
                if given(dw):
                    _add_weight_gradient(sums + at, x, *entries)
                if given(dx):
                    _add_input_gradient(dx, filters_at + at, *entries)
    for tap in range(taps if given(dw) else 0):
        for f in range(filters):
            dw[tap * filters + f] += sums[f * size + places[tap]]
