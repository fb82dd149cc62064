"""Each pixel of the small images becomes `down` × `across` pixels of the large ones. An image is `lines` × `width`."""

from trainctl.backend.jit.pointers import Floats
from trainctl.backend.jit.vectors import add_into, copy, fill


def forward(
    large: Floats, small: Floats, count: int, lines: int, width: int, channels: int, down: int, across: int
) -> None:
    for line in range(count * lines * down):
        for pixel in range(line // down * width, (line // down + 1) * width):
            for _ in range(across):
                copy(large, small + pixel * channels, channels)
                large = large + channels


def backward(
    large: Floats, small: Floats, count: int, lines: int, width: int, channels: int, down: int, across: int
) -> None:
    fill(small, count * lines * width * channels, 0.0)
    for line in range(count * lines * down):
        for pixel in range(line // down * width, (line // down + 1) * width):
            for _ in range(across):
                add_into(small + pixel * channels, large, channels)
                large = large + channels
