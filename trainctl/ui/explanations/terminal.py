"""Attributions in the terminal. Where there is no colour, signs and numbers carry the same information."""

import math
from collections.abc import Iterator

import numpy as np
from rich.console import Console, Group, RenderableType
from rich.padding import Padding
from rich.table import Column, Table
from rich.text import Text

from trainctl.core.arrays import Array
from trainctl.inference.explain.cards import Bars, Card, Explanation, HeatMap, Words
from trainctl.ui.colours import LOWERS, RAISES, heat_colours, hex_colour, image_colours, signed_colours
from trainctl.ui.console import plain

_BAR_WIDTH = 15  # characters on each side of zero
_MAP_SIZE = 64  # pixels along each side of a map, at most
_STRONGEST_WORDS = 5


def print_explanation(console: Console, explanation: Explanation) -> None:
    key = Text()
    if _has_colour(console):
        key = Text.assemble(("  raises", hex_colour(RAISES)), ("  lowers", hex_colour(LOWERS)))
    console.print(plain(explanation.method, "bold") + key)
    for card in explanation.all_cards:
        console.print()
        console.print(_card(console, card))


def _has_colour(console: Console) -> bool:
    return console.color_system in ("256", "truecolor") and not console.no_color


def _card(console: Console, card: Card) -> Group:
    parts: list[RenderableType] = []
    for panel in card.panels:
        if panel.name:
            parts.append(plain(panel.name, "italic"))
        if isinstance(panel, Bars):
            parts.append(_bars(console, panel))
        elif isinstance(panel, Words):
            parts.extend(_words(panel))
        else:
            parts.append(_heat_map(console, panel))
    indented = Padding(Group(*parts), (0, 0, 0, 2), expand=False)
    return Group(plain(card.title, "bold"), plain(card.caption, "dim"), indented)


def _bars(console: Console, bars: Bars) -> Table:
    grid = Table.grid(padding=(0, 2))
    grid.add_column(overflow="fold")
    grid.add_column(justify="right", no_wrap=True, overflow="fold")
    grid.add_column(no_wrap=True, overflow="crop")
    width = min(_BAR_WIDTH, console.width // 6) * (1 if bars.signed else 2)
    block = "#" if console.options.ascii_only else "■"
    for label, figure, share in zip(bars.labels, bars.figures, bars.shares, strict=True):
        size = round(abs(share) * width)
        indent = width - size * (share < 0) if bars.signed else 0
        colour = hex_colour(LOWERS if share < 0 else RAISES) if bars.signed else ""
        grid.add_row(plain(label), figure, Text(" " * indent + block * size, style=colour))
    return grid


def _words(words: Words) -> Iterator[Text]:
    line = Text()
    for token, colour in zip(words.tokens, signed_colours(words.weights), strict=True):
        line += plain(token, f"#000000 on {hex_colour(colour)}")
        line.append(words.separator)
    yield line
    strongest = np.argsort(-np.abs(words.weights), kind="stable")[:_STRONGEST_WORDS]
    listed = (f"{words.tokens[step]!r} {words.weights[step]:+.3g}" for step in strongest)
    yield plain("strongest: " + ", ".join(listed), "dim")


def _heat_map(console: Console, heat: HeatMap) -> Table:
    images = 1 if heat.image is None else 2
    columns = max(min(_MAP_SIZE, (console.width - 4) // images), 1)
    height, width = heat.weights.shape
    cell = (math.ceil(height / _MAP_SIZE), math.ceil(width / columns))
    if heat.image is not None:
        cell = (max(cell), max(cell))  # an image keeps its proportions
    coloured = _has_colour(console) and not console.options.ascii_only
    if not coloured:
        cell = (2 * cell[0], cell[1])  # a character holds one pixel instead of two
    weights = _shrink(heat.weights, cell)
    maps = [_half_blocks(heat_colours(weights)) if coloured else _characters(_signed_levels(weights), "=-.+#")]
    if heat.image is not None:
        pixels = image_colours(_shrink(heat.image, cell))
        maps.insert(0, _half_blocks(pixels) if coloured else _characters(pixels.mean(axis=2) // 52, " .o8@"))
    grid = Table.grid(*(Column(overflow="fold") for _ in maps), padding=(0, 2))
    grid.add_row(*maps)
    legend = "" if coloured else " (# + raise, - = lower)"
    grid.add_row(*[plain("input", "dim")] * (images - 1), plain(heat.caption + legend, "dim"))
    return grid


def _shrink(values: Array, cell: tuple[int, int]) -> Array:
    """The mean of each cell of the last two axes."""
    for axis, size in zip((-2, -1), cell, strict=True):
        starts = np.arange(0, values.shape[axis], size)
        counts = np.diff(starts, append=values.shape[axis])
        values = np.add.reduceat(values, starts, axis, np.float64) / (counts[:, None] if axis == -2 else counts)
    return values


def _signed_levels(weights: Array) -> Array:
    """From 0, strongly negative, to 4."""
    weights = np.nan_to_num(weights)
    return np.digitize(weights / (np.abs(weights).max() or 1), [-0.5, -0.1, 0.1, 0.5])


def _characters(levels: Array, shades: str) -> Text:
    return Text("\n".join("".join(shades[int(level)] for level in row) for row in levels), no_wrap=True)


def _half_blocks(pixels: Array) -> Text:
    """Two rows of pixels to a line: the upper as a half block's colour, the lower as its background."""
    lines = []
    for top in range(0, len(pixels), 2):
        cells = pixels[top : top + 2].transpose(1, 0, 2)
        lines.append(Text.assemble(*(("▀", " on ".join(map(hex_colour, cell))) for cell in cells)))
    return Text("\n", no_wrap=True).join(lines)
