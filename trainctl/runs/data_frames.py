"""Data frames in a config. They become Parquet files that the run keeps, so that resuming needs nothing else."""

import os
import shutil
import tempfile
from collections.abc import Iterable, Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from trainctl.config import Config, LoadedConfig
from trainctl.config.sharing import inputs_beside_pair, unread_columns, without_columns
from trainctl.core.errors import ConfigError, UsageError
from trainctl.core.files import FileChange
from trainctl.data.settings import INPUT_KEYS, PAIR_INPUT, RENAMED_INPUT, SPLITS, DataSettings
from trainctl.data.sources.base import Reading, Request
from trainctl.data.spelling import ColumnFinder
from trainctl.nn.layers.wiring import DEFAULT_INPUT, data_inputs
from trainctl.runs.sources import lands_on
from trainctl.store.folder import RunFolder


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

        unread, trained_on = unread_columns(loaded.config), None
        for split, path in frames.items():  # train comes first
            table = pyarrow.parquet.read_table(str(path), memory_map=False)
            names = table.column_names
            if split == "train" and not _is_sound(loaded.config, names):
                return loaded  # the reader or the network will say what is missing, and what there is
            read = _read_columns(names, loaded.config) if trained_on is None else _columns_called(trained_on, names)
            trained_on = read if split == "train" else trained_on
            for name in _columns_called(data.named_columns("image_columns"), names):
                table = _with_absolute_paths(table, names.index(name), data)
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


def _with_absolute_paths(table: Any, place: int, data: DataSettings) -> Any:
    """So that the run finds its images from any working folder."""
    from trainctl.data.cells import from_texts
    from trainctl.data.encoders.category import names_in
    from trainctl.data.encoders.image import file_named
    from trainctl.data.sources.frames import MemoryTable

    name = table.column_names[place]
    frame = MemoryTable("The data frame", {name: table[name]}, Request(Reading.of(data)))
    ((cells, origin),) = frame.batches([name])
    files = (file_named(cell, frame) for (cell,) in names_in(cells[name], name, origin, frame).sequences())
    return table.set_column(place, name, from_texts(os.path.abspath(f) if os.path.isfile(f) else f for f in files))


def _is_sound(config: Config, names: list[str]) -> bool:
    """Whether every column that the config names is there, and so is every input."""
    own = {DEFAULT_INPUT, RENAMED_INPUT, PAIR_INPUT, *config.data.named_columns(*INPUT_KEYS)}
    has_inputs = all(own & {name, name.rpartition(".")[0]} for name in data_inputs(config.network)[0])
    return has_inputs and all(map(ColumnFinder(names).places, [*config.data.named_columns(), *config.target_columns]))


def _read_columns(names: list[str], config: Config) -> set[str]:
    takes_all = config.data.features is None and DEFAULT_INPUT in inputs_beside_pair(config)[0]
    offered = (
        set(names) if takes_all else _columns_called([*config.data.named_columns(), *config.target_columns], names)
    )
    return offered - _columns_called(unread_columns(config), names)


def _columns_called(wanted: Iterable[str], names: list[str]) -> set[str]:
    finder = ColumnFinder(names)
    return {names[place] for name in wanted for place in finder.places(name)}


def with_relative_frames(config: Config, folder: RunFolder) -> Config:
    """For the run's config.yaml, so that the folder can be moved with its frames."""
    given = {split: getattr(config.data, split) for split in SPLITS}
    own = [s for s, place in given.items() if isinstance(place, str) and lands_on(folder.frame(s), Path(place))]
    places = {split: folder.frame(split).relative_to(folder.path).as_posix() for split in own}
    return replace(config, data=replace(config.data, **places))
