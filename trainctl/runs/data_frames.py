"""Data frames in a config. They become Parquet files that the run keeps, so that resuming needs nothing else."""

import shutil
import tempfile
from collections.abc import Iterable, Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from trainctl.config import Config, LoadedConfig
from trainctl.config.sharing import without_columns
from trainctl.core.errors import ConfigError, UsageError
from trainctl.core.files import FileChange
from trainctl.data.settings import SPLITS, DataSettings, as_names
from trainctl.data.spelling import ColumnFinder
from trainctl.nn.layers.wiring import DEFAULT_INPUT, data_inputs
from trainctl.runs.sources import lands_on
from trainctl.store.folder import RunFolder

# The keys of `data` that name columns: those whose columns are always read, and the others.
_READ = ("target", "text_columns", "id_columns", "order_by", "group")
_DESCRIBING = ("features", "ignore", "categorical", "dates", "units", "censored")


class Frames:
    """They wait in a temporary folder until the run has one of its own."""

    def __init__(self, cleanup: ExitStack) -> None:
        self._cleanup = cleanup
        self._waiting: dict[str, Path] = {}  # by split

    def as_files(self, config: Any) -> Any:
        """A config as it was given, with a path in place of each frame."""
        if not isinstance(config, Mapping) or not isinstance(data := config.get("data"), Mapping):
            return config
        for split in SPLITS:
            if hasattr(data.get(split), "collect") or hasattr(data.get(split), "columns"):
                from trainctl.data.sources.frames import MemoryTable

                if data.get("source", "table") != "table":
                    raise ConfigError(f"data.{split} is a data frame, which needs source: table.")
                folder = self._cleanup.enter_context(tempfile.TemporaryDirectory(prefix="trainctl-"))
                self._waiting[split] = Path(folder, f"{split}.parquet")
                MemoryTable(f"The data frame data.{split}", data[split]).save(str(self._waiting[split]))
        return {**config, "data": {**data, **self._waiting}} if self._waiting else config

    def narrowed(self, loaded: LoadedConfig) -> LoadedConfig:
        """Removes the columns that the run will not read from its frames, and their names from its config."""
        data = loaded.config.data
        frames = {split: path for split, path in self._waiting.items() if getattr(data, split) == str(path)}
        if not frames:
            return loaded
        import pyarrow.parquet

        unread, trained_on = list[str](), None
        for split, path in frames.items():  # train comes first
            table = pyarrow.parquet.read_table(str(path), memory_map=False)
            names = table.column_names
            read = _read_columns(names, loaded.config) if trained_on is None else _columns_called(trained_on, names)
            if split == "train":
                finder = ColumnFinder(names)
                if not all(map(finder.places, _named(data, (*_READ, *_DESCRIBING)))):
                    return loaded  # the reader will say which column is missing, and which there are
                unread = [
                    name
                    for name in _named(data, _DESCRIBING)
                    if read.isdisjoint(names[at] for at in finder.places(name))
                ]
                trained_on = read
            if read:
                pyarrow.parquet.write_table(
                    table.select([i for i, name in enumerate(names) if name in read]), str(path)
                )
        return replace(loaded, config=replace(loaded.config, data=without_columns(data, unread)))

    def moved_into(self, folder: RunFolder, config: Config) -> Config:
        """The config with the places that `store` will give them."""
        used = [split for split, path in self._waiting.items() if getattr(config.data, split) == str(path)]
        self._waiting = {split: self._waiting[split] for split in used}
        for path in map(folder.frame, used):
            if any(lands_on(path, Path(source)) for source in config.data.paths):
                raise UsageError(f"This run reads {path}, and would store a data frame there. Choose another --out.")
        return replace(config, data=replace(config.data, **{s: str(folder.frame(s).resolve()) for s in used}))

    def store(self, folder: RunFolder, change: FileChange) -> None:
        for split, waiting in self._waiting.items():
            with change.write(folder.frame(split)) as target, waiting.open("rb") as source:
                shutil.copyfileobj(source, target)


def _read_columns(names: list[str], config: Config) -> set[str]:
    data = config.data
    if DEFAULT_INPUT not in data_inputs(config.network)[0]:  # no layer reads the vector of features
        features = set[str]()
    elif data.features is None:
        features = set(names) - _columns_called(as_names(data.ignore), names)
    else:
        features = _columns_called(_named(data, ("features", "dates")), names)
    return features | _columns_called(_named(data, _READ), names)


def _named(data: DataSettings, keys: Iterable[str]) -> list[str]:
    given = (getattr(data, key, None) for key in keys)
    return [name for value in given for name in (value if isinstance(value, dict) else as_names(value))]


def _columns_called(wanted: Iterable[str], names: list[str]) -> set[str]:
    finder = ColumnFinder(names)
    return {names[place] for name in wanted for place in finder.places(name)}


def with_relative_frames(config: Config, folder: RunFolder) -> Config:
    """For the run's config.yaml, so that the folder can be moved with its frames."""
    given = {split: getattr(config.data, split) for split in SPLITS}
    own = [s for s, place in given.items() if isinstance(place, str) and lands_on(folder.frame(s), Path(place))]
    places = {split: folder.frame(split).relative_to(folder.path).as_posix() for split in own}
    return replace(config, data=replace(config.data, **places))
