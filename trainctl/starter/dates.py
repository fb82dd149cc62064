"""The order of day and month, for a starter config."""

import numpy as np

from trainctl.core.wording import quoted
from trainctl.data.dates import DayOrder, moment_of, parse
from trainctl.starter.draft import Draft
from trainctl.starter.profile import Profile


def write_day_order(draft: Draft, columns: list[Profile]) -> None:
    """If a column does not show it. The other columns decide, or else the reading with the more even steps."""
    orders = [DayOrder().seeing(column.cells()) for column in columns]
    shown = {order.shown for order in orders} - {None}
    for column, order in zip(columns, orders, strict=True):
        if order.shown is None and order.unclear and not order.dotted and "day_first" not in draft.data:
            day_first = shown.pop() if shown else _longest_step(column, True) < _longest_step(column, False)
            draft.data["day_first"] = day_first
            found = (
                f"{quoted(order.unclear)} in {quoted(column.name)} is read with the {'day' if day_first else 'month'}"
            )
            draft.doubt("day_first", f"{found} first; if that is wrong, change `day_first`")


def _longest_step(column: Profile, day_first: bool) -> float:
    moments = [moment_of(date, None) for cell in column.cells() if (date := parse(cell, day_first))]
    return float(np.diff(np.sort(moments)).max(initial=0))
