"""A network's published tensors: finding them in safetensors files, whole or sharded, and reading them."""

import contextlib
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from safetensors import SafetensorError, safe_open

from trainctl.backend.tensor import Tensor
from trainctl.core.arrays import first_not_finite
from trainctl.core.errors import ConfigError, DataError
from trainctl.core.extras import require
from trainctl.core.wording import listed
from trainctl.nn.layers.tensors import TensorSpec
from trainctl.nn.lora import SUFFIXES
from trainctl.nn.renaming import Source
from trainctl.pretrained.families.architecture import Architecture
from trainctl.pretrained.hub import CONFIG, Repository

_TYPES = {"F32": "float32", "F16": "float16", "BF16": "bfloat16", "F64": "float64"}
_OLD_ENDINGS = {".gamma": ".weight", ".beta": ".bias"}  # of the first BERTs' norms


class _Stored(NamedTuple):
    path: Path
    name: str
    dtype: str
    shape: tuple[int, ...]


def own_tensors(names: Collection[str], layer: str) -> list[str]:
    """A pretrained layer's tensors that its file has: not its adapters, and not those that it shares."""
    return [name for name in names if name.startswith(f"{layer}.") and not name.endswith(SUFFIXES)]


class PublishedWeights:
    """Making one downloads the weights, and holds their shapes against the network's. Nothing is allocated yet."""

    def __init__(
        self,
        model: str,
        revision: str | None,
        family: Architecture,
        head: bool,
        name: str,
        specs: Mapping[str, TensorSpec],
    ) -> None:
        self._model, self._sources = model, dict[str, Source]()
        self._stored = dict(_listed(Repository.open(model, revision).weight_files()))
        renaming = family.renaming(head, any(key.startswith(f"{family.base_prefix}.") for key in self._stored))
        wanted: dict[str, tuple[int, ...]] = {}
        for ours in own_tensors(specs, name):
            self._sources[ours] = renaming.source(ours.removeprefix(f"{name}."))
            wanted |= self._sources[ours].their_shapes(specs[ours].shape)
        self._check(wanted)

    def _check(self, wanted: Mapping[str, tuple[int, ...]]) -> None:
        if missing := [name for name in wanted if name not in self._stored]:
            raise DataError(f"{self._model} is missing tensors that its {CONFIG} requires: {listed(missing, 4)}.")
        for name, shape in wanted.items():
            stored = self._stored[name]
            if stored.shape != shape:
                raise DataError(
                    f"{self._model}: {name} has the shape {stored.shape}, but its {CONFIG} requires {shape}. "
                    "The files are from different models."
                )
            if stored.dtype not in _TYPES:
                raise ConfigError(
                    f"{self._model}: {name} has the type {stored.dtype}, but only {', '.join(_TYPES.values())} are "
                    "implemented. Choose a model that is not quantized."
                )

    def load(self, tensors: Mapping[str, Tensor], skipped: Collection[str] = ()) -> None:
        for ours, source in self._sources.items():
            if ours not in skipped:
                with np.errstate(over="ignore"):
                    source.read(self._read, tensors[ours].data)
                if first_not_finite({ours: tensors[ours].storage}):
                    raise DataError(f"{self._model} is damaged: {listed(source.parts)} contains NaN or infinity.")

    def _read(self, name: str) -> Any:
        """The file is mapped again each time, so that its pages do not pile up in memory."""
        stored = self._stored[name]
        if stored.dtype == "BF16":
            require("ml_dtypes", "pretrained")  # teaches NumPy the type
        with _opened(stored.path) as file:
            return file.get_tensor(stored.name)


def _listed(paths: list[Path]) -> Iterator[tuple[str, _Stored]]:
    for path in paths:
        with _opened(path) as file:
            for name in file.keys():  # noqa: SIM118 (not a dict)
                header, (start, dot, end) = file.get_slice(name), name.rpartition(".")
                usual = start + _OLD_ENDINGS.get(dot + end, dot + end)
                yield usual, _Stored(path, name, header.get_dtype(), tuple(header.get_shape()))


@contextlib.contextmanager
def _opened(path: Path) -> Iterator[Any]:
    try:
        path.open("rb").close()  # the library reports every failure to open as a missing file
        with safe_open(path, framework="numpy") as file:
            yield file
    except OSError as problem:
        raise DataError(f"Cannot read {path}: {problem.strerror or problem}.") from None
    except SafetensorError as problem:
        raise DataError(
            f"{path} is truncated, or not a safetensors file ({problem}). Delete {path.resolve()}, and download the "
            "model again."
        ) from None
