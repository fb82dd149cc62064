"""A network's published tensors: finding them in safetensors files, whole or sharded, and reading them."""

import base64
import contextlib
import functools
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from safetensors import SafetensorError, safe_open
from safetensors.numpy import load, save

from trainctl.backend.tensor import Tensor
from trainctl.core.arrays import Array
from trainctl.core.bfloat16 import BFLOAT16, SAFETENSORS_NAME, is_finite, map_bfloat16, read_bfloat16, widened
from trainctl.core.errors import ConfigError, DataError
from trainctl.core.wording import listed
from trainctl.nn.layers.tensors import ADAPTER_SUFFIXES, TensorSpec
from trainctl.nn.renaming import Dims, Source
from trainctl.pretrained.families.architecture import Architecture
from trainctl.pretrained.hub import CONFIG, Repository

POOLER = "pooler"  # beside a model's stored files: its pooler's tensors, as safetensors in base64
_TYPES = {"F32": "float32", "F16": "float16", "BF16": "bfloat16", "F64": "float64"}
_OLD_ENDINGS = {".gamma": ".weight", ".beta": ".bias"}  # of the first BERTs' norms


class _Stored(NamedTuple):
    path: Path
    name: str
    dtype: str
    shape: tuple[int, ...]


def own_tensors(names: Collection[str], layer: str) -> list[str]:
    """A pretrained layer's tensors that its file has: not its adapters, and not those that it shares."""
    return [name for name in names if name.startswith(f"{layer}.") and not name.endswith(ADAPTER_SUFFIXES)]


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
        self._model, self.sources = model, dict[str, Source]()
        self.family, self.specs = family, specs
        self._stored = _listed(Repository.open(model, revision), family.module_folders if head else ())
        renaming = family.renaming(head, any(key.startswith(f"{family.base_prefix}.") for key in self._stored))
        wanted: dict[str, tuple[int, ...]] = {}
        for ours in own_tensors(specs, name):
            self.sources[ours] = renaming.source(ours.removeprefix(f"{name}."))
            wanted |= self.sources[ours].their_shapes(specs[ours].shape)
        for ours, again in family.tied_names.items() if head else ():
            self._check_tied(renaming.source(ours).parts[0], again)
        self._check(wanted)
        self.names: Collection[str] = self.sources.keys()
        self.in_bfloat16: Collection[str] = {
            ours
            for ours, source in self.sources.items()
            if not source.offset and {self._stored[part].dtype for part in source.parts} == {SAFETENSORS_NAME}
        }

    def _check_tied(self, name: str, again: str) -> None:
        """A file may store a shared matrix under either name, or both."""
        if again not in self._stored:
            return
        first, second = self._stored.setdefault(name, self._stored[again]), self._stored[again]
        if (
            first != second
            and {first.dtype, second.dtype} <= _TYPES.keys()
            and not np.array_equal(_read(first), _read(second))
        ):
            raise DataError(
                f"{self._model} has tie_word_embeddings: true, but its weights have a {again} that differs from "
                f"{name}. To use both, as `transformers` does, set tie_word_embeddings to false in its {CONFIG}."
            )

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

    def load(self, tensors: Mapping[str, Tensor], changes: Mapping[str, tuple[Array, Array]] | None = None) -> None:
        """`changes` go by the file's names: two matrices whose product is added."""
        added, mapped = changes or {}, functools.cache(map_bfloat16)

        def changed(name: str) -> Array:
            return _read(self._stored[name]) + np.matmul(*added[name]) if name in added else _read(self._stored[name])

        for ours in filter(tensors.__contains__, self.sources):
            source, tensor = self.sources[ours], tensors[ours]
            if ours in self.in_bfloat16 and added.keys().isdisjoint(source.parts):
                tensor.data = self._unwidened(source, tensor.shape, mapped)
            else:
                with np.errstate(over="ignore"):
                    source.read(changed, tensor.data)
            if not is_finite(tensor.stored()):
                raise DataError(f"{self._model} is damaged: {listed(source.parts)} contains NaN or infinity.")

    def _unwidened(self, source: Source, shape: Dims, mapped: Callable[[Path], dict[str, Array]]) -> Array:
        """Where it lies in the file, if it lies there as it does here."""
        first = self._stored[source.parts[0]]
        if first.shape == shape and not source.transposed:
            return mapped(first.path)[first.name]
        values = np.empty(shape, BFLOAT16)
        source.read(lambda name: read_bfloat16(*self._stored[name][:2]), values)
        return values

    def differing(self, tensors: Mapping[str, Array]) -> list[str]:
        """Those that are not as they were published."""
        found = []
        for ours, source in self.sources.items():
            source.read(lambda name: _read(self._stored[name]), published := np.empty(tensors[ours].shape, "f"))
            found += [] if np.array_equal(published, widened(tensors[ours])) else [ours]
        return found


def tensors_in(path: Path) -> dict[str, Array]:
    """All of a small file's, as float32."""
    stored = _headers(path)
    if odd := [found for found in stored if found.dtype not in _TYPES]:
        raise DataError(f"{path}: {odd[0].name} has the type {odd[0].dtype}, which is not implemented.")
    return {found.name: _read(found).astype(np.float32) for found in stored}


def packed_pooler(repository: Repository, family: Architecture) -> str | None:
    """The dense layer that `transformers` applies to the first token of a model without a head, if the file has it."""
    found = {name.removeprefix(f"{family.base_prefix}."): stored for name, stored in _listed(repository).items()}
    names = ("pooler.dense.weight", "pooler.dense.bias")
    if not all(name in found and found[name].dtype in _TYPES for name in names):
        return None
    return base64.b64encode(save({name: _read(found[name]).astype(np.float32) for name in names})).decode()


def unpacked_pooler(packed: str) -> dict[str, Array]:
    """Raises ValueError if it is damaged."""
    try:
        return load(base64.b64decode(packed))
    except (SafetensorError, KeyError) as problem:
        raise ValueError(problem) from None


def _read(stored: _Stored) -> Any:
    """The file is mapped again each time, so that its pages do not pile up in memory."""
    if stored.dtype == SAFETENSORS_NAME:
        return widened(read_bfloat16(stored.path, stored.name))
    with _opened(stored.path) as file:
        return file.get_tensor(stored.name)


def _listed(repository: Repository, modules: Sequence[str] = ()) -> dict[str, _Stored]:
    """A tensor in a module's folder has the name FOLDER/NAME."""
    found = {}
    for path in repository.weight_files(modules):
        folder = "" if path.parent == repository.folder else f"{path.parent.name}/"
        for stored in _headers(path):
            start, dot, end = stored.name.rpartition(".")
            found[folder + start + _OLD_ENDINGS.get(dot + end, dot + end)] = stored
    return found


def _headers(path: Path) -> list[_Stored]:
    with _opened(path) as file:
        slices = {name: file.get_slice(name) for name in file.keys()}  # noqa: SIM118 (not a dict)
        return [_Stored(path, name, own.get_dtype(), tuple(own.get_shape())) for name, own in slices.items()]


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
