"""Decides what each column of the training table is used for."""

import itertools
import logging
from collections.abc import Iterable

import numpy as np
from msgspec.structs import replace

from trainctl.core.errors import ConfigError, DataError
from trainctl.core.wording import counted, listed, quoted
from trainctl.data.formats.table.base import Table
from trainctl.data.formats.table.cells import coded, select, texts
from trainctl.data.formats.table.moments import surveyed_dates
from trainctl.data.layout import DEFAULT_INPUT, DataNeeds, Layout, Role
from trainctl.data.numbers import Missing, surveyed
from trainctl.data.settings import DataSettings, as_names

_USES = ("target", "text_columns", "id_columns", "ignore")  # each keeps a column out of the vector `data`
_RIVALS = {  # each key that names columns, and the earlier keys that may not name the same one
    **{key: _USES[:place] for place, key in enumerate(_USES)},
    "categorical": ("text_columns", "id_columns"),
    "features": ("target",),
    "units": ("text_columns", "id_columns", "categorical"),
    "dates": (*_USES, "categorical", "units"),
    "order_by": ("target",),
}
RENAMED_INPUT = "data_column"  # a text or id column called data, beside the vector of that name
_SURVEYED_CELLS = 40_000
log = logging.getLogger("trainctl")


def named_columns(settings: DataSettings) -> list[str]:
    return [name for key in _RIVALS for name in _named_by(key, settings)]


def assign_roles(table: Table, settings: DataSettings, needs: DataNeeds, missing: Missing) -> list[Role]:
    chosen = _chosen_places(table, settings)
    _check_targets(table, list(chosen["target"]), needs, bool(settings.label_separator))
    taken = {place for key in _USES for place in chosen[key]}
    listed_features = chosen["dates"] | chosen["categorical"] | chosen["features"]
    taken |= {
        place
        for place, role in _time_roles(table, settings, missing).items()
        if role.kind == "date" and place not in listed_features
    }
    candidates = range(len(table.names)) if settings.features is None else chosen["features"]
    features = [
        place for place in dict.fromkeys([*candidates, *chosen["dates"]]) if place not in taken and table.names[place]
    ]
    if settings.features is None and (unnamed := table.names.count("")):
        log.info("%s: left out %s with no name.", table.path, counted(unnamed, "column"))
    for place in features:
        table.place_of(table.names[place])  # refuses two columns of one name

    roles = {place: Role(table.names[place], "category") for place in features}
    roles |= {place: Role(table.names[place], "text", name) for place, name in chosen["text_columns"].items()}
    roles |= {place: Role(table.names[place], "id", name) for place, name in chosen["id_columns"].items()}
    if roles or not settings.forecast:  # which also learns from the target's past
        roles = _as_network_reads(roles, needs, table.path)
    for place in filter(roles.__contains__, chosen["dates"]):
        roles[place] = surveyed_dates(table, place, replace(roles[place], kind="date"), settings.day_first)
    undecided = [place for place in features if place in roles and place not in chosen["categorical"] | chosen["dates"]]
    if needs.targets != "none":
        numeric = needs.targets == "numbers" or len(chosen["target"]) > 1
        roles |= {place: Role(table.names[place], "target" if numeric else "class") for place in chosen["target"]}
        undecided += chosen["target"] if numeric else []
    for place, cells in _sample_cells(table, undecided, missing).items():
        unit = (settings.units or {}).get(chosen["units"].get(place, ""), "").strip()
        role, numeric_share = surveyed(replace(roles[place], unit=unit), cells)
        if role.is_label or unit or numeric_share >= 0.5:
            roles[place] = role if role.is_label else replace(role, kind="number")
    return list(roles.values())


def with_time_order(layout: Layout, table: Table, settings: DataSettings) -> Layout:
    layout = replace(layout, order_by=list(_time_roles(table, settings, Missing(layout.missing_values)).values()))
    if (forecast := settings.forecast) is None:
        return layout
    if layout.targets == "none":
        raise ConfigError("needs a loss that takes labels, such as mse", ("data", "forecast"))
    if layout.targets == "classes" and forecast.horizon > 1:
        raise ConfigError(
            "must be 1 for classes: only numbers can be forecast more than one row ahead",
            ("data", "forecast", "horizon"),
        )
    return replace(layout, history=forecast.history, horizon=forecast.horizon)


