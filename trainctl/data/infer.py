"""Chooses a pipeline's encoders from the training data, for whatever a config leaves unset. None is fitted yet."""

import math
from collections.abc import Callable, Collection

import numpy as np
from msgspec.structs import replace

from trainctl.core.errors import OUTPUT, ConfigError, DataError, about_output
from trainctl.core.shapes import Shape
from trainctl.core.wording import listed
from trainctl.data.encoders.array import ArrayEncoder, TargetArrayEncoder
from trainctl.data.encoders.chat import ChatEncoder
from trainctl.data.encoders.classes import ClassEncoder
from trainctl.data.encoders.image import ImageEncoder
from trainctl.data.encoders.indices import IndexEncoder
from trainctl.data.encoders.number import NumberEncoder
from trainctl.data.encoders.subwords import SegmentEncoder, SubwordEncoder
from trainctl.data.encoders.text import WORD_FEATURE, TextEncoder
from trainctl.data.encoders.weight import WeightEncoder
from trainctl.data.infer_images import framed, of_images
from trainctl.data.needs import DEFAULT_INPUT, SEGMENTS, DataNeeds, OutputNeeds
from trainctl.data.pipeline import Input, Pipeline, Target
from trainctl.data.settings import NEXT_TOKEN_FORMATS, DataSettings, as_names
from trainctl.data.sources.arrays import LENGTHS, Arrays, StoredArray
from trainctl.data.sources.base import ARRAY, LABELS, TEXT, Source
from trainctl.data.sources.conll import ConllFile, is_conllu
from trainctl.data.sources.images import ImageFolder
from trainctl.data.sources.lines import LinesFile

DEFAULT_SEQUENCE_LENGTH = 64


def infer(source: Source, settings: DataSettings, needs: DataNeeds) -> Pipeline:
    if settings.label_separator and not any(own.multi_label for own in needs.outputs):
        raise ConfigError("gives sets of labels, which need `loss: sigmoid_cross_entropy`", ("data", "label_separator"))
    reconstructs = needs.reconstructed(settings.format == "table")
    labelled = needs.labelled(settings.format == "table")
    _check_outputs(needs, labelled, settings)
    pipeline = Pipeline(reading=source.request.reading, max_length=settings.max_length)
    if isinstance(source, Arrays):
        pipeline = _of_arrays(source, settings, needs, pipeline)
    elif isinstance(source, ImageFolder):
        pipeline = replace(pipeline, encoders={DEFAULT_INPUT: of_images(source.listing[0], settings, needs)})
        pipeline = _with_labels(pipeline, needs, lambda own: _of_folders(settings, own))
    elif settings.format == "chat":
        pipeline = replace(pipeline, encoders={DEFAULT_INPUT: _of_chat(needs)})
    else:
        pipeline = _of_words(source, settings, needs, pipeline)
    if len(needs.outputs) > 1:
        return replace(pipeline, reconstructs=reconstructs, target_kind="several")
    if pipeline.next_token:
        return replace(pipeline, target_kind=needs.outputs[0].targets)
    return pipeline.with_targets(pipeline.targets, reconstructs)


def _check_outputs(needs: DataNeeds, labelled: list[OutputNeeds], settings: DataSettings) -> None:
    next_token = settings.format in NEXT_TOKEN_FORMATS
    if (next_token or settings.forecast) and any(own.name != OUTPUT for own in needs.outputs):
        raise ConfigError(f"{'A forecast' if settings.forecast else 'Running text'} has one output.", ("outputs",))
    if next_token and (needs.outputs[0].targets == "numbers" or needs.outputs[0].multi_label):
        raise ConfigError("next-token prediction needs softmax_cross_entropy", ("loss",))
    for own in needs.outputs:
        with about_output(own.name, own.place):
            if own.target and own.targets == "none":
                raise ConfigError("This loss takes no labels. Remove `target`.", ("target",))
            if own.target and own not in labelled and (settings.forecast or settings.keep_missing or next_token):
                raise ConfigError(
                    "An input cannot be a target with `forecast`, `keep_missing` or running text.", ("target",)
                )
            if own in labelled and own.target not in ((), (LABELS,)) and settings.format not in ("table", "npz"):
                inputs = listed(needs.inputs, quotes=False)
                problem = f"{settings.source} has one set of labels. Leave `target` out, or name an input ({inputs})."
                raise ConfigError(problem, ("target",))


