"""Data frames in a config. They become Parquet files that the run keeps, so that resuming needs nothing else."""

import shutil
import tempfile
from collections.abc import Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from trainctl.config import Config
from trainctl.core.errors import ConfigError, UsageError
from trainctl.core.files import write_atomically, writing
from trainctl.data.settings import SPLITS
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
            if hasattr(data.get(split), "columns"):
                from trainctl.data.formats.table.frames import MemoryTable

                if data.get("source", "table") != "table":
                    raise ConfigError(f"data.{split} is a data frame, which needs source: table.")
                folder = self._cleanup.enter_context(tempfile.TemporaryDirectory(prefix="trainctl-"))
                self._waiting[split] = Path(folder, f"{split}.parquet")
                MemoryTable(f"The data frame data.{split}", data[split]).save(str(self._waiting[split]))
        return {**config, "data": {**data, **self._waiting}} if self._waiting else config

    def moved_into(self, folder: RunFolder, config: Config) -> Config:
        """The config with the places that `store` will give them."""
        used = [split for split, path in self._waiting.items() if getattr(config.data, split) == str(path)]
        self._waiting = {split: self._waiting[split] for split in used}
        for path in map(folder.frame, used):
            if any(lands_on(path, Path(source)) for source in config.data.paths):
                raise UsageError(f"This run reads {path}, and would store a data frame there. Choose another --out.")
        return replace(config, data=replace(config.data, **{s: str(folder.frame(s).resolve()) for s in used}))

    def store(self, folder: RunFolder) -> None:
        for split, waiting in self._waiting.items():
            with writing(folder.frame(split)):
                folder.frame(split).parent.mkdir(exist_ok=True)
            with write_atomically(folder.frame(split)) as target, waiting.open("rb") as source:
                shutil.copyfileobj(source, target)


def with_relative_frames(config: Config, folder: RunFolder) -> Config:
    """For the run's config.yaml, so that the folder can be moved with its frames."""
    given = {split: getattr(config.data, split) for split in SPLITS}
    own = [s for s, place in given.items() if isinstance(place, str) and lands_on(folder.frame(s), Path(place))]
    places = {split: folder.frame(split).relative_to(folder.path).as_posix() for split in own}
    return replace(config, data=replace(config.data, **places))
