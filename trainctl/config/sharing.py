"""Settings as others may see them: without the user's folders, or the names of columns that are not read."""

from collections.abc import Collection

from msgspec.structs import replace

from trainctl.config.schema import Config
from trainctl.core.settings.paths import without_folders
from trainctl.data.settings import DataSettings, as_names


def shareable(config: Config) -> Config:
    """For reading only: its paths lead nowhere."""
    data = without_columns(config.data, as_names(config.data.ignore))
    return without_folders(replace(config, data=replace(data, columns=None)))


def without_columns(data: DataSettings, names: Collection[str]) -> DataSettings:
    """For a table from which these columns, none of them an input or a target column, have been removed."""
    lists = {
        key: tuple(name for name in as_names(getattr(data, key)) if name not in names)
        for key in ("features", "ignore", "categorical", "dates", "censored")
        if getattr(data, key) is not None
    }
    units = {name: unit for name, unit in (data.units or {}).items() if name not in names}
    # No `features` at all would mean every column.
    changes = {key: kept if kept or key == "features" else None for key, kept in lists.items()}
    return replace(data, units=units or None, **changes)