def _with_labels(pipeline: Pipeline, needs: DataNeeds, encoder_of: Callable[[OutputNeeds], Target]) -> Pipeline:
    targets = {}
    for own in needs.labelled(is_table=False):
        with about_output(own.name, own.place):
            targets[own.name] = [encoder_of(own)]
    return replace(pipeline, targets=targets)


def _of_words(source: Source, settings: DataSettings, needs: DataNeeds, pipeline: Pipeline) -> Pipeline:
    """The pipeline for a table or for text."""
    needs, word_features = _without_word_features(needs, settings)
    if needs.tokenizers and needs.tokenizers.keys() >= set(needs.id_inputs):
        for key in filter(lambda key: getattr(settings, key), ("lowercase", "max_vocabulary", "min_count")):
            raise ConfigError("does not apply: the pretrained model has its own tokenizer. Remove it", ("data", key))
    if settings.format == "table":
        from trainctl.data.infer_table import of_table

        pipeline = of_table(source, settings, needs, pipeline)
    else:
        pipeline = _of_text(source, settings, needs, pipeline)
    encoders = {name: _text_encoder(name, found, settings, needs) for name, found in pipeline.encoders.items()}
    for name, text in word_features.items():
        if name.endswith(SEGMENTS) and text in encoders and len(encoders[text].columns) > 1:
            encoders[name] = SegmentEncoder(column=encoders[text].column)
            continue
        if not isinstance(words := encoders.get(text), TextEncoder) or name.endswith(SEGMENTS):
            raise ConfigError(
                f"A layer reads {name!r}, but {text!r} is not a text input with its own vocabulary.", ("network",)
            )
        encoders[name] = replace(words, feature=name.rpartition(".")[2])
    return replace(pipeline, encoders=encoders)


def _without_word_features(needs: DataNeeds, settings: DataSettings) -> tuple[DataNeeds, dict[str, str]]:
    """The needs with each word feature's text in its place; and by word feature, that text's input."""
    columns = {*as_names(settings.text_columns), *as_names(settings.id_columns)}
    names = (name for name in needs.id_inputs if name not in columns and settings.format != "text")
    texts = {name: found["text"] for name in names if (found := WORD_FEATURE.fullmatch(name))}
    texts |= {
        name + SEGMENTS: name for name in needs.tokenizers if settings.text_pair and name + SEGMENTS in needs.inputs
    }

    def as_texts(names: Collection[str]) -> list[str]:
        return list(dict.fromkeys(texts.get(name, name) for name in names))

    return replace(needs, inputs=as_texts(needs.inputs), id_inputs=as_texts(needs.id_inputs)), texts


def _text_encoder(name: str, encoder: Input, settings: DataSettings, needs: DataNeeds) -> Input:
    if not isinstance(encoder, TextEncoder):
        return encoder
    if tokenizer := needs.tokenizers.get(name):
        form = "words" if settings.format == "conll" else "running" if settings.format == "text" else "texts"
        return SubwordEncoder(column=encoder.column, tokenizer=tokenizer, form=form)  # type: ignore[arg-type]
    return replace(encoder, tokens=settings.tokens or "word", lowercase=settings.lowercase)


def _of_text(source: Source, settings: DataSettings, needs: DataNeeds, pipeline: Pipeline) -> Pipeline:
    pipeline = replace(pipeline, encoders={DEFAULT_INPUT: TextEncoder(column=TEXT)})
    if isinstance(source, LinesFile):
        pipeline = replace(pipeline, reading=replace(pipeline.reading, label_mark=source.label_mark))
        return _with_labels(pipeline, needs, lambda own: _of_lines(source, settings, own))
    if isinstance(source, ConllFile):
        if isinstance(settings.tag_column, str) and not is_conllu(source.sample):
            raise ConfigError(
                "only CoNLL-U has named columns. Give the column's number, from 1", ("data", "tag_column")
            )
        return _with_labels(pipeline, needs, lambda own: _of_tags(settings, own))
    longest = tokenizer.longest if (tokenizer := needs.tokenizers.get(DEFAULT_INPUT)) else 2**31
    if (settings.sequence_length or 0) > longest:
        raise ConfigError(
            f"must be at most {longest:,}, the pretrained model's longest input", ("data", "sequence_length")
        )
    return replace(pipeline, sequence_length=settings.sequence_length or min(DEFAULT_SEQUENCE_LENGTH, longest))


