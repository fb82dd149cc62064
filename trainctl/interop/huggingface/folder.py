"""Writes an export, and replaces nothing but an earlier one."""

from collections.abc import Sequence
from pathlib import Path

from trainctl.core.errors import UsageError
from trainctl.core.files import change_together, clear_up, replace_file
from trainctl.interop.huggingface.export import Export
from trainctl.pretrained.hub import CONFIG, WEIGHTS, model_files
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
    clear_up(folder)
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
    with change_together(folder) as change:
        # Nothing loads a folder without its config, so that goes first and comes last. What a link points to, as in
        # the hub's cache, is somebody else's.
        for name in sorted({*present, *ours}, key=lambda name: name != CONFIG):
            change.remove(folder / name)
        for name, tensors in export.weights.items():
            write_tensors(folder / name, EXPORT_KIND, tensors, {"format": "pt"}, change.write)
        for name in sorted(export.texts, key=lambda name: name == CONFIG):
            replace_file(folder / name, export.texts[name].encode(), change.write)
        listed = export_list({name: change.staged(folder / name) for name in names})
        replace_file(folder / EXPORT_LIST, listed, change.write)
