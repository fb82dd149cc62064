"""The preprocessing that a run takes over with another run's tensors. What is taken over is not fitted again."""

import logging
from collections.abc import Mapping

from msgspec.structs import replace

from trainctl.core.errors import ConfigError
from trainctl.core.wording import listed
from trainctl.data.layout import DEFAULT_INPUT, VECTOR_KINDS, Layout, Role
from trainctl.data.preprocess.preprocessing import Preprocessing
from trainctl.data.settings import DataSettings
from trainctl.data.spelling import column_keys

REFIT = "To fit the preprocessing to this data instead, write init_from: {path: PATH, preprocessing: refit}"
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
    old, features = kept.layout, kept.features if layout.format == "table" else []
    if DEFAULT_INPUT in kept.inputs and layout.format == old.format and layout.pixel_bytes == old.pixel_bytes:
        layout = replace(layout, scale=old.scale, pixel_range=_pixel_range(layout, old))
    vocabularies = {} if layout.arrays else kept.vocabularies
    # A tokenizer comes with its pretrained layer.
    vocabularies = {
        name: found for name, found in vocabularies.items() if found.kind != "piece" and name not in layout.tokenizers
    }
    for kind in {vocabulary.kind for vocabulary in vocabularies.values()} - {"id"}:
        if settings.tokens not in (None, kind):
            raise ConfigError(f"init_from's vocabulary has {kind} tokens. {REFIT}", ("data", "tokens"))
        layout = replace(layout, tokens=old.tokens)
    if features:
        layout = _with_columns(layout, old, VECTOR_KINDS)
    same_labels = _has_same_labels(layout, old)
    if same_labels and layout.format == "table":
        layout = _with_columns(layout, old, ("target",))
    if same_labels and not layout.index_labels:
        layout = replace(layout, label_map=old.label_map | layout.label_map)

    inputs = set(vocabularies)
    if features or layout.format == old.format == "images":
        inputs.add(DEFAULT_INPUT)
    if layout.format == old.format == "npz":
        inputs |= {name for name, new in layout.arrays.items() if new.features == kept.inputs.get(name, new).features}
    kept = narrowed(kept, {name: name for name in inputs & kept.inputs.keys()}, same_labels)
    return layout, replace(kept, features=features, classes=None if layout.index_labels else kept.classes)


def _pixel_range(layout: Layout, old: Layout) -> tuple[float, float] | None:
    black, white = layout.pixel_range or (0, 1)
    if old.version > 1 or black != 0 or not 1 < white < 65535:
        return old.pixel_range or layout.pixel_range
    log.warning("init_from's model (format 1) treats 65535 as white, but these images only reach %g. %s", white, REFIT)
    return 0.0, 65535.0


def _has_same_labels(layout: Layout, old: Layout) -> bool:
    def kind(side: Layout) -> tuple[object, ...]:
        return side.targets, side.sigmoid, side.index_labels, bool(side.label_separator)

    def columns(side: Layout) -> set[str]:
        return {column_keys(role.column)[1] for role in side.roles if role.kind == "target"}

    return kind(layout) == kind(old) and (not columns(layout) or columns(layout) == columns(old))


def _with_columns(layout: Layout, old: Layout, kinds: tuple[str, ...]) -> Layout:
    """With the old table's columns of these kinds, in its order, in place of the new one's."""
    new = {column_keys(role.column)[1]: role for role in layout.roles if role.kind in kinds}
    wanted = {column_keys(role.column)[1]: role for role in old.roles if role.kind in kinds}
    if absent := [role.column for key, role in wanted.items() if key not in new]:
        raise ConfigError(
            f"that model reads the columns {listed(absent)}, which this data does not have. {REFIT}", ("init_from",)
        )
    if extra := [role.column for key, role in new.items() if key not in wanted]:
        log.warning("init_from's model does not read the columns %s, so they are left out.", listed(extra))
    others = [role for role in layout.roles if role.kind not in kinds]
    return replace(layout, roles=[_as_written_in(new[key], role) for key, role in wanted.items()] + others)


def _as_written_in(new: Role, old: Role) -> Role:
    if new.day_first is not None:
        old = replace(old, day_first=new.day_first, dotted=new.dotted)
    return replace(old, decimal=new.decimal)


def inheritance_notes(kept: Preprocessing) -> list[str]:
    parts = {
        "the columns, their order and scaling": kept.features,
        "the vocabulary": kept.vocabularies,
        "the inputs' scaling": kept.inputs.keys() - kept.vocabularies.keys() and not kept.features,
        "the classes": kept.classes,
        "the targets' scaling": kept.layout.targets == "numbers",
    }
    taken = "; ".join(name for name, part in parts.items() if part)
    return [f"Preprocessing from init_from: {taken}"] if taken else []
