"""A fine-tuned model as the files that `transformers` loads."""

from dataclasses import dataclass

import numpy as np

from trainctl.core.arrays import Array
from trainctl.core.errors import UsageError
from trainctl.core.wording import listed
from trainctl.data.encoders.chat import ChatEncoder
from trainctl.data.needs import DEFAULT_INPUT
from trainctl.interop.huggingface.head import added_head, heads_described, in_target_units, label_fields, other_nodes
from trainctl.interop.huggingface.inputs import Reading, reading_of, write_reading
from trainctl.interop.huggingface.towers import shared_tower, write_modules
from trainctl.pretrained.families.architecture import Architecture
from trainctl.pretrained.families.decoder import Decoder
from trainctl.pretrained.fields import Fields
from trainctl.pretrained.hub import CONFIG, GENERATION, MODULES, SENTENCE_CONFIG, SENTENCE_MODEL, WEIGHTS, is_model_file
from trainctl.pretrained.layer import Pretrained
from trainctl.pretrained.publication import Publication
from trainctl.pretrained.tokenizer import marks_of
from trainctl.pretrained.weights import POOLER, own_tensors, unpacked_pooler
from trainctl.store.model_file import StoredModel
from trainctl.store.tensor_file import DamagedFileError


@dataclass(frozen=True)
class Export:
    task_class: str
    left_out: list[str]  # the layers that the run's output needs besides
    texts: dict[str, str]  # the small files, by name
    weights: dict[str, dict[str, Array]]  # by file


def export_model(stored: StoredModel, only: str | None = None) -> Export:
    """What the run predicts; or, if that has no form in `transformers`, the layer `only`. Adapters are merged."""
    if stored.folds and only is None:
        name, _ = chosen_layer(stored.member(0), None)
        raise UsageError(
            f"{stored.path} averages the output of {stored.folds} folds, which `transformers` cannot do. Train "
            f"without data.folds, use --format onnx, or add --layer fold1.{name} to export the first fold's model."
        )
    stored, only = stored.member_with(only)
    name, layer = chosen_layer(stored, only)
    stored = stored.merged()
    network, family, kept = stored.network, layer.family, stored.preprocessing.published.get(name, {})
    if CONFIG not in kept:
        raise DamagedFileError(stored.path, f"the {CONFIG} of {name} is missing")
    reading = reading_of(stored.preprocessing, network.composites[name].inputs[0])
    tensors = {ours.removeprefix(f"{name}."): stored.tensors[ours] for ours in own_tensors(network.tensors, name)}
    others = other_nodes(network, name)
    left_out = list(dict.fromkeys(node.name.partition(".")[0] for node in others))
    has_head = layer.head
    tower = shared_tower(stored, name) if stored.is_contrastive and only is None else None
    if stored.is_contrastive and only is None and tower is None:
        raise UsageError(
            f"The two sides of {stored.path} are not one shared model with the same pooling, which is all that "
            f"sentence-transformers can load. Use --format onnx, or add --layer {name} for that model alone."
        )
    if tower:
        left_out = []
    elif left_out and only is None:
        added = None if layer.head or stored.preprocessing.next_token else added_head(stored, others, family)
        if added is None:
            raise UsageError(
                f"{stored.path} gets its output from {listed(left_out)}, for which `transformers` has no place, so an "
                f"export would not predict what the run does. Use --format onnx for the whole network, or add --layer "
                f"{name} for the fine-tuned model alone. To export a classifier, train with these layers after it: "
                f"{heads_described(family)}."
            )
        family, tensors, has_head, left_out = added.family, tensors | added.tensors, True, []
    if reading.scales_arrays and only is None:
        raise UsageError(
            f"{stored.path} scales its arrays, which an export cannot do. Train without data.scale and "
            f"data.standardize, or add --layer {name} and scale them yourself."
        )
    is_base = not has_head or family.head_kind == "sentence"
    task_class = family.base_class if is_base else family.task_class.replace("ForPreTraining", "ForMaskedLM")
    changes: Fields = {"architectures": [task_class], **family.exported}
    if not left_out and not tower:
        tensors = in_target_units(stored, tensors)
        if has_head and family.head_kind in ("classes", "tags"):
            changes |= label_fields(stored) | _padding_fields(family, reading)

    publication = Publication(layer.model, {file: text for file, text in kept.items() if is_model_file(file)})
    write_reading(reading, publication, family)
    _write_config(publication, changes)
    if tower:
        write_modules(publication, tower, network.tensors[f"{name}.embedding.weight"].shape[1])
    if reading.longest and (tower or (has_head and family.head_kind == "sentence")):
        publication.write(SENTENCE_CONFIG, publication.fields(SENTENCE_CONFIG) | {"max_seq_length": reading.longest})
    if isinstance(encoder := stored.preprocessing.encoders.get(DEFAULT_INPUT), ChatEncoder):
        _write_end_of_turn(publication, encoder)
    weights = _weight_files(tensors, family, has_head, prefixed=not is_base)
    if is_base and POOLER in kept:
        try:
            weights[WEIGHTS] |= unpacked_pooler(kept[POOLER])
        except ValueError:
            raise DamagedFileError(stored.path, f"the pooler of {name} cannot be read") from None
    texts = publication.files
    if not is_base or (not has_head and ".Dense" in texts.get(MODULES, "")):  # those modules would lack their weights
        sentence_files = (MODULES, SENTENCE_CONFIG, SENTENCE_MODEL)
        texts = {file: text for file, text in texts.items() if file not in sentence_files and "/" not in file}
    return Export("SentenceTransformer" if tower else task_class, left_out, texts, weights)


def chosen_layer(stored: StoredModel, name: str | None) -> tuple[str, Pretrained]:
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


def _padding_fields(family: Architecture, reading: Reading) -> Fields:
    """A decoder's classifier passes over a closing token that is also the padding, which this run's has read."""
    tokenizer = reading.tokenizer
    if not isinstance(family, Decoder) or tokenizer is None or tokenizer.padding is not None:
        return {}
    return {"pad_token_id": None} if marks_of(tokenizer.engine)[1][-1:] == [family.pad_token_id] else {}


def _write_config(publication: Publication, changes: Fields) -> None:
    config = publication.fields(CONFIG)
    config.update((key, "float32") for key in config.keys() & {"dtype", "torch_dtype"})
    stale = ("num_labels", "_num_labels", "function_to_apply") if "id2label" in changes else ()
    publication.write(CONFIG, {key: value for key, value in config.items() if key not in stale} | changes)


def _write_end_of_turn(publication: Publication, encoder: ChatEncoder) -> None:
    """A base model may not stop at the token that it has now learnt to end its answers with."""
    if encoder.chat.end not in (ends := encoder.tokenizer.ends):
        fields = publication.fields(GENERATION) | {"eos_token_id": [*ends, encoder.chat.end]}
        publication.write(GENERATION, {key: own for key, own in fields.items() if key != "_from_model_config"})


def _weight_files(
    tensors: dict[str, Array], family: Architecture, head: bool, prefixed: bool
) -> dict[str, dict[str, Array]]:
    renaming, files = family.renaming(head, prefixed), dict[str, dict[str, Array]]()
    for ours, values in tensors.items():
        for theirs, part in renaming.source(ours).written(values):
            folder, slash, name = theirs.rpartition("/")
            file = files.setdefault(folder + slash + WEIGHTS, {})
            file[name] = part
            if name.endswith(".running_var"):
                file[name.removesuffix("running_var") + "num_batches_tracked"] = np.zeros((), np.int64)
    return files
