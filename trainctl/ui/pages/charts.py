"""Charts, as inline SVG or plain HTML."""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby

from trainctl.inference.explain.cards import Bars
from trainctl.reports.forecasts import ShownSeries
from trainctl.ui.colours import LOWERS, RAISES, hex_colour
from trainctl.ui.pages.markup import Markup, tag

Points = Sequence[tuple[float, float]]

_WIDTH, _HEIGHT = 380, 230
_LEFT, _RIGHT, _TOP, _BOTTOM = 58, _WIDTH - 14, 12, _HEIGHT - 42
_MOST_MARKERS = 40


@dataclass(frozen=True)
class _Axis:
    low: float
    high: float
    ticks: list[float]
    start: float  # in pixels
    end: float

    @classmethod
    def covering(cls, values: Sequence[float], start: float, end: float, whole: bool = False) -> "_Axis":
        low, high = min(values), max(values)
        margin = (high - low) * 0.04 or abs(low) * 0.1 or 1.0
        low, high = low - margin, high + margin
        rough = (high - low) / 6
        power = 10.0 ** math.floor(math.log10(rough))
        step = max(min(size * power for size in (1, 2, 5, 10) if size * power >= rough), whole)
        return cls(low, high, [n * step for n in range(math.ceil(low / step), math.floor(high / step) + 1)], start, end)

    def place(self, value: float) -> float:
        return round(self.start + (value - self.low) / (self.high - self.low) * (self.end - self.start), 1)


def _placed(points: Iterable[Sequence[float]], across: _Axis, up: _Axis) -> str:
    return " ".join(f"{across.place(x)},{up.place(y)}" for x, y in points)


def line_chart(title: str, series: dict[str, Points]) -> Markup:
    """One or two named lines of finite (epoch, value) points."""
    epochs, values = zip(*(point for points in series.values() for point in points), strict=True)
    across, up = _Axis.covering(epochs, _LEFT, _RIGHT, whole=True), _Axis.covering(values, _BOTTOM, _TOP)
    lines, legend = [], []
    for number, (name, points) in enumerate(series.items()):
        path = tag("polyline", points=_placed(points, across, up))
        markers = [
            tag("circle", tag("title", f"epoch {x:g}: {y:.4g}"), cx=across.place(x), cy=up.place(y), r=3)
            for x, y in (points if len(points) <= _MOST_MARKERS else ())
        ]
        lines.append(tag("g", path, markers, class_=f"series{number}"))
        legend.append(tag("span", f"● {name}", class_=f"series{number}"))
    chart = _frame(title, across, up, "epoch", lines)
    return tag("div", tag("div", legend, class_="legend") if any(series) else None, chart, class_="card")


def series_chart(series: ShownSeries) -> Markup:
    band = [] if series.band is None else [*series.band[:, :2].tolist(), *series.band[::-1, ::2].tolist()]
    lines = {name: line.tolist() for name, line in series.lines.items()}
    points = [point for line in (*lines.values(), band) for point in line if math.isfinite(point[1])]
    steps, values = zip(*points, strict=True)
    across, up = _Axis.covering(steps, _LEFT, _RIGHT, whole=True), _Axis.covering(values, _BOTTOM, _TOP)
    marks = [
        tag("polygon", points=_placed(band, across, up), class_="series0", fill="currentColor", opacity=0.2)
    ] * bool(band)
    styles = {"actual": "muted", "baseline": "series1", "forecast": "series0"}
    for name, style in styles.items():
        runs = [list(run) for is_known, run in groupby(lines[name], lambda own: math.isfinite(own[1])) if is_known]
        dots = (tag("circle", cx=across.place(x), cy=up.place(y), r=3) for run in runs for x, y in run if len(run) == 1)
        dashes = "4 3" if name == "baseline" else None
        paths = (tag("polyline", points=_placed(run, across, up)) for run in runs)
        marks.append(tag("g", paths, dots, class_=style, stroke_dasharray=dashes))
    legend = tag("div", (tag("span", f"● {name}", class_=style) for name, style in styles.items()), class_="legend")
    title, chart = _frame(series.title, across, up, f"steps after {series.start}", marks)
    return tag("div", title, chart, legend, class_="card")


