"""The starter config for a table."""

import logging

from msgspec.structs import replace

from trainctl.core.errors import DataError
from trainctl.core.wording import counted, quoted
from trainctl.data.layout import Layout, Request
from trainctl.data.sources.table import MISSING_VALUES, open_table
from trainctl.data.starter.columns import Profile
from trainctl.data.starter.draft import Draft, dense_layers, flow, scalar, text_layers
from trainctl.data.tables.base import Table
from trainctl.data.tables.numbers import Missing, looks_numeric

_SAMPLED_CELLS = 1_500_000
log = logging.getLogger("trainctl")


def suggest_for_table(path: str, target: str | None) -> Draft:
    layout = Layout(format="table", targets="classes")
    data = ["source: table", f"train: {scalar(path)}"]
    table = open_table(path, Request(layout, labels=True), [target] if target else [], quiet=True)
    profiles, rows = _profiles(table)
    if _lacks_header(table, profiles):
        names = [f"column{place + 1}" for place in range(len(table.names))]
        table = open_table(path, Request(replace(layout, columns=names), labels=True), [], quiet=True)
        profiles, rows = _profiles(table)
        data.append(f"columns: {flow(names)}  # the file has no header")
    label = profiles.pop(table.place_of(target)) if target is not None else _likely_target(profiles)
    if not label.values:
        raise DataError(f"{path}: the target column, {quoted(label.name)}, is empty.")
    classes = label.holds_classes()
    kind = counted(len(label.counts), "class", "classes") if classes else "a number"
    data.append(f"target: {scalar(label.name)}  # {kind}")

    verdicts = {profile.name: profile.verdict() for profile in profiles.values()}
    uses = {
        use: [name for name in verdicts if verdicts[name].use == use] for use in ("categorical", "text", "id", "ignore")
    }
    if len(uses["ignore"]) == len(verdicts):
        found = "".join(f" {quoted(name)}: {verdict.reason}." for name, verdict in list(verdicts.items())[:10])
        raise DataError(f"{path} has no column to predict {quoted(label.name)} from.{found}")
    if uses["ignore"]:
        data += ["ignore:", *(f"  - {scalar(name)}  # {verdicts[name].reason}" for name in uses["ignore"])]
    if uses["categorical"]:
        data.append(f"categorical: {flow(uses['categorical'])}  # codes, not amounts")
    if uses["id"]:
        data.append(f"id_columns: {flow(uses['id'])}  # too many values for one-hot, so each gets an embedding")
    if uses["text"]:
        data += [f"text_columns: {flow(uses['text'])}", "lowercase: true", "max_vocabulary: 30000", "max_length: 400"]
    if stand_ins := sorted({value for profile in (*profiles.values(), label) for value in profile.stand_ins}):
        data.append(f"missing_values: {flow([*MISSING_VALUES, *stand_ins])}")

    draft = Draft(f"Predicts {scalar(label.name)} from a table of {counted(rows, 'row')}.", rows, data)
    has_vector = any(verdict.use in ("feature", "categorical") for verdict in verdicts.values())
    draft.layers = _layers(has_vector, uses["text"], uses["id"], 64 if rows < 20_000 else 128)
    if uses["text"] or uses["id"]:
        draft.updates, draft.epoch_range = 1500, (3, 30)
    if not classes:
        draft.predict_numbers()
        if label.numeric and len(label.counts) <= 20:
            draft.loss += "  # to treat the values as classes, use softmax_cross_entropy, and metrics: [accuracy]"
    elif label.numeric and len(label.counts) > 2:
        draft.loss += "  # if the values are amounts, not classes, use mse, and metrics: [rmse]"
    return draft


def _profiles(table: Table) -> tuple[dict[int, Profile], int]:
    """Of the named columns, by place; and the number of rows."""
    places = [place for place, name in enumerate(table.names) if name]
    samples: list[list[str]] = [[] for _ in places]
    rows = 0
    for block in table.blocks(places) if places else ():
        if rows * len(places) < _SAMPLED_CELLS:
            for sample, cells in zip(samples, block.columns, strict=True):
                sample += cells.texts()
        rows += len(block.columns[0])
    if not rows:
        raise DataError(f"{table.path} holds no examples.")
    missing = Missing(MISSING_VALUES)
    return {
        place: Profile(table.names[place], cells, missing) for place, cells in zip(places, samples, strict=True)
    }, rows


def _lacks_header(table: Table, profiles: dict[int, Profile]) -> bool:
    """Whether the first row looks like the others. Names such as 0, 1, 2 or years do not count as data."""
    if table.delimiter is None:
        return False
    if numeric := [profile.name for profile in profiles.values() if profile.numeric]:
        whole = [int(name) for name in numeric if name.isdecimal() and len(name) < 10]
        counting = len(whole) > 2 and whole == list(range(whole[0], whole[0] + len(whole)))
        return all(map(looks_numeric, numeric)) and not counting
    return any(profile.counts[profile.name] > 1 for profile in profiles.values())


def _likely_target(profiles: dict[int, Profile]) -> Profile:
    """Takes it out of `profiles`: a column that is named so, else the last that could be one.

    If that is a year, the first is likelier.
    """
    named = [place for place, profile in profiles.items() if profile.name.lower() in ("target", "label", "class", "y")]
    usable = [place for place, profile in profiles.items() if profile.verdict().use in ("feature", "categorical")]
    if usable and "year" in profiles[usable[-1]].name.lower():
        usable.reverse()
    target = profiles.pop((named or usable or list(profiles))[-1])
    log.info("Taking the column %s as the target; --target chooses another.", quoted(target.name))
    return target


def _layers(has_vector: bool, texts: list[str], ids: list[str], units: int) -> list[str]:
    if has_vector + len(texts) + len(ids) == 1:
        return text_layers() if texts else ["{type: embedding, output_dim: 16}"] * len(ids) + dense_layers(units)
    layers, joined = [], ["data"] * has_vector
    for number, column in enumerate([*texts, *ids], 1):
        name = f"column{number}_features"
        reads = f", inputs: {flow([column])}"
        if column in texts:
            layers += text_layers(reads, f", name: {name}")
        else:
            layers.append(f"{{type: embedding, name: {name}, output_dim: 16{reads}}}")
        joined.append(name)
    return [*layers, f"{{type: concat, inputs: {flow(joined)}}}", *dense_layers(units)[:2]]
