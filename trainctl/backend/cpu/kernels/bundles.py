"""Between a grouped convolution's weights, (places, channels, width), and (places, together, channels, width).

A group has `channels` and `filters`, and lies at its own one of the `together` places in its bundle.
"""

from trainctl.backend.jit.pointers import Floats, given, inline
from trainctl.backend.jit.vectors import add_into, copy, fill


@inline
def _spread_row(row: int, group: int, channels: int, together: int) -> int:
    return (row // channels * together + group % together) * channels + row % channels


def spread(out: Floats, weights: Floats, places: int, channels: int, filters: int, width: int, together: int) -> None:
    """Without `weights`, all are zeros."""
    fill(out, places * together * channels * width, 0.0)
    for row in range(places * channels if given(weights) else 0):
        for group in range(width // filters):
            target = out + _spread_row(row, group, channels, together) * width
            copy(target + group * filters, weights + (row * width + group * filters), filters)


def collect(out: Floats, spread: Floats, places: int, channels: int, filters: int, width: int, together: int) -> None:
    """Adds to `out`."""
    for row in range(places * channels):
        for group in range(width // filters):
            source = spread + _spread_row(row, group, channels, together) * width
            add_into(out + (row * width + group * filters), source + group * filters, filters)
