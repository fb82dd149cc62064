"""A large amount of weights that a run never trains, which it stores apart from the files that change.

They have a file of their own, whose checksum the others name. When a LoRA run ends, its model takes that file's place.
"""

import json
import shutil
from collections.abc import Collection
from pathlib import Path

from trainctl.core.arrays import Array
from trainctl.core.errors import DataError
from trainctl.core.files import FileChange, write_atomically, writing
from trainctl.core.permissions import hand_down_permissions
from trainctl.store.folder import MODELS, RunFolder
from trainctl.store.tensor_file import TensorFile, read_metadata, read_tensors, write_tensors

FROZEN_BYTES = 1 << 20  # fewer are not worth a second file
NEEDS, HOLDS = "frozen", "holds_frozen"  # in metadata: their checksum; and that with their names, as JSON


class FrozenWeights:
    """The frozen weights of the run in a folder. Until they are written or read, there are none."""

    def __init__(self, folder: RunFolder) -> None:
        self._file, self._model = folder.frozen_file, folder.path / MODELS["final"]
        self.names, self.checksum = frozenset[str](), ""

    def write(self, fixed: dict[str, Array], change: FileChange) -> None:
        if sum(tensor.nbytes for tensor in fixed.values()) >= FROZEN_BYTES:
            write_tensors(self._file, "frozen", fixed, {}, change.write)
            self.names, self.checksum = frozenset(fixed), read_metadata(change.staged(self._file))["checksum"]

    def read(self, checksum: str) -> dict[str, Array]:
        path = self._model if not self._file.exists() and HOLDS in read_metadata(self._model) else self._file
        metadata = read_metadata(path)
        tensors = read_tensors(path, "model" if HOLDS in metadata else "frozen").tensors
        found, names = json.loads(metadata[HOLDS]) if HOLDS in metadata else (metadata["checksum"], tensors)
        if found != checksum:
            raise DataError(f"{path} belongs to another run.")
        self.names, self.checksum = frozenset(names), checksum
        return {name: tensors[name] for name in names}

    def are_among(self, fixed: Collection[str]) -> bool:
        return bool(self.names) and self.names.issubset(fixed)

    @property
    def held(self) -> dict[str, str]:
        """The metadata of a model that takes their file's place."""
        return {HOLDS: json.dumps([self.checksum, sorted(self.names)])}

    def leave_to_model(self) -> None:
        with writing(self._file):
            self._file.unlink(missing_ok=True)

    def take_from_model(self) -> None:
        """Gives them their own file again, before a resumed run can replace the model."""
        if self.names and not self._file.exists():
            hand_down_permissions(self._model, self._file)
            with write_atomically(self._file) as copy, self._model.open("rb") as model:
                shutil.copyfileobj(model, copy)


def read_whole(path: Path, kind: str | None = None) -> TensorFile:
    """As `read_tensors`, with the frozen weights that a LoRA run's best model leaves out."""
    file = read_tensors(path, kind)
    if file.metadata.get("kind") != "model" or NEEDS not in file.metadata:
        return file
    try:
        frozen = FrozenWeights(RunFolder(path.parent)).read(file.metadata[NEEDS])
    except DataError as fault:
        raise DataError(
            f"{path} has only the trained tensors of a LoRA run, and needs the frozen ones from that run's folder. "
            f"{fault} Copy the whole folder, or use its {MODELS['final']}, which stands alone."
        ) from None
    return TensorFile(frozen | file.tensors, file.metadata)
