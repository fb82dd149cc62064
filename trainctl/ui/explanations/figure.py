"""Attributions as one PNG image, drawn by matplotlib."""

import itertools
import logging
import textwrap
import warnings
from typing import IO, Any

from trainctl.core.arrays import Array
from trainctl.core.extras import require
from trainctl.inference.explain.cards import Bars, Card, Explanation, HeatMap, Panel, Words
from trainctl.store.ownership import PNG_MARK
from trainctl.ui.colours import LOWERS, RAISES, heat_colours, hex_colour, image_colours, signed_colours
from trainctl.ui.console import inert

# All sizes are in inches, from the top left corner.
_MARGIN, _LINE, _MAP_HEIGHT = 0.3, 0.24, 1.7
_CARD_WIDTH, _IMAGE_CARD_WIDTH = 5.4, 3.6
_FONT_POINTS = 9
_CHARACTER = 0.602 * _FONT_POINTS / 72  # the width of a letter of DejaVu Sans Mono
_MOST_WORD_LINES = 12
_DOTS_PER_INCH = 133  # makes that width ten whole pixels, so that letters keep in step with the boxes behind them
_MUTED = "#667085"


def save_explanation(explanation: Explanation, file: IO[bytes]) -> None:
    matplotlib = require("matplotlib", "plots")
    # Users' text stays text: between two $ signs matplotlib would read a formula, whatever matplotlibrc says.
    settings = {"text.parse_math": False, "text.usetex": False, "font.size": _FONT_POINTS}
    with matplotlib.rc_context(settings), warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        figure = require("matplotlib.figure", "plots").Figure()
        _Canvas(figure, explanation.only_images).draw(explanation)
        figure.savefig(file, format="png", dpi=_DOTS_PER_INCH, facecolor="white", metadata={"Software": PNG_MARK})
    if any("Glyph" in str(warning.message) for warning in caught):
        logging.getLogger("trainctl").warning(
            "The image's font is missing some characters. An .html file shows them all."
        )


class _Canvas:
    """One pair of axes over the whole image. Each method draws at (x, y), and returns the y below what it drew."""

    def __init__(self, figure: Any, only_images: bool) -> None:
        self._figure = figure
        self._axes = figure.add_axes((0, 0, 1, 1))
        self._axes.set_axis_off()
        self._columns, self._width = (3, _IMAGE_CARD_WIDTH) if only_images else (2, _CARD_WIDTH)

    def draw(self, explanation: Explanation) -> None:
        pitch = self._width + _MARGIN
        inner_width = self._columns * pitch - _MARGIN
        y = self._paragraph(_MARGIN, _MARGIN, explanation.title, inner_width * 0.6, size=14, weight="bold") + 0.06
        remarks = f"{explanation.method}: orange raises the output, blue lowers it."
        remarks += f" {explanation.completeness} {explanation.advice}"
        y = self._paragraph(_MARGIN, y, remarks, inner_width, color=_MUTED)
        cards = explanation.all_cards
        for first in range(0, len(cards), self._columns):
            row = {_MARGIN + column * pitch: card for column, card in enumerate(cards[first : first + self._columns])}
            y = max(self._heading(x, y + _MARGIN, card) for x, card in row.items())
            y = max(self._panels(x, y, card) for x, card in row.items())
        width, height = inner_width + 2 * _MARGIN, y + _MARGIN
        self._figure.set_size_inches(width, height)
        self._axes.set(xlim=(0, width), ylim=(height, 0))

    def _text(self, x: float, y: float, text: str, **style: object) -> None:
        self._axes.text(x, y + _LINE / 2, text, va="center_baseline", **style)

    def _paragraph(self, x: float, y: float, text: str, width: float, **style: object) -> float:
        for line in textwrap.wrap(inert(text), int(width / _CHARACTER), max_lines=3):
            self._text(x, y, line, **style)
            y += _LINE * 0.8
        return y

    def _box(self, x: float, y: float, width: float, colour: str) -> None:
        self._axes.fill_between([x, x + width], y + 0.03, y + _LINE - 0.03, color=colour, linewidth=0)

    def _heading(self, x: float, y: float, card: Card) -> float:
        y = self._paragraph(x, y, card.title, self._width * 0.92, weight="bold")
        return self._paragraph(x, y, card.caption, self._width * 1.25, color=_MUTED, size=8)

    def _panels(self, x: float, y: float, card: Card) -> float:
        for panel in card.panels:
            y = self._panel(x, self._paragraph(x, y + 0.08, panel.name, self._width, style="italic"), panel)
        return y

    def _panel(self, x: float, y: float, panel: Panel) -> float:
        if isinstance(panel, Bars):
            return self._bars(x, y, panel)
        if isinstance(panel, Words):
            return self._words(x, y, panel)
        return self._heat_map(x, y, panel)

    def _bars(self, x: float, y: float, bars: Bars) -> float:
        left, track = x + self._width * 0.47, self._width * 0.38
        for label, figure, share in zip(bars.labels, bars.figures, bars.shares, strict=True):
            self._text(x, y, _one_line(label, int(self._width * 0.47 / _CHARACTER)))
            if bars.signed:
                self._box(left + track / 2, y, share * track / 2, hex_colour(LOWERS if share < 0 else RAISES))
            else:
                self._box(left, y, share * track, _MUTED)
            self._text(x + self._width, y, figure, ha="right", color=_MUTED)
            y += _LINE
        return y

    def _words(self, x: float, y: float, words: Words) -> float:
        room = int(self._width / _CHARACTER)
        lines: list[list[tuple[int, str, str]]] = [[]]
        column = 0
        for token, colour in zip(words.tokens, signed_colours(words.weights), strict=True):
            shown = _one_line(token, room)
            if column + len(shown) > room:
                lines.append([])
                column = 0
            lines[-1].append((column, shown, hex_colour(colour)))
            column += len(shown) + len(words.separator)
        for line in itertools.islice(lines, _MOST_WORD_LINES):
            for column, shown, background in line:
                rim = 0.3 * len(words.separator)
                self._box(x + (column - rim) * _CHARACTER, y, (len(shown) + 2 * rim) * _CHARACTER, background)
                self._text(x + column * _CHARACTER, y, shown, family="DejaVu Sans Mono")
            y += _LINE
        if left_out := sum(map(len, lines[_MOST_WORD_LINES:])):
            y = self._paragraph(x, y, f"and {left_out:,} more, which an .html file shows", self._width, color=_MUTED)
        return y

    def _heat_map(self, x: float, y: float, heat: HeatMap) -> float:
        rows, columns = heat.weights.shape
        if heat.image is None:
            size = self._width, min(_MAP_HEIGHT, 0.2 * rows)
            return self._pixels(x, y, heat_colours(heat.weights), size, heat.caption)
        pixel = min(_MAP_HEIGHT / rows, (self._width - 0.1) / 2 / columns)
        size = pixel * columns, pixel * rows
        self._pixels(x, y, image_colours(heat.image), size, "input")
        return self._pixels(x + size[0] + 0.1, y, heat_colours(heat.weights), size, heat.caption)

    def _pixels(self, x: float, y: float, pixels: Array, size: tuple[float, float], caption: str) -> float:
        self._axes.imshow(pixels, extent=(x, x + size[0], y + size[1], y), aspect="auto", interpolation="nearest")
        return self._paragraph(x, y + size[1], caption, self._width, color=_MUTED, size=8)


def _one_line(text: str, room: int) -> str:
    shown = inert(text).replace("\n", "↵").replace("\t", " ")
    return shown if len(shown) <= room else shown[: room - 1] + "…"
