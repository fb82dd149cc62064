"""Settings as others may see them: without the user's folders, or the names of columns that are not read."""

from collections.abc import Collection

from msgspec.structs import replace

from trainctl.config.schema import Config
from trainctl.core.settings.paths import without_folders
from trainctl.data.settings import DataSettings, as_names
from trainctl.data.spelling import column_keys
from trainctl.nn.layers.wiring import DEFAULT_INPUT, data_inputs


def shareable(config: Config) -> Config:
    """For reading only: its paths lead nowhere."""
    data = without_columns(config.data, [*as_names(config.data.ignore), *_unread(config)])
    data = replace(data, columns=None, group=data.group and "(a column)")
    init_from = config.init_from and replace(config.init_from, path="(a model)")
    return without_folders(replace(config, data=data, init_from=init_from))


def _unread(config: Config) -> list[str]:
    """The columns that the config describes, but that reach no layer."""
    data, (inputs, ids) = config.data, data_inputs(config.network)
    own = [*as_names(data.text_columns), *as_names(data.id_columns)]
    read = [*as_names(data.target), *as_names(data.order_by), *inputs, *(name.rpartition(".")[0] for name in inputs)]
    described = [*as_names(data.categorical), *as_names(data.censored), *(data.units or ())]
    if DEFAULT_INPUT in ids:  # as a lone text or id column is called
        read += own
    elif DEFAULT_INPUT in inputs:
        read += [*(described if data.features is None else as_names(data.features)), *as_names(data.dates)]
    keys = {column_keys(name)[1] for name in read}
    return [
        n for n in (*own, *described, *as_names(data.features), *as_names(data.dates)) if column_keys(n)[1] not in keys
    ]


def without_columns(data: DataSettings, names: Collection[str]) -> DataSettings:
    """For a table from which these columns, none of them an input or a target column, have been removed."""
    lists = {
        key: tuple(name for name in as_names(getattr(data, key)) if name not in names)
        for key in ("features", "ignore", "categorical", "dates", "censored", "text_columns", "id_columns")
        if getattr(data, key) is not None
    }
    units = {name: unit for name, unit in (data.units or {}).items() if name not in names}
    # No `features` at all would mean every column.
    changes = {key: kept if kept or key == "features" else None for key, kept in lists.items()}
    return replace(data, units=units or None, **changes)
