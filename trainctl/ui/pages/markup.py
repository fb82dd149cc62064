"""HTML built so that text is escaped unless `tag` made it: a class called <script> cannot become markup."""

import base64
import html
import io
import struct
import zlib
from collections.abc import Iterable, Sequence
from importlib.resources import files
from typing import TypeAlias

import numpy as np

from trainctl.core.arrays import Array
from trainctl.ui.console import inert

_VOID_TAGS = {"img", "meta"}
# A second line of defence: the page may run no script and fetch nothing.
_POLICY = "default-src 'none'; img-src data:; style-src 'unsafe-inline'"


class Markup(str):
    """Text that is HTML already."""

    __slots__ = ()


Content: TypeAlias = "str | Iterable[Content] | None"


def tag(name: str, /, *content: Content, **attributes: object) -> Markup:
    """An element. In attribute names `_` stands for `-`, and a trailing one is dropped: `class_`, `text_anchor`."""
    written = "".join(
        f' {key.rstrip("_").replace("_", "-")}="{_escape(str(value))}"'
        for key, value in attributes.items()
        if value is not None
    )
    if name in _VOID_TAGS:
        return Markup(f"<{name}{written}>")
    return Markup(f"<{name}{written}>{_join(content)}</{name}>")


def _join(content: Content) -> str:
    if content is None or isinstance(content, Markup):
        return content or ""
    if isinstance(content, str):
        return _escape(content)
    return "".join(map(_join, content))


def _escape(text: str) -> str:
    return html.escape(inert(text))


def page(title: str, subtitle: str, *body: Content) -> str:
    head = tag(
        "head",
        tag("meta", charset="utf-8"),
        tag("meta", http_equiv="Content-Security-Policy", content=_POLICY),
        tag("meta", name="viewport", content="width=device-width, initial-scale=1"),
        tag("title", title),
        tag("style", Markup(files(__package__).joinpath("style.css").read_text("utf-8"))),
    )
    main = tag("main", tag("header", tag("h1", title), tag("p", subtitle, class_="muted")), body)
    return f"<!doctype html>\n{tag('html', head, tag('body', main), lang='en')}\n"


def section(title: str, *content: Content) -> Markup:
    return tag("section", tag("h2", title), content)


def table(header: Sequence[str], rows: Iterable[Sequence[Content]], text_columns: int = 1) -> Markup:
    """The first `text_columns` columns are set left; the others hold numbers, and are set right."""

    def row(cell_tag: str, cells: Sequence[Content]) -> Markup:
        kinds = ["text"] * text_columns + ["number"] * len(cells)
        return tag("tr", (tag(cell_tag, cell, class_=kind) for cell, kind in zip(cells, kinds, strict=False)))

    grid = tag("table", tag("thead", row("th", header)), tag("tbody", (row("td", cells) for cells in rows)))
    return tag("div", grid, class_="card scroll")


def image_tag(pixels: Array, description: str, style: str | None = None) -> Markup:
    """An (H, W, 3) array of bytes, held in the page itself."""
    source = "data:image/png;base64," + base64.b64encode(_png(pixels)).decode()
    return tag("img", src=source, alt=description, style=style)


def _png(pixels: Array) -> bytes:
    # Written here so that pages need no imaging library. Each scan line starts with its filter, 0 for none.
    height, width, _ = pixels.shape
    lines = np.pad(pixels.reshape(height, width * 3), ((0, 0), (1, 0)))
    header = struct.pack(">IIBBBBB", width, height, 8, 2, 0, 0, 0)  # 8 bits a channel, RGB
    file = io.BytesIO()
    file.write(b"\x89PNG\r\n\x1a\n")
    for kind, data in (b"IHDR", header), (b"IDAT", zlib.compress(lines.tobytes())), (b"IEND", b""):
        file.write(struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data)))
    return file.getvalue()
