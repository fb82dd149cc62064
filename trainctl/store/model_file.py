"""model.safetensors and best.safetensors: a network's tensors, with all that is needed to use them."""

from __future__ import annotations

import json
import logging
import os
import re
from collections.abc import Sequence
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import msgspec
import numpy as np
from msgspec.structs import replace

from trainctl.core.arrays import Array
from trainctl.core.bfloat16 import all_widened, is_bfloat16
from trainctl.core.errors import DataError, TrainctlError, UsageError
from trainctl.core.files import Writer, write_atomically
from trainctl.core.settings.base import Count
from trainctl.core.settings.convert import convert, to_plain
from trainctl.core.settings.paths import without_folders
from trainctl.data.settings import UNUSED, Folds, as_names
from trainctl.nn.ensemble import of_member, rescaled
from trainctl.nn.layers import Layer
from trainctl.nn.layers.piecewise import Rescale
from trainctl.nn.lora import Lora, merged
from trainctl.nn.losses import Contrastive
from trainctl.nn.network import Network
from trainctl.nn.outputs import check_outputs, output_layers
from trainctl.store.folder import MODELS, RunFolder, find_run
from trainctl.store.frozen import read_whole
from trainctl.store.migrate import read_pipeline
from trainctl.store.task import Task, TaskOutput, in_member_units, scales_by_output
from trainctl.store.tensor_file import DamagedFileError, write_tensors

if TYPE_CHECKING:
    from trainctl.data.pipeline import Pipeline
    from trainctl.nn.module import Module

_SHORT_FORM = ("loss", "metrics", "class_weights", "scoring")
_PATH_KEYS = ("_name_or_path", "name_or_path", "tokenizer_file", "special_tokens_map_file", "vocab_file", "merges_file")


class StoredModel(Task, frozen=True, kw_only=True):
    path: Path
    tensors: dict[str, Array]  # frozen matrices may be in bfloat16
    fingerprint: dict[str, str]  # of the data that the run had
    folds: int = 0  # of an ensemble, whose `network` holds so many copies of `member_network`
    member_network: Network | None = None
    member_scales: tuple[Rescale, ...] = ()  # from each member's own standardisation of the targets to the model's
    refit: bool = False  # it was trained on the validation split too

    def member(self, member: int) -> StoredModel:
        """A model that is no ensemble is its own member."""
        if self.member_network is None:
            return self
        own = replace(self, network=self.member_network, folds=0, member_network=None, member_scales=())
        if self.member_scales:
            own = replace(own, preprocessing=in_member_units(self.preprocessing, self.member_scales[member]))
        return replace(own, tensors=of_member(self.tensors, member))

    def scorer(self, member: int) -> StoredModel:
        """A member that takes labels as the whole model does."""
        own = self.member(member)
        if not self.member_scales:
            return own
        scales = scales_by_output(self.preprocessing, self.member_scales[member])
        return replace(own, network=rescaled(own.network, scales), preprocessing=self.preprocessing)

    def _narrowed(self, name: str, output: TaskOutput, **others: Any) -> StoredModel:
        if self.member_network is None:
            return super()._narrowed(name, output)
        scales = (scales_by_output(self.preprocessing, own).get(name) for own in self.member_scales)
        members = {"member_network": self.member_network.of_output(name), "member_scales": tuple(filter(None, scales))}
        return super()._narrowed(name, output, **members)

    def member_with(self, layer: str | None) -> tuple[StoredModel, str | None]:
        """The fold that --layer names, as in fold2.hidden, and the layer's name within it."""
        if not self.folds:
            return self, layer
        fold, _, within = (layer or "").partition(".")
        names = [f"fold{number + 1}" for number in range(self.folds)]
        if fold not in names:
            raise UsageError(
                f"The model is an ensemble of {self.folds} folds, each with layers of its own. Choose one fold, as in "
                f"--layer fold1.{layer or 'NAME'}, or train one network, with --set data.folds=null."
            )
        return self.member(names.index(fold)), within or None

    def module(self, threads: int | None = None) -> Module:
        from trainctl.nn.module import Module  # late, so that bad input is refused before the back end is imported

        module = Module(self.network, threads=threads, init=None)
        module.adopt(self.tensors)
        return module

    def merged(self) -> StoredModel:
        """The same model, with each adapter added into its matrix, and all in float32."""
        tensors = all_widened(merged(self.tensors, self.network.adapters))
        return replace(self, network=self.network.with_adapters({}), tensors=tensors)


