"""model.safetensors and best.safetensors: a network's tensors, with all that is needed to use them."""

from __future__ import annotations

import json
import logging
import os
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

import msgspec
import numpy as np
from msgspec.structs import replace

from trainctl.core.arrays import Array
from trainctl.core.errors import DataError, UsageError
from trainctl.core.settings.base import NonNegative
from trainctl.core.settings.convert import convert, to_plain
from trainctl.data.preprocess.preprocessing import Preprocessing
from trainctl.data.settings import Folds
from trainctl.nn.ensemble import ensemble_of, of_member
from trainctl.nn.layers import Layer
from trainctl.nn.lora import Lora, merged
from trainctl.nn.losses import Loss
from trainctl.nn.network import Network
from trainctl.pretrained import Pretrained
from trainctl.store.folder import MODELS, RunFolder, find_run
from trainctl.store.task import Task
from trainctl.store.tensor_file import DamagedFileError, read_tensors, write_tensors
from trainctl.training.metrics import Metric

if TYPE_CHECKING:
    from trainctl.nn.module import Module


class StoredModel(Task, frozen=True):
    path: Path
    tensors: dict[str, Array]
    fingerprint: dict[str, str]  # of the data that the run had
    folds: int = 0  # of an ensemble, whose `network` holds so many copies of `member_network`
    member_network: Network | None = None

    def member(self, member: int) -> StoredModel:
        """A model that is no ensemble is its own member."""
        if self.member_network is None:
            return self
        tensors = of_member(self.tensors, member)
        return replace(self, network=self.member_network, tensors=tensors, folds=0, member_network=None)

    def first_member(self, purpose: str) -> StoredModel:
        if self.folds:
            logging.getLogger("trainctl").warning(
                "%s uses only the first of the model's %d folds.", purpose, self.folds
            )
        return self.member(0)

    def module(self, threads: int | None = None) -> Module:
        from trainctl.nn.module import Module  # late, so that bad input is refused before the back end is imported

        module = Module(self.network, loss=self.loss, threads=threads, init=None)
        module.adopt(self.tensors)
        return module

    def merged(self) -> StoredModel:
        """The same model, with each adapter added into its matrix."""
        adapters = self.network.adapters
        return replace(self, network=self.network.with_adapters({}), tensors=merged(self.tensors, adapters))


class ModelWriter:
    def __init__(self, task: Task, fingerprint: dict[str, str], folds: int | None = None) -> None:
        self._task, self._fingerprint, self._folds = task, fingerprint, folds

    @cached_property
    def _description(self) -> dict[str, str]:
        task = self._task
        weights = None if task.class_weights is None else task.class_weights.tolist()
        settings = {
            "network": [
                layer.without_path() if isinstance(layer, Pretrained) else layer for layer in task.network.layers
            ],
            "loss": task.loss,
            "metrics": task.metrics,
            "class_weights": weights,
            "fingerprint": self._fingerprint,
        }
        settings |= {"adapters": task.network.adapters} if task.network.adapters else {}
        settings |= {"folds": self._folds} if self._folds else {}
        described = {key: json.dumps(to_plain(value)) for key, value in settings.items()}
        return described | {"preprocessing": task.preprocessing.to_json()}

    def write(self, path: Path, tensors: dict[str, Array], epoch: int, updates: int, **notes: str) -> None:
        metadata = {"epoch": str(epoch), "updates": str(updates), **self._description, **notes}
        write_tensors(path, "model", tensors, metadata)


def model_path(run: str | os.PathLike[str] | None, weights: str = "final") -> Path:
    """The model file of a run folder, or of the newest run; or the file itself."""
    if weights not in MODELS:
        raise UsageError(f"weights must be 'final' or 'best', not {weights!r}.")
    if run is not None and Path(run).is_file():
        if weights == "best" and Path(run).name != MODELS["best"]:
            raise UsageError(f"{run} is a single model file. To choose the best weights, name the run's folder.")
        if Path(run).name == MODELS["final"] and RunFolder(Path(run).parent).is_resumed_and_unfinished():
            logging.getLogger("trainctl").warning("%s is out of date: its run was resumed, and has not ended.", run)
        return Path(run)
    if run is not None and Path(run).suffix == ".safetensors" and not Path(run).exists():
        raise UsageError(f"{run} does not exist.")
    folder = find_run(run)
    path = folder.path / MODELS[weights]
    if path.exists() and weights == "final" and folder.is_resumed_and_unfinished():
        raise UsageError(
            f"{folder.path} was resumed and has not ended, so its {path.name} is out of date. Run "
            f"`{folder.resume_command}`, or name that file to use it anyway."
        )
    if path.exists():
        return path
    if weights == "best":
        raise UsageError(
            f"{folder.path} has no {path.name}. A run has one after its first epoch, if it has data.validation or "
            "train.early_stopping to judge epochs by."
        )
    best = f", or use {folder.path / MODELS['best']}" if (folder.path / MODELS["best"]).exists() else ""
    raise UsageError(f"{folder.path} has no {path.name}: the run has not ended. Run `{folder.resume_command}`{best}.")


def load_model(run: str | os.PathLike[str] | None = None, weights: str = "final") -> StoredModel:
    path = model_path(run, weights)
    file = read_tensors(path, "model")
    model = replace(described_task(path, file.metadata), tensors=file.tensors)
    check_tensors(path, model.tensors, model.network)
    return model


def described_task(path: Path, metadata: dict[str, str]) -> StoredModel:
    """A model without its tensors."""

    def setting(key: str, annotation: Any) -> Any:
        return convert(msgspec.json.decode(metadata[key]), annotation, (key,))

    try:
        preprocessing = Preprocessing.from_json(metadata["preprocessing"])
        adapters = setting("adapters", dict[str, Lora]) if "adapters" in metadata else {}
        network = Network(setting("network", tuple[Layer, ...]), preprocessing.inputs, adapters=adapters)
        class_weights = setting("class_weights", tuple[NonNegative, ...] | None)
        loss, folds = setting("loss", Loss), setting("folds", Folds) if "folds" in metadata else 0
        return StoredModel(
            network=ensemble_of(network, folds, loss) if folds else network,
            member_network=network if folds else None,
            folds=folds,
            preprocessing=preprocessing,
            loss=loss,
            metrics=setting("metrics", tuple[Metric, ...]),
            class_weights=None if class_weights is None else np.array(class_weights),
            path=path,
            tensors={},
            fingerprint=setting("fingerprint", dict[str, str]) if "fingerprint" in metadata else {},
        )
    except KeyError as key:
        raise DamagedFileError(path, f"its metadata is missing {key}") from None
    except (msgspec.DecodeError, RecursionError) as problem:
        raise DamagedFileError(path, f"its metadata is not JSON ({problem})") from None
    except UsageError as problem:
        raise DataError(f"{path} describes a model that this trainctl cannot use. {problem}") from None


def check_tensors(path: Path, tensors: dict[str, Array], network: Network) -> None:
    expected = {name: (np.dtype(np.float32), tuple(spec.shape)) for name, spec in network.tensors.items()}
    found = {name: (tensor.dtype, tensor.shape) for name, tensor in tensors.items()}
    if found != expected:
        name = min(name for name in found.keys() | expected.keys() if found.get(name) != expected.get(name))
        raise DamagedFileError(path, f"its tensor {name} does not fit its network")
