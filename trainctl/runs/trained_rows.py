"""The rows that `init_from`'s model has learnt from, which must not become validation.

Their keys are in its run's folder and not in the model, since they would show who is in the training data.
"""

from pathlib import Path

from trainctl.config import Config
from trainctl.core.errors import ConfigError, UsageError
from trainctl.data.identity import TrainedRows
from trainctl.runs.init_from import KEY, source_file
from trainctl.runs.sources import is_same
from trainctl.runs.stored_data import load_split
from trainctl.store.folder import CONFIG, RunFolder
from trainctl.store.model_file import described_task
from trainctl.store.tensor_file import read_metadata, read_tensors

ROWS_KIND = "rows"


def trained_rows(config: Config) -> TrainedRows | None:
    """None for a model without its run."""
    if config.init_from is None:
        return None
    path = source_file(config.init_from)
    metadata, folder = read_metadata(path), RunFolder(path.parent)
    if metadata.get("kind") != "model" or not (folder.path / CONFIG).is_file() or folder.is_imported():
        return None
    if (rows := (folder.refit if "refit" in metadata else folder).rows_file).is_file():
        return TrainedRows(**read_tensors(rows, ROWS_KIND).tensors)
    if not (config.data.folds or isinstance(config.data.validation, float)):
        return None
    try:  # the run's own data shows them, if that is as it was
        stored = load_split(described_task(path, metadata), "train", None)
        if not stored.notice:
            return stored.dataset.trained
    except UsageError:
        pass
    if any(is_same(Path(old), Path(new)) for old in folder.config().data.paths[:1] for new in config.data.paths[:1]):
        raise ConfigError(
            f"{config.data.paths[0]} has changed since that run trained on it, and the run has no record of its rows, "
            "so validation could include them. Give `data.validation` a file of other rows, or remove it.",
            KEY,
        )
    return None
