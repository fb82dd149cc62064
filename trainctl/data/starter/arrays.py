"""The starter configs for arrays and pictures."""

import os

import numpy as np

from trainctl.core.errors import DataError
from trainctl.core.examples import Array
from trainctl.core.wording import counted
from trainctl.data.arrays import LABELS, LENGTHS, wanted_keys
from trainctl.data.layout import DataNeeds
from trainctl.data.loading import load_dataset
from trainctl.data.pictures import picture_shape
from trainctl.data.settings import DataSettings
from trainctl.data.sources.idx import beside
from trainctl.data.sources.images import SPLIT_FOLDERS, labelled_files
from trainctl.data.sources.npz import open_arrays
from trainctl.data.starter.draft import Draft, dense_layers, image_layers, recurrent_layers, scalar, text_layers

_LONGEST_SIDE = 64
_SAMPLED_PICTURES = 200


def suggest_for_pictures(path: str) -> Draft:
    folders = {"train": path}
    if os.path.isdir(os.path.join(path, "train")) and _has_folders(os.path.join(path, "train")):
        for split, names in SPLIT_FOLDERS.items():
            if found := [name for name in names if _has_folders(os.path.join(path, name))]:
                folders[split] = os.path.join(path, found[0])
    files, labels = labelled_files(folders["train"], quiet=True)
    shapes = np.array([picture_shape(file) for file in files[:: len(files) // _SAMPLED_PICTURES + 1]])
    size = np.median(shapes[:, 1:], axis=0)
    height, width = (max(round(side), 1) for side in size * min(_LONGEST_SIDE / size.max(), 1))
    data = ["source: images", *(f"{split}: {scalar(folder)}" for split, folder in folders.items())]
    data.append(f"shape: [{shapes[:, 0].max()}, {height}, {width}]  # channels, height, width; pictures are resized")
    title = f"Sorts pictures into {counted(len(set(labels)), 'class', 'classes')}, learnt from {len(files):,} of them."
    return _for_images(Draft(title, len(files), data), height, width)


def suggest_for_idx(path: str) -> Draft:
    files = beside(path)
    dataset = load_dataset(DataSettings(source="idx", train=files), DataNeeds())
    shape, count = dataset.preprocessing.inputs["data"], len(dataset.splits["train"])
    data = ["source: idx", f"train: {{images: {scalar(path)}, labels: {scalar(files.labels or '')}}}"]
    draft = Draft(f"Classifies {counted(count, 'example')}, each of them {shape}.", count, data, dense_layers())
    return _for_images(draft, *shape.dims[1:]) if shape.kind == "image" else draft


def suggest_for_arrays(path: str) -> Draft:
    with open_arrays(path) as stored:
        headers = {key: array.header for key, array in stored.items()}
        wanted_keys(path, headers, {"x": None}, labels=True)
        count, *dims = headers["x"].shape
        x, y = stored["x"].take(max(2**22 * count // headers["x"].bytes, 1)), stored[LABELS].take(count)
        ragged = LENGTHS in stored
    draft = Draft(f"Learns y from x, in {counted(count, 'example')}.", count, ["source: npz", f"train: {scalar(path)}"])
    per_step = (
        y.ndim > 1
        and y.shape[1:2] == x.shape[1:2]
        and (y.ndim == 3 or ragged or len(dims) == 2 or (_is_whole(y) and y.max() > 1))
    )
    if y.dtype.kind not in "US" and not (_is_whole(y) and len(np.unique(y)) <= max(y.size / 4, 2)):
        draft.predict_numbers()
    elif y.dtype.kind not in "US" and y.ndim > 1 + per_step and y.shape[-1] > 1:
        draft.loss, draft.metrics = "sigmoid_cross_entropy", "[accuracy]"
        if (y.sum(-1) == 1).all():
            draft.loss += "  # y looks one-hot: for one class each, save y.argmax(-1) and use softmax_cross_entropy"
    draft.data += ["buckets: auto  # a batch holds sequences of similar length"] * ragged
    if len(dims) == 1 and x.dtype.kind in "iu" and (ragged or per_step):
        with open_arrays(path) as stored:
            ids = max(int(stored["x"].take(4096).max()) for _ in range(0, count, 4096)) + 1
        embedding = f"{{type: embedding, input_dim: {ids}, output_dim: 64}}"
        draft.layers = [embedding, *(recurrent_layers() if per_step else text_layers()[1:])]
        draft.updates, draft.epoch_range = 1500, (3, 30)
        return draft
    finite = np.abs(x[np.isfinite(x)].astype(np.float64))
    if (largest := finite.max(initial=0)) > 10:
        draft.data.append(f"scale: {1 / (255 if x.dtype == np.uint8 else largest):.6g}  # brings x to about 1")
    if len(dims) == 2 and x.dtype == np.uint8 and not ragged and not per_step:
        dims = [1, *dims]
        draft.data.append(f"shape: {dims}  # bytes are taken for a grey image")
    if len(dims) > 3 or (len(dims) == 3 and dims[2] <= 4 < dims[0]):
        raise DataError(f"{path}: x is {x.shape[1:]} per example. Images are (C, H, W): save x.transpose(0, 3, 1, 2).")
    if len(dims) == 3:
        return _for_images(draft, *dims[1:])
    draft.layers = dense_layers(64 if count < 20_000 else 128)
    if len(dims) == 2 or ragged:
        draft.layers = recurrent_layers() + ["global_max_pool"] * (not per_step)
        draft.updates, draft.epoch_range = 2000, (3, 60)
    return draft


def _is_whole(values: Array) -> bool:
    return values.dtype.kind not in "US" and bool(((values >= -1) & (values == np.floor(values))).all())


def _has_folders(path: str) -> bool:
    return bool(next(os.walk(path), ("", [], []))[1])


def _for_images(draft: Draft, height: int, width: int) -> Draft:
    draft.layers, draft.learning_rate = image_layers(height, width), 0.002
    draft.updates, draft.epoch_range = 2000, (4, 40)
    return draft