def _of_chat(needs: DataNeeds) -> ChatEncoder:
    if needs.chat_template is None or DEFAULT_INPUT not in needs.tokenizers:
        raise ConfigError(
            "source chat needs a language model's tokenizer and chat template. Write "
            "network: [{type: pretrained, model: MODEL, head: true}]",
            ("network",),
        )
    return ChatEncoder(column=TEXT, tokenizer=needs.tokenizers[DEFAULT_INPUT], template=needs.chat_template)


def _of_lines(source: LinesFile, settings: DataSettings, needs: OutputNeeds) -> Target:
    if needs.targets == "numbers":
        return NumberEncoder(column=LABELS, scale=None)
    classes = ClassEncoder.of(LABELS, settings, needs)
    are_sets = classes.sigmoid and not classes.separator and source.has_label_sets()
    return replace(classes, separator=" ") if are_sets else classes


def _of_tags(settings: DataSettings, needs: OutputNeeds) -> Target:
    if needs.targets == "numbers":
        raise ConfigError("conll gives a tag for each word, which needs a cross-entropy loss", ("loss",))
    return replace(ClassEncoder.of(LABELS, settings, needs), per_step=True)


def _of_folders(settings: DataSettings, needs: OutputNeeds) -> Target:
    if needs.targets == "numbers":
        raise ConfigError("the folders of an images source are classes, which need a cross-entropy loss", ("loss",))
    return ClassEncoder.of(LABELS, settings, needs)


def _of_arrays(source: Arrays, settings: DataSettings, needs: DataNeeds, pipeline: Pipeline) -> Pipeline:
    if source.holds_pixels and set(needs.inputs) != {DEFAULT_INPUT}:
        raise DataError(f"IDX files give one input, 'data', but the network reads {sorted(needs.inputs)}.")
    names = sorted(needs.inputs, key=lambda name: (name != DEFAULT_INPUT, name))
    columns = [ARRAY if name == DEFAULT_INPUT else name for name in names]
    targets = {own.name: _target_array(own, columns) for own in needs.labelled(is_table=False)}
    if settings.weight in (*columns, *targets.values()):
        raise ConfigError(f"{settings.weight!r} is also an input or a target", ("data", "weight"))
    source.request = replace(source.request, label_columns=set(targets.values()))
    with source.opened() as stored:
        if settings.weight and settings.weight not in stored:
            raise ConfigError(f"{source.path} has no such array. It has {listed(stored)}", ("data", "weight"))
        arrays = source.chosen(stored, list(dict.fromkeys([*columns, *targets.values()])))
        labels = {name: arrays[name].take(arrays[name].shape[0]) for name in set(targets.values())}
    encoders = dict[str, ArrayEncoder]()
    for name, column in zip(names, columns, strict=True):
        # `lengths` describes the first input with steps, and any other that is padded to the same length.
        steps = _steps(encoders)
        encoder = _of_array(source, name, arrays[column], LENGTHS in arrays, settings, needs)
        takes_lengths = encoder.shape.has_steps and steps in (None, encoder.shape.dims[0])
        shape = replace(encoder.shape, ragged=takes_lengths and LENGTHS in arrays)
        encoders[name] = replace(encoder, takes_lengths=takes_lengths, shape=shape)
    if LENGTHS in arrays and _steps(encoders) is None:
        raise DataError(f"{source.path} has `lengths`, but no input is a sequence, (N, T) or (N, T, F).")
    if settings.scale is not None and (DEFAULT_INPUT not in encoders or encoders[DEFAULT_INPUT].shape.holds_ids):
        raise ConfigError("`scale` applies to the numbers in x, which this network does not read", ("data", "scale"))

    def target_of(own: OutputNeeds) -> Target:
        classes = ClassEncoder.of(targets[own.name], settings, own)
        return _of_labels(labels[classes.column], encoders, own, classes, source.path)

    weight = WeightEncoder(column=settings.weight, scale=None) if settings.weight else None
    return _with_labels(replace(pipeline, encoders=dict(encoders), weight=weight), needs, target_of)


def _target_array(needs: OutputNeeds, inputs: list[str]) -> str:
    with about_output(needs.name, needs.place):
        if len(needs.target) > 1:
            raise ConfigError("name one array. Stack several into one, or give each an output.", ("target",))
        if needs.target and needs.target[0] in inputs:
            raise ConfigError(
                f"{needs.target[0]!r} is also an input. To reconstruct it, write target: data.", ("target",)
            )
    return needs.target[0] if needs.target else LABELS


def _steps(encoders: dict[str, ArrayEncoder]) -> int | None:
    return next((found.shape.dims[0] for found in encoders.values() if found.shape.has_steps), None)


