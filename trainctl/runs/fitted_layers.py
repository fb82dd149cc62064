"""Layers that encode the data: the settings that they take from training's values, and the missing ones."""

from collections.abc import Sequence

import numpy as np
from msgspec.structs import replace

from trainctl.core.arrays import Array, thinned
from trainctl.core.errors import ConfigError
from trainctl.core.examples import Column
from trainctl.core.settings.convert import convert, to_plain
from trainctl.data.dataset import Dataset
from trainctl.data.needs import DEFAULT_INPUT
from trainctl.data.pipeline import Pipeline
from trainctl.nn.layers import Layer
from trainctl.nn.layers.wiring import input_names, layer_names
from trainctl.nn.network import Network

_SAMPLED_VALUES = 2**23


def fitted_layers(
    layers: Sequence[Layer], dataset: Dataset, earlier: Pipeline | None
) -> tuple[tuple[Layer, ...], Dataset]:
    """The preprocessing keeps what they took, so that the `earlier` one of a resumed run or of init_from decides."""
    fitted, found, training = list(layers), {}, dataset.splits["train"]
    for place, (layer, name, (source, *_)) in enumerate(
        zip(layers, layer_names(layers), input_names(layers), strict=True)
    ):
        column = training.inputs.get(source)
        if layer.needs_fitting and column is not None and column.shape.kind in layer.accepts:
            known = earlier.layer_settings.get(name) if earlier and source in earlier.inputs else None
            found[name] = known or layer.fit(_sampled_rows(column, training.indices))
            fitted[place] = convert(to_plain(layer) | found[name], Layer, ("network", place))
    return tuple(fitted), replace(dataset, preprocessing=replace(dataset.preprocessing, layer_settings=found))


def _sampled_rows(column: Column, examples: Array) -> Array:
    chosen = thinned(examples, _SAMPLED_VALUES, column.shape.size)
    rows = column.padded(chosen)
    return rows if column.lengths is None else rows[np.arange(rows.shape[1]) < column.lengths[chosen, None]]


def check_missing(network: Network, preprocessing: Pipeline) -> None:
    keeps_missing = any(getattr(feature, "keep_missing", False) for feature in preprocessing.features)
    for node in network.nodes if keeps_missing else ():
        if DEFAULT_INPUT in node.inputs and not node.layer.takes_missing:
            raise ConfigError(
                f"Layer {node.name} reads `data`, in which data.keep_missing leaves NaN for a missing number. Put a "
                "quantile_bins layer before it, or remove keep_missing.",
                node.key,
            )
