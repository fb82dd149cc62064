"""Turns the starter config for a table into one that forecasts its target."""

import numpy as np

from trainctl.core.errors import DataError
from trainctl.core.wording import counted, listed, quoted
from trainctl.data.infer_table import is_clock
from trainctl.starter.columns import Verdict
from trainctl.starter.draft import Draft
from trainctl.starter.profile import Profile
from trainctl.starter.recipes import for_series

_PARTS_OF_A_TIME = ("year", "quarter", "month", "week", "day", "hour", "minute")
_USUAL_HISTORY = 30


def write_order(draft: Draft, columns: list[Profile], verdicts: dict[str, Verdict], horizon: int) -> None:
    """Also leaves out the columns that a forecast cannot read."""
    dates = [column for column in columns if verdicts[column.name].use == "date" and column.filled == column.rows]
    numbers = [column for column in columns if column.is_numeric and column.is_complete]
    rising = [column.name for column in numbers if (np.diff(column.keys) > 0).all()]
    parts = [column.name for part in _PARTS_OF_A_TIME for column in numbers if column.name_words == [part]]
    if dates:
        finest = max(dates, key=lambda column: column.distinct)
        hours = [name for name in parts if name.lower() in _PARTS_OF_A_TIME[-2:] and finest.repeats > 1]
        hours = [column.name for column in columns if is_clock(column.sample) and finest.repeats > 1][:1] or hours
        draft.set("order_by", [finest.name, *hours] if hours else finest.name, "the last rows are used for validation")
    elif rising or parts:
        draft.data["order_by"] = rising[0] if rising else parts
        draft.doubt("order_by", f"there is no column of dates, so {listed(rising[:1] or parts)} is used as the time")
    else:
        flawed = (c.name for c in columns if verdicts[c.name].use == "ignore" and c.holds_dates)
        found = "".join(f" {quoted(name)} has {verdicts[name].reason}." for name in flawed)
        raise DataError(
            f"{draft.data['train']} has no column that gives every row's time: dates, or increasing numbers. "
            f"--forecast needs one. Add it, or fill its gaps.{found}"
        )
    if rising and not dates:
        verdicts[rising[0]] = Verdict("ignore", "only gives the order")
    for name in (name for name, verdict in verdicts.items() if verdict.use in ("text", "image", "id")):
        verdicts[name] = Verdict("ignore", "text, images or ids, which a forecast does not read")
    rows = columns[0].rows
    history = max(min(max(_USUAL_HISTORY, 2 * horizon), rows // 8), 1)
    reason = f"{counted(history, 'row')} forecast the next {horizon:,}"
    draft.set("forecast", {"history": history, "horizon": horizon}, reason)


def write_forecaster(draft: Draft, targets: list[Profile]) -> None:
    draft.title = f"Forecasts {', '.join(quoted(target.name) for target in targets)}."
    known = targets[0].keys[~np.isnan(targets[0].keys)]
    change = float(np.diff(known).std() / known.std()) if len(known) > 2 and known.std() else 1.0
    for_series(draft, "flatten" if draft.loss == "mse" else None, change)
