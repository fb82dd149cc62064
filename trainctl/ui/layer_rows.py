"""The rows of a summary's layers. A block's parts are indented under it, and repeats that are alike are shown once."""

import itertools
import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from trainctl.reports.summary import LayerSummary, Summary

_FIRST_REPEAT = re.compile(r"((?:[^.]+\.)*?)(\d+)\.")  # what comes before its number, and the number


class Row(NamedTuple):
    name: str
    type: str
    output: str
    parameters: str
    remarks: str


class _Repeat(NamedTuple):
    stem: str
    number: str
    layers: list[LayerSummary]
    rows: list[Row]


def layer_rows(summary: Summary, unfold: bool) -> Iterator[Row]:
    layers = summary["layers"]
    before = dict(
        zip((layer["name"] for layer in layers), ["data", *(layer["name"] for layer in layers)], strict=False)
    )
    for name, group in itertools.groupby(layers, lambda layer: layer["name"].partition(".")[0]):
        parts = list(group)
        if name in summary["blocks"] and not unfold:
            yield _heading(name, summary["blocks"][name], parts, _reading(parts[0], before, ""))
            yield from _indented(_inside(parts, f"{name}.", before))
        else:
            yield from (_row(layer, before, "") for layer in parts)


def _inside(layers: Sequence[LayerSummary], prefix: str, before: dict[str, str]) -> Iterator[Row]:
    def repeat_of(layer: LayerSummary) -> tuple[str, str]:
        found = _FIRST_REPEAT.match(layer["name"], len(prefix))
        return (found[1], found[2]) if found else (layer["name"], "")

    before = before | {layers[0]["name"]: layers[0]["inputs"][0]}  # it reads the block's input, whatever that is
    repeats = []
    for (stem, number), group in itertools.groupby(layers, repeat_of):
        parts = list(group)
        rows = _inside(parts, f"{prefix}{stem}{number}.", before) if number else [_row(parts[0], before, prefix)]
        repeats.append(_Repeat(stem, number, parts, list(rows)))
    for _, alike in itertools.groupby(repeats, lambda repeat: (repeat.stem, repeat.rows)):
        first, *others = alike
        if not first.number:
            yield from first.rows
            continue
        name = first.stem + first.number + (f"-{others[-1].number}" if others else "")
        yield _heading(name, f"× {1 + len(others)}" if others else "", first.layers, "each" if others else "")
        yield from _indented(first.rows)


def _indented(rows: Iterator[Row] | Sequence[Row]) -> Iterator[Row]:
    return (row._replace(name=f"  {row.name}") for row in rows)


def _count(parameters: int) -> str:
    return f"{parameters:,}" if parameters else ""


def _heading(name: str, kind: str, layers: Sequence[LayerSummary], remark: str) -> Row:
    return Row(name, kind, layers[-1]["output"], _count(sum(layer["parameters"] for layer in layers)), remark)


def _reading(layer: LayerSummary, before: dict[str, str], prefix: str) -> str:
    if layer["inputs"] == [before[layer["name"]]]:
        return ""
    return "reads " + ", ".join(name[len(prefix) :] if name.startswith(prefix) else "input" for name in layer["inputs"])


def _row(layer: LayerSummary, before: dict[str, str], prefix: str) -> Row:
    """`prefix` is that of the block around it, and is left out of names."""
    has_adapter = any(name.endswith(".lora_a") for name in layer["tensors"])
    remarks = {
        _reading(layer, before, prefix): True,
        f"shares {', '.join(name.removeprefix(prefix) for name in layer['shares'])}": bool(layer["shares"]),
        "LoRA": has_adapter,
        "frozen" if layer["frozen"] == layer["parameters"] else "partly frozen": layer["frozen"] > 0,
        "unused": not layer["used"],
    }
    shown = "; ".join(remark for remark, holds in remarks.items() if remark and holds)
    return Row(layer["name"].removeprefix(prefix), layer["type"], layer["output"], _count(layer["parameters"]), shown)
