"""A fine-tuned `pretrained` layer as a folder that `transformers` loads."""

import json
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from trainctl.core.arrays import Array
from trainctl.core.errors import UsageError
from trainctl.core.files import replace_file, writing
from trainctl.core.wording import listed
from trainctl.pretrained.hub import CONFIG, KEPT_FILES, TOKENIZER, WEIGHTS, json_object
from trainctl.pretrained.layer import Pretrained
from trainctl.pretrained.weights import own_tensors
from trainctl.runs.sources import is_same
from trainctl.store.folder import RunFolder
from trainctl.store.model_file import StoredModel
from trainctl.store.ownership import EXPORT_LIST, export_list, exported_files
from trainctl.store.tensor_file import EXPORT_KIND, DamagedFileError, read_metadata, write_tensors


@dataclass(frozen=True)
class Export:
    layer: str
    model: str  # what the layer started from
    task_class: str
    left_out: list[str]  # the other layers that have tensors
    texts: dict[str, str]  # the small files, by name
    tensors: dict[str, Array]


def export_layer(stored: StoredModel, name: str | None = None) -> Export:
    """`name` chooses among several. Adapters are merged into their matrices."""
    stored = stored.first_member("--format transformers")
    name, layer = _chosen(stored, name)
    stored, family = stored.merged(), layer.family
    network = stored.network
    renaming, theirs = family.renaming(layer.head, prefixed=layer.head), dict[str, Array]()
    for ours in own_tensors(network.tensors, name):
        theirs.update(renaming.source(ours.removeprefix(f"{name}.")).written(stored.tensors[ours]))
    norms = [key.removesuffix("running_var") for key in theirs if key.endswith(".running_var")]
    theirs |= {f"{norm}num_batches_tracked": np.zeros((), np.int64) for norm in norms}

    texts = {file: text for file, text in stored.preprocessing.published.get(name, {}).items() if file in KEPT_FILES}
    if CONFIG not in texts:
        raise DamagedFileError(stored.path, f"the {CONFIG} of {name} is missing")
    if tokenizer := stored.preprocessing.layout.tokenizers.get(network.composites[name].inputs[0]):
        texts[TOKENIZER] = tokenizer.definition
    task_class = family.task_class.replace("ForPreTraining", "ForMaskedLM") if layer.head else family.base_class
    config = json_object(texts[CONFIG], f"{stored.path}: {CONFIG}")
    config["architectures"] = [task_class]
    config.update((key, "float32") for key in config.keys() & {"dtype", "torch_dtype"})
    classes = stored.preprocessing.classes or []
    if layer.head and network.nodes[-1].name == network.node_name(name) and len(classes) == family.num_labels:
        config["id2label"] = dict(enumerate(classes))
        config["label2id"] = {label: index for index, label in enumerate(classes)}
    texts[CONFIG] = json.dumps(config, indent=2) + "\n"
    others = dict.fromkeys(tensor.partition(".")[0] for tensor in network.tensors)
    return Export(name, layer.model, task_class, [other for other in others if other != name], texts, theirs)


def _chosen(stored: StoredModel, name: str | None) -> tuple[str, Pretrained]:
    layers = {
        str(layer.name): layer for layer in stored.network.layers if isinstance(layer, Pretrained) and not layer.share
    }
    if not layers:
        raise UsageError(
            f"{stored.path} has no `pretrained` layer, the only kind that `transformers` can load. Use --format onnx."
        )
    if name not in layers and (name is not None or len(layers) > 1):
        raise UsageError(f"Choose one of the pretrained layers with --layer: {listed(layers)}.")
    name = name or next(iter(layers))
    return name, layers[name]


def write_folder(export: Export, folder: Path, overwrite: bool) -> None:
    """Only the files of an earlier export, unchanged, are replaced or deleted; with `overwrite`, others too."""
    names, ours = [WEIGHTS, *export.texts], exported_files(folder, [WEIGHTS, *KEPT_FILES])
    if folder.exists() and not folder.is_dir():
        raise UsageError(f"--out {folder} is a file. Name a folder.")
    if is_same(folder, Path(export.model)):
        raise UsageError(f"--out {folder} is the model that the run starts from. Choose another folder.")
    if RunFolder(folder).checkpoints() or read_metadata(folder / WEIGHTS).get("kind") == "model":
        raise UsageError(f"--out {folder} contains a run, whose {WEIGHTS} would be lost. Choose another folder.")
    present = [name for name in (*names, EXPORT_LIST) if (folder / name).exists() or (folder / name).is_symlink()]
    if (foreign := [name for name in present if name not in ours]) and not overwrite:
        raise UsageError(
            f"{folder / foreign[0]} exists, and was not exported by trainctl or has been changed since. Choose "
            "another --out, or add --overwrite."
        )
    with writing(folder):
        folder.mkdir(parents=True, exist_ok=True)
        for name in present:
            if (folder / name).is_symlink():  # as in the hub's cache: what it points to is somebody else's
                (folder / name).unlink()
    write_tensors(folder / WEIGHTS, EXPORT_KIND, export.tensors, {"format": "pt"})
    for name, text in export.texts.items():
        replace_file(folder / name, text.encode())
    with writing(folder):
        for name in set(ours) - {*names, EXPORT_LIST}:
            (folder / name).unlink()
    replace_file(folder / EXPORT_LIST, export_list(folder, names))