class ModelWriter:
    def __init__(
        self,
        task: Task,
        fingerprint: dict[str, str],
        folds: int | None = None,
        member_scales: Sequence[Rescale] = (),
        refit: bool = False,
    ) -> None:
        self._task, self._fingerprint, self.has_adapters = task, fingerprint, bool(task.network.adapters)
        self._optional = {"folds": folds, "member_scales": member_scales, "refit": refit}

    @cached_property
    def _description(self) -> dict[str, str]:
        task = self._task
        settings: dict[str, Any] = {
            "network": without_folders(tuple(task.network.layers)),
            "fingerprint": self._fingerprint,
        }
        settings |= {"window": task.window} if task.window else {}
        settings |= {"adapters": task.network.adapters} if task.network.adapters else {}
        settings |= {key: value for key, value in self._optional.items() if value}
        described = {key: json.dumps(to_plain(value)) for key, value in settings.items()}
        preprocessing = _with_columns(task.preprocessing, _shareable_columns(task.preprocessing))
        if published := preprocessing.published:
            kept = {
                layer: {name: _without_paths(text) for name, text in files.items()}
                for layer, files in published.items()
            }
            preprocessing = replace(preprocessing, published=kept)
        return described | {"preprocessing": preprocessing.to_json()}

    def write(
        self,
        path: Path,
        tensors: dict[str, Array],
        epoch: int,
        updates: int,
        write: Writer = write_atomically,
        outputs: Sequence[TaskOutput] = (),
        **notes: str,
    ) -> None:
        notes |= _described_outputs(outputs or self._task.outputs)  # a threshold may be tuned after the run began
        metadata = {"epoch": str(epoch), "updates": str(updates), **self._description, **notes}
        write_tensors(path, "model", tensors, metadata, write)


def _described_outputs(outputs: Sequence[TaskOutput]) -> dict[str, str]:
    """As in a config, one output has a short form."""
    plain = to_plain(tuple(outputs))
    if len(outputs) > 1 or outputs[0].layer or outputs[0].weight != 1:
        return {"outputs": json.dumps(plain)}
    return {key: json.dumps(plain[0].get(key)) for key in _SHORT_FORM}


def _stored_outputs(metadata: dict[str, str]) -> tuple[TaskOutput, ...]:
    outputs: tuple[TaskOutput, ...]
    if "outputs" in metadata:
        kind = Annotated[tuple[TaskOutput, ...], msgspec.Meta(min_length=1)]
        outputs = convert(msgspec.json.decode(metadata["outputs"]), kind, ("outputs",))
    else:
        texts = {"scoring": "null"} | metadata  # older and imported models have none
        outputs = (convert({key: msgspec.json.decode(texts[key]) for key in _SHORT_FORM}, TaskOutput),)
    return outputs


def _with_columns(pipeline: Pipeline, columns: list[str] | None) -> Pipeline:
    return replace(pipeline, reading=replace(pipeline.reading, columns=columns))


def _shareable_columns(pipeline: Pipeline) -> list[str] | None:
    """Those that are not read keep only their places. They share a name, as a header is known by most of the names."""
    read, names = {encoder.column for encoder in pipeline.slots().values()}, pipeline.reading.columns
    neutral = f"{UNUSED}_" if UNUSED in read else UNUSED
    return names and [name if name in read or re.fullmatch(r"column\d+", name) else neutral for name in names]


def _with_own_columns(pipeline: Pipeline, folder: RunFolder) -> Pipeline:
    """Beside its run's config, a model knows every column's name again, for `group` and --keep."""
    if pipeline.reading.columns:
        with suppress(TrainctlError, OSError):
            named = _with_columns(pipeline, list(as_names(folder.config().data.columns)))
            if _shareable_columns(named) == pipeline.reading.columns:
                return named
    return pipeline


def _without_paths(text: str) -> str:
    """A pretrained model's file, without the keys in which `transformers` notes where it read the model from."""
    with suppress(ValueError, RecursionError):
        if any(f'"{key}"' in text for key in _PATH_KEYS) and isinstance(content := json.loads(text), dict):
            return json.dumps({key: value for key, value in content.items() if key not in _PATH_KEYS}, indent=2)
    return text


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
    file = read_whole(path, "model")
    model = replace(described_task(path, file.metadata), tensors=file.tensors)
    check_tensors(path, model.tensors, model.network)
    return model


def described_task(path: Path, metadata: dict[str, str]) -> StoredModel:
    """A model without its tensors."""

    def setting(key: str, annotation: Any) -> Any:
        return convert(msgspec.json.decode(metadata[key]), annotation, (key,))

    try:
        preprocessing = _with_own_columns(read_pipeline(metadata["preprocessing"]), RunFolder(path.parent))
        adapters = setting("adapters", dict[str, Lora]) if "adapters" in metadata else {}
        outputs = _stored_outputs(metadata)
        layers = setting("network", tuple[Layer, ...])
        check_outputs(outputs, layers)
        network = Network(layers, preprocessing.inputs, adapters=adapters, outputs=output_layers(outputs))
        window = setting("window", Count) if isinstance(outputs[0].loss, Contrastive) else 0
        folds = setting("folds", Folds) if "folds" in metadata else 0
        scales = setting("member_scales", tuple[Rescale, ...]) if "member_scales" in metadata else ()
        if scales and (len(scales) != folds or preprocessing.target_std is None):
            raise DamagedFileError(path, "its member_scales do not fit its folds and targets")
        return StoredModel(
            network=Task(network, preprocessing, outputs).ensemble(folds, scales) if folds else network,
            member_scales=scales,
            refit="refit" in metadata,
            member_network=network if folds else None,
            folds=folds,
            preprocessing=preprocessing,
            outputs=outputs,
            window=window,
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
    found = {name: (np.dtype("f") if is_bfloat16(own) else own.dtype, own.shape) for name, own in tensors.items()}
    if found != expected:
        name = min(name for name in found.keys() | expected.keys() if found.get(name) != expected.get(name))
        raise DamagedFileError(path, f"its tensor {name} does not fit its network")
