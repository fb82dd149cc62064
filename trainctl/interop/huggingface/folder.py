"""Writes an export, and replaces nothing but an earlier one."""

from collections.abc import Sequence
from pathlib import Path

from trainctl.core.errors import UsageError
from trainctl.core.files import replace_file, writing
from trainctl.interop.huggingface.export import Export
from trainctl.pretrained.hub import WEIGHTS, model_files
from trainctl.runs.sources import is_same
from trainctl.store.folder import RunFolder
from trainctl.store.ownership import EXPORT_LIST, export_list, exported_files
from trainctl.store.tensor_file import EXPORT_KIND, read_metadata, write_tensors


def write_folder(export: Export, folder: Path, overwrite: bool, sources: Sequence[Path]) -> None:
    """Only the files of an earlier export, unchanged, are replaced or deleted; with `overwrite`, others too.

    `sources` are the files that the run reads.
    """
    if folder.exists() and not folder.is_dir():
        raise UsageError(f"--out {folder} is a file. Name a folder.")
    if RunFolder(folder).checkpoints() or read_metadata(folder / WEIGHTS).get("kind") == "model":
        raise UsageError(f"--out {folder} contains a run, whose {WEIGHTS} would be lost. Choose another folder.")
    if any(source.name == WEIGHTS and is_same(folder, source.parent) for source in sources):
        raise UsageError(f"--out {folder} is the model that the run starts from. Choose another folder.")
    names, ours = [*export.weights, *export.texts], exported_files(folder, model_files(folder))
    present = [name for name in (*names, EXPORT_LIST) if (folder / name).exists() or (folder / name).is_symlink()]
    if (foreign := [name for name in present if name not in ours]) and not overwrite:
        raise UsageError(
            f"{folder / foreign[0]} exists, and was not exported by trainctl or has been changed since. Choose "
            "another --out, or add --overwrite."
        )
    with writing(folder):
        for name in names:
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
        for name in present:
            if (folder / name).is_symlink():  # as in the hub's cache: what it points to is somebody else's
                (folder / name).unlink()
    for name, tensors in export.weights.items():
        write_tensors(folder / name, EXPORT_KIND, tensors, {"format": "pt"})
    for name, text in export.texts.items():
        replace_file(folder / name, text.encode())
    with writing(folder):
        for name in set(ours) - {*names, EXPORT_LIST}:
            (folder / name).unlink()
    replace_file(folder / EXPORT_LIST, export_list(folder, names))
