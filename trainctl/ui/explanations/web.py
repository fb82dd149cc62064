"""Attributions as one HTML page."""

from collections.abc import Iterator

from trainctl.inference.explain.cards import Bars, Card, Explanation, HeatMap, Panel, Words
from trainctl.ui.colours import LOWERS, RAISES, heat_colours, hex_colour, image_colours, signed_colours
from trainctl.ui.pages.charts import bar_chart
from trainctl.ui.pages.markup import Content, Markup, image_tag, page, section, tag


def explanation_page(explanation: Explanation) -> str:
    key = tag(
        "p",
        tag("span", "raises the output", class_="key", style=f"background: {hex_colour(RAISES)}"),
        " ",
        tag("span", "lowers it", class_="key", style=f"background: {hex_colour(LOWERS)}"),
    )
    least_width = 300 if explanation.only_images else 420
    return page(
        explanation.title,
        f"{explanation.method}. {explanation.completeness}",
        tag("div", explanation.advice, class_="card notice") if explanation.advice else None,
        section("Overall", _card(explanation.overall)) if explanation.overall else None,
        section(
            "Examples", key, tag("div", map(_card, explanation.cards), class_="grid", style=f"--least: {least_width}px")
        ),
    )


def _card(card: Card) -> Markup:
    panels = (
        tag("div", tag("div", panel.name, class_="muted") if panel.name else None, _panel(panel), class_="panel")
        for panel in card.panels
    )
    return tag("article", tag("h3", card.title), tag("p", card.caption, class_="muted"), panels, class_="card")


def _panel(panel: Panel) -> Markup:
    if isinstance(panel, Bars):
        return bar_chart(panel)
    if isinstance(panel, Words):
        return tag("p", _words(panel), class_="words" if panel.separator else "words characters")
    return tag("div", _maps(panel), class_="maps")


def _words(words: Words) -> Iterator[Content]:
    for token, weight, colour in zip(words.tokens, words.weights, signed_colours(words.weights), strict=True):
        yield tag("span", token.replace("\n", "↵"), title=f"{weight:+.3g}", style=f"background: {hex_colour(colour)}")
        yield "\n" if token == "\n" else words.separator


def _maps(heat: HeatMap) -> Iterator[Markup]:
    if heat.image is not None:
        yield tag("figure", image_tag(image_colours(heat.image), "input"), tag("figcaption", "input"))
    # Steps and features have no proportions to keep.
    style = f"height: {min(18 * len(heat.weights), 240)}px" if heat.image is None else None
    yield tag("figure", image_tag(heat_colours(heat.weights), heat.caption, style), tag("figcaption", heat.caption))
