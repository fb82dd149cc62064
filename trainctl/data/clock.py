"""A moment is a float: the seconds since 1970, on the clock of the data."""

import datetime as dt

DAY = 86_400
EPOCH = dt.datetime(1970, 1, 1)


def written(moment: float) -> str:
    """As ISO 8601 has it, without a time of midnight."""
    date = EPOCH + dt.timedelta(seconds=min(max(moment, -719_162 * DAY), 2_932_896 * DAY))  # years 1 to 9999
    return str(date).removesuffix(" 00:00:00")
