"""What a user sees of a stored run. freeze_runs.py records it in expected.json, and the tests compare with that."""

import json
from collections.abc import Mapping
from pathlib import Path

from trained_runs import run_command

import trainctl
from trainctl.store.model_file import load_model

# The parts of an ONNX file's `preprocessing` that the manual describes.
_FEATURE_KEYS = ("column", "categories", "mean", "std", "cycles")
_LAYOUT_KEYS = ("keep_missing", "history", "word_features", "tokenizers", "framing", "scale", "pixel_range")


def scores(run, *options):
    result = json.loads(run_command("eval", run, "--json", "--threads", 1, *options).stdout)
    kept = ("confusion_matrix", "outputs")
    return {key: value for key, value in result.items() if isinstance(value, int | float) or key in kept}


def predictions(run, data):
    result = trainctl.load(run, threads=1).predict(data)
    if isinstance(result, Mapping):
        return result.to_arrow().to_pydict()
    return {"predictions": result.predictions.tolist(), "outputs": result.outputs.tolist()}


def exported(run):
    import onnx

    run_command("export", run, "--out", "model.onnx")
    metadata = {entry.key: entry.value for entry in onnx.load("model.onnx").metadata_props}
    stored = json.loads(metadata["preprocessing"])

    def only(keys, mapping):
        return {key: mapping[key] for key in keys if mapping.get(key) is not None}

    return {
        "class_names": json.loads(metadata.get("class_names", "null")),
        "features": [only(_FEATURE_KEYS, feature) for feature in stored.get("features") or []],
        "layout": only(_LAYOUT_KEYS, stored["layout"]),
        "vocabularies": {
            name: only(("kind", "lowercase", "tokens"), it) for name, it in stored.get("vocabularies", {}).items()
        },
        "array_scales": stored.get("array_scales"),
        "target_scales": [only(("mean", "std"), scale) for scale in stored.get("target_scales") or []],
    }


def records(run):
    lines = Path(run, "metrics.jsonl").read_text().splitlines()
    return [{key: value for key, value in json.loads(line).items() if key != "train_seconds"} for line in lines]


def observe(folder, splits):
    """`folder` holds `run`, which this resumes, and one file or folder of new data, whose name starts with `new`."""
    run, (new,) = folder / "run", folder.glob("new*")
    seen = {
        "splits": {split: scores(run, "--split", split) for split in splits},
        "final": scores(run),
        "best": scores(run, "--weights", "best"),
        "new_scores": None if new.suffix == ".idx" else scores(run, "--data", new),  # an IDX file has no labels
        "new_predictions": predictions(run, new),
        "onnx": None if load_model(run).preprocessing.summary else exported(run),
    }
    status = trainctl.train(out=run, resume=True).status
    return seen | {
        "status": status,
        "records": records(run),
        "resumed_scores": scores(run),
        "resumed_predictions": predictions(run, new),
    }