def _time_roles(table: Table, settings: DataSettings, missing: Missing) -> dict[int, Role]:
    """The columns of `order_by`: numbers if they look so, and otherwise dates."""
    roles, dates = {}, table.places_of(as_names(settings.dates))
    for place, cells in _sample_cells(table, table.places_of(as_names(settings.order_by)), missing).items():
        roles[place], numeric_share = surveyed(Role(table.names[place], "number"), cells)
        if numeric_share < 0.5 or place in dates:
            roles[place] = surveyed_dates(table, place, Role(table.names[place], "date"), settings.day_first)
    return roles


def _named_by(key: str, settings: DataSettings) -> tuple[str, ...]:
    return tuple(settings.units or ()) if key == "units" else as_names(getattr(settings, key))


def _sample_cells(table: Table, places: Iterable[int], missing: Missing) -> dict[int, list[str]]:
    """For each column, some cells that are not missing, from the first block that has any."""
    samples: dict[int, list[str]] = {place: [] for place in places}
    enough = min(max(_SURVEYED_CELLS // max(len(samples), 1), 16), 200)  # per column
    for block in table.blocks(list(samples)) if samples else ():
        for sample, column in zip(samples.values(), block.columns, strict=True):
            if sample:
                continue
            spread = texts(select(column, np.arange(0, len(column), len(column) // enough + 1)))
            sample += itertools.filterfalse(missing.among_numbers, spread)
            if 2 * len(sample) < len(spread):  # a sparse column, whose cells have to be searched for
                filled = np.flatnonzero(coded(column).look_up(missing.among_numbers) == 0)
                sample[:] = texts(select(column, filled[:enough]))
        if all(samples.values()):
            break
    return samples


def _chosen_places(table: Table, settings: DataSettings) -> dict[str, dict[int, str]]:
    """For each key, the columns that it names, with the names as the config has them."""
    chosen: dict[str, dict[int, str]] = {}
    for key, rivals in _RIVALS.items():
        try:
            chosen[key] = {table.place_of(name): name for name in _named_by(key, settings)}
        except DataError as error:
            raise ConfigError(str(error), ("data", key)) from None
        for rival in rivals:
            if both := chosen[key].keys() & chosen[rival].keys():
                raise ConfigError(f"{quoted(table.names[min(both)])} is also listed under `{rival}`", ("data", key))
    return chosen


def _check_targets(table: Table, places: list[int], needs: DataNeeds, label_sets: bool) -> None:
    if needs.targets != "none" and not places:
        raise ConfigError(f"name the label column with `target`. The file has {listed(table.names, 30)}", ("data",))
    if len(places) > 1 and label_sets:
        raise ConfigError("works with one target column, but there are several", ("data", "label_separator"))
    if needs.targets == "classes" and len(places) > 1 and not needs.multi_label:
        raise ConfigError(
            "softmax_cross_entropy takes one target column. For several, use sigmoid_cross_entropy or mse",
            ("data", "target"),
        )


def _as_network_reads(roles: dict[int, Role], needs: DataNeeds, path: str) -> dict[int, Role]:
    """Names a lone input `data`, and drops those that no layer reads, so that new files need not have them."""
    features = [role.column for role in roles.values() if role.kind == "category"]
    for place, role in roles.items():
        if features and role.kind != "category" and role.input == DEFAULT_INPUT:
            roles[place] = replace(role, input=RENAMED_INPUT)
    embedded = [role for role in roles.values() if role.kind != "category"]
    if sum(role.input == RENAMED_INPUT for role in embedded) > 1:
        raise DataError(f"{path}: the columns 'data' and {quoted(RENAMED_INPUT)} would be one input. Rename one.")
    if not roles:
        raise DataError(f"{path} has no column to learn from, besides the target column.")
    if len(roles) == len(embedded) == 1 and embedded[0].input not in needs.inputs:
        return {place: replace(role, input=DEFAULT_INPUT) for place, role in roles.items()}
    if features and DEFAULT_INPUT in needs.id_inputs:
        advice = "List the column that it should read under `text_columns` or `id_columns`"
        if embedded:
            advice = f"Give it `inputs: [{embedded[0].input}]`, or list those columns under `ignore`"
        raise ConfigError(
            f"an embedding reads `data`, the vector of the columns {listed(features)}. {advice}", ("data",)
        )
    if not {role.input for role in roles.values()}.issuperset(needs.inputs):
        return roles  # the network will say which input is missing, and which there are
    if unread := [role.column for role in roles.values() if role.input not in needs.inputs]:
        log.warning("No layer reads the columns %s, so they are left out.", listed(unread))
    return {place: role for place, role in roles.items() if role.input in needs.inputs}
