"""An imported model as a run folder: its model file, and a config that fine-tunes it."""

import logging
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from msgspec.structs import replace

from trainctl.config import Config, load_config
from trainctl.config.dumping import dump_briefly
from trainctl.config.yaml_reader import MAX_FILE_BYTES, read_text
from trainctl.core.arrays import Array, first_not_finite
from trainctl.core.errors import OUTPUT, ConfigError, DataError, UsageError
from trainctl.core.files import change_together, replace_file
from trainctl.core.machine import require_memory
from trainctl.core.settings.convert import convert
from trainctl.core.shapes import Shape
from trainctl.core.wording import counted, listed
from trainctl.data.encoders.array import ArrayEncoder
from trainctl.data.encoders.indices import IndexEncoder
from trainctl.data.infer import infer
from trainctl.data.needs import DEFAULT_INPUT
from trainctl.data.pipeline import Pipeline
from trainctl.data.sources.arrays import MemoryArrays
from trainctl.data.sources.base import ARRAY, LABELS, Reading, Request
from trainctl.interop.mxnet.builder import MOST_VALUES
from trainctl.interop.mxnet.params import Params, read_params
from trainctl.interop.mxnet.symbol import Symbol, read_symbol
from trainctl.interop.mxnet.translation import Translation, translate
from trainctl.interop.mxnet.values import MOST_AXES
from trainctl.nn.layers import Layer
from trainctl.nn.losses import Loss
from trainctl.nn.network import Network
from trainctl.nn.renaming import Dims
from trainctl.store.folder import CONFIG, IMPORTED_FROM, MODELS, RunFolder
from trainctl.store.model_file import ModelWriter
from trainctl.store.task import Task, TaskOutput, data_needs
from trainctl.training.metrics import default_metrics

TRAINING_FILE = "train.npz"  # where the config looks for data, beside itself
_SQUASHING = ("activation", "batch_norm", "clip", "l2_normalize", "layer_norm", "prelu")
log = logging.getLogger("trainctl")


@dataclass(frozen=True)
class ImportedModel:
    task: Task
    tensors: dict[str, Array]
    config: str  # as YAML


def import_model(
    symbol: Path,
    params: Path,
    dims: Dims,
    out: Path,
    output: str | None = None,
    loss: str | None = None,
    overwrite: bool = False,
    ignore_extra: bool = False,
) -> ImportedModel:
    """Nothing is written until the whole model is read and checked."""
    (folder := RunFolder(out)).check_free(overwrite)
    model = read_model(symbol, params, dims, output, loss, ignore_extra)
    with folder.lock():
        folder.check_free(overwrite)
        with change_together(out) as change:
            folder.remove_run(change)
            replace_file(out / CONFIG, model.config.encode(), change.write)
            writer = ModelWriter(model.task, {})
            writer.write(out / MODELS["final"], model.tensors, 0, 0, change.write, (), **{IMPORTED_FROM: "mxnet"})
        folder.tidy()
    return model


def read_model(
    symbol_path: Path,
    params_path: Path,
    dims: Dims,
    output: str | None = None,
    loss: str | None = None,
    ignore_extra: bool = False,
) -> ImportedModel:
    if not 1 <= len(dims) <= MOST_AXES or min(dims) < 1 or np.prod(dims, dtype=object) > MOST_VALUES:
        raise UsageError(
            "--input-shape is the shape of one example, without the batch axis: C,H,W or T,F or a single size, and "
            f"at most {MOST_VALUES:,} values."
        )
    symbol, params = read_symbol(str(symbol_path)), read_params(str(params_path))
    translation = translate(symbol, params, dims, symbol.output(output))
    try:
        network = Network(convert(translation.layers, tuple[Layer, ...]), {DEFAULT_INPUT: translation.input})
        plain = _plain_config(translation, loss or _likely_loss(translation, network.output))
        if len((text := dump_briefly(plain)).encode()) > MAX_FILE_BYTES:
            raise ConfigError(f"it would be larger than {MAX_FILE_BYTES // 2**20} MiB.")
        read_text(text, lambda _: CONFIG, "")  # which has limits of its own
        config = load_config(plain).config
    except ConfigError as problem:
        raise DataError(f"{symbol.path} cannot be written as a config: {problem}") from None
    chosen = config.all_outputs[0].loss
    if network.output.kind not in chosen.accepts:
        raise UsageError(f"The model gives an {network.output}, which {loss} does not take. Choose another --loss.")
    task = Task(network, _preprocessing(config, network), (TaskOutput(loss=chosen, metrics=default_metrics(chosen)),))

    size = 4 * network.size
    require_memory(size, f"The tensors of {params.path}", "Import it on a larger machine.", DataError)
    tensors = {name: translation.builder.read(name, spec.shape) for name, spec in network.tensors.items()}
    if broken := first_not_finite(tensors):
        raise DataError(f"{params.path}: the values for {broken} contain NaN or infinity. Try an earlier checkpoint.")
    if not ignore_extra:
        _refuse_extra_arrays(symbol, params, translation)
    for notice in translation.builder.notices:
        log.info("%s", notice)
    return ImportedModel(task, tensors, text)


