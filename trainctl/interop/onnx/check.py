"""Runs an exported file in ONNX Runtime on a few real examples, and holds its answers against `predict`'s."""

import importlib
import importlib.util
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from trainctl.core.arrays import Array
from trainctl.core.errors import TrainctlError, UsageError
from trainctl.core.wording import counted, quoted
from trainctl.inference.rehearsal import only_errors_logged
from trainctl.interop.onnx.texts import TokenizerFile
from trainctl.interop.onnx.trials import Sample, Trial, Wanted, of_network, of_whole
from trainctl.store.model_file import StoredModel

_SPELLING = " If that row spells a category oddly, give rows with the usual spelling as --data FILE."
_TYPES = {"tensor(float)": np.float32, "tensor(double)": np.float64, "tensor(int64)": np.int64}


def check_export(
    model: StoredModel, content: bytes, tokenizers: Sequence[TokenizerFile] | None, file: Path | None
) -> str:
    """On the start of `file`, or of the training data. `tokenizers` is None for the network alone.

    Returns a sentence that says what was checked, or why nothing was. Raises if an answer differs.
    """
    needed = ["onnxruntime", *["tokenizers"] * bool(tokenizers)]
    if absent := " ".join(name for name in needed if not importlib.util.find_spec(name)):
        if file:
            raise UsageError(f"--data checks the export, which needs: pip install {absent}")
        return f"Not checked against predict, which needs: pip install {absent}"
    try:
        with only_errors_logged():  # advice on a file's cells is of no use to someone who exports
            sample = Sample(str(file), model.preprocessing) if file else Sample.of_training(model)
            trial = of_network(model, sample) if tokenizers is None else of_whole(model, sample, tokenizers)
    except UsageError as error:
        if file:
            raise
        return f"Not checked against predict: {str(error).splitlines()[0]} To check it, give examples with --data FILE."
    for name, values in _answers(content, trial).items():
        if difference := _difference(name, values, trial.wanted[name], trial.places):
            takes_names = any(own.dtype == object for own in trial.feed.values())
            raise TrainctlError(f"{difference} Nothing was written.{_SPELLING * takes_names}")
    return f"ONNX Runtime agrees with predict on {counted(len(trial.places), 'example')}."


def _answers(content: bytes, trial: Trial) -> dict[str, Array]:
    runtime = importlib.import_module("onnxruntime")
    options = runtime.SessionOptions()
    options.log_severity_level, options.intra_op_num_threads = 4, 1  # what it would log, it also raises
    try:
        session = runtime.InferenceSession(content, options, ["CPUExecutionProvider"])
        feed = {own.name: np.asarray(trial.feed[own.name], _TYPES.get(own.type)) for own in session.get_inputs()}
        return dict(zip(trial.wanted, session.run(list(trial.wanted), feed), strict=True))
    except Exception as problem:  # its errors have no narrower base
        raise TrainctlError(
            f"ONNX Runtime {runtime.__version__} cannot run the export, so nothing was written: {problem}"
        ) from problem


def _difference(name: str, found: Array, wanted: Wanted, places: list[str]) -> str:
    """The first, as a sentence; or empty."""
    values = wanted.values
    if found.ndim == 3 and values.ndim == 3:  # sequences may be padded to different widths
        steps = max(found.shape[1], values.shape[1])
        found, values = (np.pad(own, [(0, 0), (0, steps - own.shape[1]), (0, 0)]) for own in (found, values))
    agree = (found == values) | np.isinf(wanted.tolerance)
    if values.dtype.kind == "f":
        with np.errstate(invalid="ignore"):
            agree |= (np.abs(found - values) <= wanted.tolerance) | (np.isnan(found) & np.isnan(values))
    if agree.all():
        return ""
    at = tuple(np.argwhere(~agree)[0])
    return f"{places[at[0]]}: the export's {quoted(name)} is {found[at]}, but predict gives {values[at]}."