def scatter_chart(title: str, points: Points) -> Markup:
    """Finite (actual, predicted) points, with the diagonal on which a perfect model would put them."""
    values = [value for point in points for value in point]
    across, up = _Axis.covering(values, _LEFT, _RIGHT), _Axis.covering(values, _BOTTOM, _TOP)
    diagonal = tag("polyline", points=f"{_LEFT},{_BOTTOM} {_RIGHT},{_TOP}", class_="series1", stroke_dasharray="5 5")
    dots = (tag("circle", cx=across.place(x), cy=up.place(y), r=3) for x, y in points)
    marks = [diagonal, tag("g", dots, class_="series0", fill_opacity=0.35)]
    return tag("div", _frame(title, across, up, "actual", marks), class_="card")


def share_chart(title: str, note: str, axes: tuple[str, str], points: Points, guide: Points, dots: Points) -> Markup:
    """A curve of shares against shares, with a dashed `guide` to compare it with, and `dots` on it."""
    across, up = _Axis.covering((0, 1), _LEFT, _RIGHT), _Axis.covering((0, 1), _BOTTOM, _TOP)

    def line(own: Points, **attributes: str) -> Markup:
        return tag("polyline", points=_placed(own, across, up), **attributes)

    hints = ((x, y, tag("title", f"{axes[0]} {x:.3f}, {axes[1]} {y:.3f}")) for x, y in dots if math.isfinite(y))
    circles = (tag("circle", hint, cx=across.place(x), cy=up.place(y), r=4) for x, y, hint in hints)
    upright = tag("text", axes[1], transform=f"translate(14 {(_TOP + _BOTTOM) / 2}) rotate(-90)", text_anchor="middle")
    marks = [line(guide, class_="series1", stroke_dasharray="5 5"), tag("g", line(points), circles, class_="series0")]
    chart = _frame(title, across, up, axes[0], [upright, *marks])
    return tag("div", chart, tag("div", note, class_="muted"), class_="card")


def bar_chart(bars: Bars) -> Markup:
    cells = []
    for label, figure, share in zip(bars.labels, bars.figures, bars.shares, strict=True):
        left, width = (0.5 + min(share, 0) / 2, abs(share) / 2) if bars.signed else (0, max(share, 0))
        colour = hex_colour(LOWERS if share < 0 else RAISES) if bars.signed else "var(--muted)"
        bar = tag("div", style=f"left: {left:.1%}; width: {width:.1%}; background: {colour}")
        cells += [tag("div", label), tag("div", bar, class_="track"), tag("div", figure, class_="number")]
    return tag("div", cells, class_="bars")


def _frame(title: str, across: _Axis, up: _Axis, caption: str, marks: list[Markup]) -> list[Markup]:
    caption_text = tag("text", caption, x=(_LEFT + _RIGHT) / 2, y=_HEIGHT - 4, text_anchor="middle")
    size = f"0 0 {_WIDTH} {_HEIGHT}"
    return [
        tag("h3", title),
        tag("svg", _grid(across, up), caption_text, marks, viewBox=size, role="img", aria_label=title),
    ]


def _grid(across: _Axis, up: _Axis) -> Iterator[Markup]:
    for tick in up.ticks:
        y = up.place(tick)
        yield tag("line", x1=_LEFT, x2=_RIGHT, y1=y, y2=y)
        yield tag("text", f"{tick:.5g}", x=_LEFT - 8, y=y, dy=4, text_anchor="end")
    for tick in across.ticks:
        yield tag("text", f"{tick:.5g}", x=across.place(tick), y=_BOTTOM + 18, text_anchor="middle")