def _likely_loss(translation: Translation, output: Shape) -> str:
    """Gluon exports no loss. Several outputs that nothing has squashed or normalised are taken for classes' scores."""
    last = translation.layers[-1]
    are_scores = output.features > 1 and last["type"] not in _SQUASHING and "activation" not in last
    loss = translation.builder.loss or ("softmax_cross_entropy" if are_scores else "mse")
    return loss if output.kind in Loss.by_tag()[loss].accepts else "mse"


def _plain_config(translation: Translation, loss: str) -> dict[str, Any]:
    """It has every section, by which --overwrite knows it, but leaves out the layers' defaults."""
    owners = {layer["name"]: layer.get("share", layer["name"]) for layer in translation.layers}
    frozen = dict.fromkeys(f"{owners[name]}.{glob}" for name, glob in translation.builder.frozen if name in owners)
    shape = {} if translation.input.has_steps else {"shape": list(translation.input.dims)}
    return {
        "seed": 0,
        "data": {"source": "npz", "train": TRAINING_FILE, **shape},
        "network": translation.layers,
        "loss": loss,
        "optimizer": {"type": "adam", "learning_rate": 1e-4},
        "params": [{"match": glob, "grad_req": "null"} for glob in frozen],
        "train": {"epochs": 3, "batch_size": 32},
        "init": "xavier",
        # The model brings no scaling of its own, so that which the user sets must hold.
        "init_from": {"path": MODELS["final"], "preprocessing": "refit"},
        "kvstore": {"contexts": 1},
    }


def _preprocessing(config: Config, network: Network) -> Pipeline:
    """As if it had been trained on an .npz of one example."""
    needs, output, loss = data_needs(config.network, config.all_outputs), network.output, config.all_outputs[0].loss
    steps = output.dims[:1] if output.has_steps else ()
    width = output.step_size
    is_one_label = loss.one_class or (loss.yes_or_no and width == 1)
    labels = np.zeros((1, *steps) if is_one_label else (1, *steps, width), np.float32)
    arrays = {ARRAY: np.zeros((1, *network.inputs[DEFAULT_INPUT].dims), np.float32), LABELS: labels}
    settings = replace(config.data, shape=config.data.shape or network.inputs[DEFAULT_INPUT].dims or None)
    pipeline = infer(MemoryArrays(TRAINING_FILE, arrays, Request(Reading(format="npz"))), settings, needs)
    targets = [replace(e, width=width) if isinstance(e, IndexEncoder) else e for e in pipeline.target_encoders]
    inputs = {name: found.shape for name, found in pipeline.encoders.items() if isinstance(found, ArrayEncoder)}
    return replace(pipeline, inputs=inputs, targets={OUTPUT: targets} if targets else {})


def _refuse_extra_arrays(symbol: Symbol, params: Params, translation: Translation) -> None:
    """Arrays that belong to another head are no surprise; those that the whole graph lacks may be."""
    known = {node.name for node in symbol.nodes} | translation.builder.implied
    known |= {f"{name}_moving_{statistic}" for name in known for statistic in ("mean", "var")}
    if strangers := [name for name in params.arrays if name not in known]:
        found = f"{counted(len(strangers), 'array')} that {symbol.path} does not use: {listed(strangers, 4)}"
        advice = "If the two files are from the same model all the same, add --ignore-extra."
        raise DataError(f"{params.path} contains {found}. {advice}")
