"""The files that a run reads, on which no output may land."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from trainctl.config import LoadedConfig
from trainctl.core.errors import DataError, UsageError
from trainctl.data.sources.folders import is_image
from trainctl.pretrained.layer import Pretrained
from trainctl.store.folder import CONFIG, MODELS, OWN_FILES, RunFolder


def source_paths(loaded: LoadedConfig) -> list[Path]:
    """Its configs, data and `init_from` and pretrained models."""
    config = loaded.config
    start = [Path(config.init_from.path)] if config.init_from else []
    published = [layer for layer in config.network if isinstance(layer, Pretrained)]
    start += [Path(place) for layer in published for place in (layer.model, layer.adapter) if place]
    models = [path / MODELS["final"] if path.is_dir() else path for path in start]
    return [*map(Path, loaded.files), *map(Path, config.data.paths), *models]


@contextmanager
def advising_on_moved_data(loaded: LoadedConfig) -> Iterator[None]:
    """A run names its data by absolute paths, which moving a project leaves behind."""
    try:
        yield
    except DataError as error:
        gone = {key: path for key, path in loaded.config.data.paths_by_key.items() if not os.path.exists(path)}
        if str(error).startswith(tuple(gone.values())):
            options = " ".join(f"--set data.{key}=PATH" for key in gone)
            error.add_note(f"If the data has moved, give its new place with {options}, or in the run's {CONFIG}.")
        raise


def lands_on(output: Path, source: Path) -> bool:
    """Whether writing `output` would change what is read from `source`: a file, or a folder of images or arrays."""
    target = Path(os.path.realpath(output))
    if source.is_dir():
        return (is_image(target.name) or target.suffix == ".npy") and any(is_same(p, source) for p in target.parents)
    return is_same(target, source)


def is_same(one: Path, other: Path) -> bool:
    """Names cannot tell: there are hard links, and file systems that ignore case."""
    return os.path.realpath(one) == os.path.realpath(other) or (one.exists() and other.exists() and one.samefile(other))


def check_sources_spared(folder: RunFolder, loaded: LoadedConfig) -> None:
    """A run may not replace what it reads. It may start again from its own config.yaml and its stored frames."""
    restarts = loaded.files[-1:] and lands_on(folder.path / CONFIG, Path(loaded.files[-1]))
    own = [
        *folder.checkpoints().values(),
        folder.frozen_file,
        folder.rows_file,
        *(folder.path / name for name in OWN_FILES),
    ]
    for path in own + folder.refit.files():
        if any(lands_on(path, source) for source in source_paths(loaded)) and not (restarts and path.name == CONFIG):
            raise UsageError(f"This run reads {path}, and would replace it. Choose another --out.")
