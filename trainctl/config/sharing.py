"""Settings as others may see them: without the user's folders, or the names of columns that are not read."""

from collections.abc import Collection

from msgspec.structs import replace

from trainctl.config.schema import Config
from trainctl.core.settings.paths import without_folders
from trainctl.data.settings import FORECAST_KEYS, PAIR_INPUT, RENAMED_INPUT, DataSettings, as_names
from trainctl.data.spelling import column_keys
from trainctl.nn.layers.wiring import DEFAULT_INPUT, data_inputs


def shareable(config: Config) -> Config:
    """For reading only: its paths lead nowhere."""
    data = without_columns(config.data, unread_columns(config))
    data = replace(data, columns=None, group=data.group and "(a column)")
    init_from = config.init_from and replace(config.init_from, path="(a model)")
    return without_folders(replace(config, data=data, init_from=init_from))


def unread_columns(config: Config) -> list[str]:
    """Those that the config names, but that reach no layer, and neither split nor order the rows."""
    data, (inputs, ids) = config.data, inputs_beside_pair(config)
    names = inputs | {DEFAULT_INPUT} if RENAMED_INPUT in inputs else inputs
    # A lone text or id column is called `data`, whatever its name.
    own = [name for name in data.named_columns("text_columns", "id_columns") if name in names or DEFAULT_INPUT in ids]
    own += [name for name in data.named_columns("image_columns") if name in names or DEFAULT_INPUT in inputs]
    described = ("categorical", "censored", "units") if data.features is None else ("features",)
    features = data.named_columns(*described, "dates") if DEFAULT_INPUT in inputs else []
    read = _keys(
        [
            *own,
            *data.named_columns("target", "text_pair", "order_by", "group", "weight", *FORECAST_KEYS),
            *config.target_columns,
        ]
    )
    read |= _keys(features) - _keys(data.named_columns("ignore"))
    return [name for name in data.named_columns() if read.isdisjoint(_keys([name]))]


def inputs_beside_pair(config: Config) -> list[set[str]]:
    """All inputs, and those of ids. A text pair that is `data` takes that name from the other columns."""
    inputs, ids = map(_with_texts, data_inputs(config.network))
    pair = {DEFAULT_INPUT} if config.data.text_pair and PAIR_INPUT not in inputs else set()
    return [inputs - pair, ids - pair]


def _with_texts(inputs: Collection[str]) -> set[str]:
    """These inputs, and the text that each word feature is made from."""
    return {*inputs, *(name.rpartition(".")[0] or name for name in inputs)}


def _keys(names: Collection[str]) -> set[str]:
    return {column_keys(name)[1] for name in names}


def without_columns(data: DataSettings, names: Collection[str]) -> DataSettings:
    """For a table from which these columns, none of them an input or a target column, have been removed."""
    lists = {
        key: tuple(name for name in as_names(getattr(data, key)) if name not in names)
        for key in (
            "features",
            "ignore",
            "categorical",
            "dates",
            "censored",
            "text_columns",
            "image_columns",
            "id_columns",
        )
        if getattr(data, key) is not None
    }
    units = {name: unit for name, unit in (data.units or {}).items() if name not in names}
    # No `features` at all would mean every column.
    changes = {key: kept if kept or key == "features" else None for key, kept in lists.items()}
    return replace(data, units=units or None, **changes)