def _of_array(
    source: Source, name: str, array: StoredArray, has_lengths: bool, settings: DataSettings, needs: DataNeeds
) -> ArrayEncoder:
    path, file_shape, is_x = source.path, None, name == DEFAULT_INPUT
    column, dims, are_bytes = ARRAY if is_x else name, array.shape[1:], array.dtype == np.uint8
    if source.holds_pixels and needs.framing and are_bytes and len(dims) == 3 and dims[0] in (1, 3):
        return framed(settings, needs.framing)
    if is_x and settings.shape is not None:
        if math.prod(settings.shape) != math.prod(dims):
            raise ConfigError(
                f"an example of {path} has the shape {dims}, which cannot become {settings.shape}", ("data", "shape")
            )
        file_shape, dims = dims, settings.shape
    if name in needs.id_inputs:
        if len(dims) > 1:
            raise DataError(f"{path}: an embedding reads {column!r}, so it must be (N,) or (N, T), not (N, {dims}).")
        return ArrayEncoder(column=column, shape=Shape("tokens" if dims else "id", dims), file_shape=file_shape)
    if len(dims) > 3:
        raise DataError(f"{path}: an example of {column!r} has {len(dims)} axes, but the limit is three: (C, H, W).")
    if len(dims) == 3 and dims[2] in (1, 3) and min(dims[:2]) > 4 and is_x and not file_shape:
        raise DataError(
            f"{path}: x would be read as {dims[0]} channels of {dims[1]} x {dims[2]} pixels. If its last axis is the "
            f"colours, save x.transpose(0, 3, 1, 2). If not, confirm with `shape`: {list(dims)}."
        )
    shape = Shape.of_numbers((*dims, 1) if has_lengths and len(dims) == len(needs.inputs) == 1 else dims or (1,))
    usual = 1 / 255 if source.holds_pixels and are_bytes else 1.0
    is_scaled = settings.scale is not None or source.holds_pixels or settings.standardize
    if are_bytes and is_x and shape.kind == "image" and not is_scaled:
        source.tell(
            f"{path}: x contains bytes, which are not scaled. Set data.scale: 0.00392157 to scale them to [0, 1]."
        )
    framing = (
        needs.framing if needs.framing and is_x and dims == needs.framing.shape and not settings.standardize else None
    )
    factor = usual if settings.scale is None or not is_x else settings.scale
    kind = ImageEncoder if source.holds_pixels else ArrayEncoder
    return kind(
        column=column, shape=shape, file_shape=file_shape, factor=factor, pixel_bytes=are_bytes, framing=framing
    )


def _of_labels(
    labels: np.ndarray, inputs: dict[str, ArrayEncoder], needs: OutputNeeds, classes: ClassEncoder, path: str
) -> Target:
    dims, steps, name = labels.shape[1:], _steps(inputs), classes.column
    are_named = labels.dtype.kind in "US" or not IndexEncoder.are_indices(classes.label_map)
    are_classes = needs.targets == "classes"
    if are_classes and not needs.multi_label:
        per_step = bool(dims) and (dims != (1,) or steps == 1)
        are_vectors = steps is None and len(dims) == 1 and per_step and labels.dtype.kind not in "US"
        if are_vectors and ((labels[:100] != 0).sum(1) == 1).all():
            raise DataError(
                f"{path}: {name!r} has the shape {labels.shape}, and looks one-hot. Save {name}.argmax(-1)."
            )
    else:
        per_step = len(dims) == 2
        if len(dims) == 1 and steps is not None and needs.has_steps is not None:
            per_step = needs.has_steps({key: found.shape for key, found in inputs.items()})
        are_shares = labels.dtype.kind == "f" and bool(((labels > 0) & (labels < 1)).any())
        are_classes = are_classes and not are_shares and (len(dims) == per_step or (are_named and dims == (1,)))
    if are_classes and are_named:
        return replace(classes, per_step=per_step)
    if are_classes:
        return IndexEncoder(column=name, label_map=classes.label_map, sigmoid=classes.sigmoid, per_step=per_step)
    if len(dims) > 2:
        raise DataError(
            f"{path}: this loss needs numbers in {name!r}, as (N,), (N, K) or (N, T, K), not {labels.shape}."
        )
    shape = Shape.of_numbers((*dims, 1)[: 1 + per_step])
    return TargetArrayEncoder(
        column=name,
        shape=shape,
        takes_lengths=per_step and dims[0] == steps,
        sigmoid=classes.sigmoid,
        keep_missing=needs.name != OUTPUT,
    )
