"""Turns a starter config for text or pictures into one that fine-tunes a published model."""

import math
import os
from dataclasses import dataclass, field

from trainctl.core.errors import ConfigError, UsageError
from trainctl.core.settings.convert import convert
from trainctl.core.settings.paths import FolderOrName
from trainctl.data.loading import Dataset
from trainctl.data.starter.draft import Draft, Layer, flow, unused
from trainctl.data.starter.text import text_layers
from trainctl.nn.pretrained.architecture import Architecture, TextArchitecture
from trainctl.nn.pretrained.decoder import Decoder
from trainctl.nn.pretrained.layer import Pretrained
from trainctl.nn.pretrained.vit import Vit

ENGLISH = "sentence-transformers/all-MiniLM-L6-v2"
MULTILINGUAL = "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2"
LANGUAGE_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PICTURES = "microsoft/resnet-18"
_OWN_VOCABULARY = ("tokens", "lowercase", "max_vocabulary", "max_length")
_SMALL_SIDE = 64  # pictures below this are stretched to it, and not to the model's own size
_FOREIGN_SHARE = 0.01  # of letters beyond ASCII


@dataclass
class FineTuning(Draft):
    """`dataset` was loaded as the config from scratch would load it, which needs no model."""

    dataset: Dataset | None = None
    has_head: bool = False
    rules: list[tuple[Layer, str]] = field(default_factory=list)  # each with its reason
    batch: tuple[int, int] = (32, 1)  # examples, and accumulation steps

    def loaded(self) -> Dataset:
        assert self.dataset is not None
        return self.dataset

    def notes(self, dataset: Dataset) -> list[str]:
        return [note for note in dataset.notes if not note.startswith(("Vocabulary", "max_length"))]

    def network(self) -> list[Layer]:
        return self.layers if self.has_head else super().network()

    def training_lines(self, examples: int) -> list[str]:
        windows = math.ceil(examples / math.prod(self.batch))
        epochs = min(max(self.updates // windows, self.epoch_range[0]), self.epoch_range[1])
        warmup = 0 if self.has_head else epochs * windows // 10
        return [
            "optimizer:",
            "  type: adamw",
            f"  learning_rate: {self.learning_rate}",
            f"  lr_scheduler: {{type: cosine, warmup_updates: {warmup}}}  # up to that rate, then down to zero",
            "  clip_global_norm: 1",
            "params:",
            *(f"  - {flow(rule)}  # {reason}" for rule, reason in self.rules),
            "train:",
            f"  epochs: {epochs}",
            f"  batch_size: {self.batch[0]}",
            f"  accumulation_steps: {self.batch[1]}",
        ]


def fine_tuning(scratch: Draft, model: str) -> Draft:
    """An empty `model` is one that suits the data."""
    source = scratch.data["source"]
    if source not in ("images", "idx", "lines", "conll", "text") and not scratch.data.get("text_columns"):
        lacks = "no column of text" if source == "table" else "only arrays"
        raise UsageError(f"--pretrained is for text and pictures, and this data has {lacks}. Leave it out.")
    dataset = scratch.loaded()
    are_pictures = source in ("images", "idx")
    chosen = model or (PICTURES if are_pictures else LANGUAGE_MODEL if source == "text" else _encoder_for(dataset))
    family = _family_of(chosen)
    if isinstance(family, TextArchitecture) == are_pictures or (source == "text" and not isinstance(family, Decoder)):
        wanted = "pictures" if are_pictures else "next-token prediction" if source == "text" else "text"
        raise UsageError(f"--pretrained {chosen}: this data needs a model for {wanted}. Leave the name out to get one.")
    data = {key: value for key, value in scratch.data.items() if key not in (*_OWN_VOCABULARY, "shape")}
    draft = FineTuning(scratch.title, data, [], scratch.reasons, scratch.loss, per_step=scratch.per_step)
    draft.dataset, draft.learning_rate = dataset, 0.001
    name = unused("trunk", {*data.get("text_columns", ()), *data.get("id_columns", ())})
    trunk = {"type": "pretrained", "name": name, "model": os.path.abspath(chosen) if os.path.isdir(chosen) else chosen}
    if are_pictures:
        _for_pictures(draft, trunk, family, max(dataset.preprocessing.inputs["data"].dims[1:]))
    elif source == "text":
        assert isinstance(family, Decoder)
        _for_running_text(draft, trunk, family)
    else:
        _for_texts(draft, trunk, family, scratch.layers)
    return draft


def _family_of(model: str) -> Architecture:
    try:
        return Pretrained(model=convert(model, FolderOrName)).family
    except ConfigError as problem:
        raise UsageError(f"--pretrained: {problem}") from None


def _encoder_for(dataset: Dataset) -> str:
    stored = dataset.preprocessing
    words = (word for found in stored.vocabularies.values() if found.kind != "id" for word in found.tokens[:2000])
    letters = list(filter(str.isalpha, "".join(words)))
    return MULTILINGUAL if sum(not letter.isascii() for letter in letters) > _FOREIGN_SHARE * len(letters) else ENGLISH


def _for_pictures(draft: FineTuning, trunk: Layer, family: Architecture, side: int) -> None:
    everything, is_vit = f"{trunk['name']}.*", isinstance(family, Vit)
    draft.layers = [trunk, {"type": "first_step" if is_vit else "global_avg_pool"}]
    if side < _SMALL_SIDE and not is_vit:
        draft.set("shape", [_SMALL_SIDE, _SMALL_SIDE], "the pictures are small, so they are stretched only to this")
        draft.rules = [({"match": everything, "lr_mult": 0.3}, "the published weights move more slowly")]
        draft.updates, draft.epoch_range = 500, (2, 10)
    else:
        draft.rules = [({"match": everything, "grad_req": "null"}, "frozen; with many pictures, try lr_mult: 0.1")]
        draft.learning_rate, draft.batch, draft.updates, draft.epoch_range = 0.003, (16, 1), 100, (2, 10)


def _for_running_text(draft: FineTuning, trunk: Layer, family: Decoder) -> None:
    draft.title = "Adapts a language model to a text. `trainctl generate` then writes more of it."
    draft.layers, draft.has_head = [trunk | {"head": True}], True
    draft.data["sequence_length"] = min(256, family.longest)
    draft.rules = [
        ({"match": f"{trunk['name']}.*", "grad_req": "null"}, "frozen,"),
        ({"match": f"{trunk['name']}.layers.*", "lora": {"rank": 8}}, "but for a small adapter on each matrix"),
    ]
    draft.learning_rate, draft.batch, draft.epoch_range = 0.0005, (1, 4), (1, 1)


def _for_texts(draft: FineTuning, trunk: Layer, family: Architecture, scratch_layers: list[Layer]) -> None:
    """Each text's branch gives way to the model, which they all share."""
    is_small = getattr(family, "hidden_size", math.inf) <= 512
    draft.rules = [
        ({"match": f"{trunk['name']}.*", "lr_mult": 0.1 if is_small else 0.03}, "published weights move slowly")
    ]
    draft.updates, draft.epoch_range, draft.batch = 600, (2, 10), (16, 2)
    if draft.per_step:
        draft.layers = [trunk]
        return
    draft.set("max_length", 256, "longer texts are cut to this many pieces, which bounds time and memory")
    usual, place = [layer["type"] for layer in text_layers()], 0
    while place < len(scratch_layers):
        branch = scratch_layers[place : place + len(usual)]
        if [layer["type"] for layer in branch] != usual:
            draft.layers.append(branch[0])
            place += 1
            continue
        pooling = {"type": "last_step" if isinstance(family, Decoder) else "global_avg_pool"}
        model = trunk
        if any(layer["type"] == "pretrained" for layer in draft.layers):
            model = trunk | {"name": f"{trunk['name']}_{branch[-1]['name']}", "share": trunk["name"]}
        draft.layers += [model | _only(branch[0], "inputs"), pooling | _only(branch[-1], "name")]
        place += len(usual)


def _only(layer: Layer, key: str) -> Layer:
    return {key: layer[key]} if key in layer else {}
