"""The table of `trainctl profile`."""

import re
from collections import defaultdict

from rich import box
from rich.table import Column, Table

from trainctl.core.device import CPU
from trainctl.core.wording import counted
from trainctl.reports.profile import Part, Profile
from trainctl.ui.console import out, plain

_REPEAT = re.compile(r"(?<=\.)\d+(?=\.)")  # a block's repeats are summed, as in body.*.dense1


def print_profile(profile: Profile) -> None:
    unit, per_second = ("µs", 1e6) if profile["seconds_per_update"] < 0.01 else ("ms", 1e3)
    layers: dict[tuple[str, str], defaultdict[str, list[Part]]] = {}
    others: list[Part] = []
    for part in profile["parts"]:
        if part["type"]:
            name = _REPEAT.sub("*", part["name"])
            layers.setdefault((name, part["type"]), defaultdict(list))[part["phase"]].append(part)
        else:
            others.append(part)

    def cells(parts: list[Part]) -> list[str]:
        if not parts:
            return ["", "", ""]
        seconds, work = sum(p["seconds"] for p in parts), sum(p["seconds"] * (p["gflops"] or 0) for p in parts)
        rate = f"{work / seconds:.0f}" if work else ""
        return [f"{seconds * per_second:,.1f}", f"{sum(p['share'] for p in parts):.1%}", rate]

    headers = [text for phase in ("forward", "backward") for text in (f"{phase}\n{unit}", "share", "GFLOP/s")]
    table = _table(["layer", "type"], headers)
    for (name, layer_type), phases in layers.items():
        table.add_row(plain(name), layer_type, *cells(phases["forward"]), *cells(phases["backward"]))
    out.print(table)
    table = _table(["other work"], [unit, "share"])
    for part in others:
        table.add_row(f"{part['name']}: {part['phase']}", *cells([part])[:2])
    out.print(table)
    threads = counted(profile["threads"], "thread") if profile["device"] == CPU else profile["device"]
    out.print(
        f"{profile['seconds_per_update'] * per_second:,.1f} {unit} per update and "
        f"{profile['examples_per_second']:,.0f} examples/s, over {profile['updates']:,} updates on {threads}."
    )
    out.print("Times are per update. GFLOP/s is for all threads, and counts skipped zeros as work done.", style="dim")


def _table(names: list[str], numbers: list[str]) -> Table:
    columns = [Column(name, overflow="fold") for name in names]
    columns += [Column(name, justify="right", overflow="fold") for name in numbers]
    return Table(*columns, box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True)
