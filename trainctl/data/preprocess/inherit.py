"""The preprocessing that a run takes over with another run's tensors. What is taken over is not fitted again."""

import logging
from collections.abc import Mapping

from msgspec.structs import replace

from trainctl.core.errors import ConfigError
from trainctl.core.wording import listed
from trainctl.data.layout import DEFAULT_INPUT, Layout
from trainctl.data.preprocess.preprocessing import Preprocessing
from trainctl.data.settings import DataSettings
from trainctl.data.spelling import column_keys

REFIT = "To fit the preprocessing afresh, write init_from: {path: PATH, preprocessing: refit}"
log = logging.getLogger("trainctl")


def narrowed(source: Preprocessing, inputs: Mapping[str, str], labels: bool) -> Preprocessing:
    """That of some inputs, by their new and old names; and of the labels, if asked."""

    def renamed(parts: Mapping[str, object]) -> dict[str, object]:
        return {new: parts[old] for new, old in inputs.items() if old in parts}

    by_input = ("inputs", "vocabularies", "array_scales")
    kept = replace(source, **{field: renamed(getattr(source, field)) for field in by_input})
    if DEFAULT_INPUT not in inputs.values():
        kept = replace(kept, features=[])
    if labels:
        return kept
    return replace(
        kept, layout=replace(kept.layout, targets="none"), output_size=None, classes=None, target_scales=None
    )


def inherited_settings(settings: DataSettings, kept: Preprocessing) -> DataSettings:
    """Before the survey."""
    shape = kept.inputs.get(DEFAULT_INPUT)
    if settings.format == "images" and settings.shape is None and shape and shape.kind == "image":
        if (framing := kept.layout.framing) and framing.resized != shape.dims[1:]:
            return settings  # cropped, as the pretrained model says, and not stretched
        return replace(settings, shape=shape.dims)
    return settings


def inherited_layout(layout: Layout, settings: DataSettings, kept: Preprocessing) -> tuple[Layout, Preprocessing]:
    """After the survey. Also returns `kept` without the parts that this data has no use for."""
    old, is_table = kept.layout, layout.format == "table"
    features = kept.features if is_table else []
    alike = {name for name, shape in layout.arrays.items() if shape.features == kept.inputs.get(name, shape).features}
    if layout.format != "npz" or old.format != "npz":
        alike = set()
    if DEFAULT_INPUT in kept.inputs and layout.format == old.format and layout.pixel_bytes == old.pixel_bytes:
        layout = replace(layout, scale=old.scale, pixel_range=old.pixel_range or layout.pixel_range)
    vocabularies = {} if layout.arrays else kept.vocabularies
    # A tokenizer comes with its pretrained layer.
    vocabularies = {
        name: found for name, found in vocabularies.items() if found.kind != "piece" and name not in layout.tokenizers
    }
    for kind in {vocabulary.kind for vocabulary in vocabularies.values() if vocabulary.kind != "id"}:
        if settings.tokens not in (None, kind):
            raise ConfigError(f"init_from's vocabulary is of {kind} tokens. {REFIT}", ("data", "tokens"))
        layout = replace(layout, tokens=old.tokens)
    if features:
        layout = _with_columns(layout, old, ("number", "category"))
    same_labels = (old.targets, old.sigmoid, old.index_labels) == (layout.targets, layout.sigmoid, layout.index_labels)
    if same_labels and layout.targets == "numbers" and is_table:
        names = [{column_keys(r.column)[1] for r in side.roles if r.is_label} for side in (old, layout)]
        if same_labels := names[0] == names[1]:
            layout = _with_columns(layout, old, ("target",))
    if same_labels and not layout.index_labels and bool(old.label_separator) == bool(layout.label_separator):
        layout = replace(layout, label_map=old.label_map | layout.label_map)
    elif not (same_labels and layout.arrays):
        kept = narrowed(kept, {name: name for name in kept.inputs}, labels=False)
    inputs = {*vocabularies, *alike, *[DEFAULT_INPUT] * bool(features or layout.format == old.format == "images")}
    kept = narrowed(kept, {name: name for name in inputs & kept.inputs.keys()}, kept.layout.targets != "none")
    return layout, replace(kept, features=features, classes=None if layout.index_labels else kept.classes)


def _with_columns(layout: Layout, old: Layout, kinds: tuple[str, ...]) -> Layout:
    """With the old table's columns of these kinds, in its order, in place of the new one's."""
    new = {column_keys(role.column)[1]: role for role in layout.roles if role.kind in kinds}
    wanted = {column_keys(role.column)[1]: role for role in old.roles if role.kind in kinds}
    if absent := [role.column for key, role in wanted.items() if key not in new]:
        raise ConfigError(
            f"its weights read the columns {listed(absent)}, and this data does not give them. {REFIT}", ("init_from",)
        )
    if extra := [role.column for key, role in new.items() if key not in wanted]:
        log.warning("init_from's weights do not read the columns %s, so they are left out.", listed(extra))
    others = [role for role in layout.roles if role.kind not in kinds]
    return replace(layout, roles=[replace(role, decimal=new[key].decimal) for key, role in wanted.items()] + others)


def inheritance_notes(kept: Preprocessing) -> list[str]:
    parts = {
        "the columns, their order and scaling": kept.features,
        "the vocabulary": kept.vocabularies,
        "the inputs' scaling": kept.inputs.keys() - kept.vocabularies.keys() and not kept.features,
        "the classes": kept.classes,
        "the targets' scaling": kept.layout.targets == "numbers",
    }
    taken = "; ".join(name for name, part in parts.items() if part)
    return [f"Preprocessing from init_from: {taken}"] * bool(taken)
