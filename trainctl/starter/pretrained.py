"""Turns a starter config for text or images into one that fine-tunes a published model."""

import contextlib
import math
import os
from collections.abc import Iterator
from dataclasses import dataclass, field

from trainctl.core.errors import ConfigError, UsageError
from trainctl.core.examples import longest_lengths
from trainctl.core.settings.convert import convert
from trainctl.core.settings.paths import FolderOrName
from trainctl.core.shapes import Shape
from trainctl.core.system import forward_slashes
from trainctl.data.dataset import Dataset
from trainctl.data.encoders.text import TextEncoder
from trainctl.data.needs import DEFAULT_INPUT
from trainctl.nn.network import Network
from trainctl.pretrained.families.architecture import Architecture, ImageArchitecture, TextArchitecture
from trainctl.pretrained.families.decoder import Decoder
from trainctl.pretrained.families.vit import Vit
from trainctl.pretrained.framing import Framing
from trainctl.pretrained.hub import Repository
from trainctl.pretrained.layer import Pretrained
from trainctl.pretrained.publication import Publication
from trainctl.pretrained.sentences import POOLINGS, SentenceHead
from trainctl.pretrained.tokenizer import Tokenizer
from trainctl.starter.draft import Draft, Layer, unused
from trainctl.starter.estimate import Cost, time_note

ENGLISH = "sentence-transformers/all-MiniLM-L6-v2"
MULTILINGUAL = "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2"
LANGUAGE_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
IMAGES = "microsoft/resnet-18"
_OWN_VOCABULARY = ("tokens", "lowercase", "max_vocabulary", "max_length")
_SMALL_SIDE = 64  # images below this are stretched to it, and not to the model's own size
_SUBWORDS_PER_WORD = 1.2  # for the estimate of time
_UNIT_VECTOR_RATE = 10
_FOREIGN_SHARE = 0.01  # of letters beyond ASCII


@dataclass
class FineTuning(Draft):
    """`dataset` was loaded as the config from scratch would load it, which needs no model."""

    dataset: Dataset | None = None
    accumulation_steps: int = 1
    cost: Cost = field(init=False)

    def loaded(self) -> Dataset:
        assert self.dataset is not None
        return self.dataset

    def notes(self, dataset: Dataset) -> list[str]:
        return [note for note in dataset.notes if not note.startswith(("Vocabulary", "max_length"))]

    def training_lines(self, dataset: Dataset) -> tuple[list[str], str]:
        trained, scored = (len(dataset.splits.get(split, ())) for split in ("train", "validation"))
        window = (self.batch or 1) * self.accumulation_steps
        windows = math.ceil(trained / window)
        epochs = min(max(self.updates // windows, self.epoch_range[0]), self.epoch_range[1])
        warmup = 0 if self.has_output else epochs * windows // 10
        lines = [
            "optimizer:",
            "  type: adamw",
            f"  learning_rate: {self.optimizer['learning_rate']}",
            f"  lr_scheduler: {{type: cosine, warmup_updates: {warmup}}}  # warms up, then decays to zero",
            "  clip_global_norm: 1",
            "train:",
            f"  epochs: {epochs}",
            f"  batch_size: {self.batch}",
            f"  accumulation_steps: {self.accumulation_steps}",
            *self.refit_lines(scored),
        ]
        return lines, time_note(epochs * self.cost.epoch_seconds(trained, scored, window), stops_early=False)

    def size_up(self, trunk: Layer, example: Shape, passes: float) -> None:
        """`passes` as in `Cost`: under 3, the published weights are frozen."""
        network = Network([convert(trunk, Pretrained)], {DEFAULT_INPUT: example})
        self.cost = Cost(network.work, sum(spec.size for spec in network.tensors.values()) * (passes >= 3), passes)


def fine_tuning(scratch: Draft, model: str) -> Draft:
    """An empty `model` is one that suits the data."""
    source = scratch.data["source"]
    if source not in ("images", "idx", "lines", "conll", "text") and not scratch.data.get("text_columns"):
        lacks = "no column of text" if source == "table" else "only arrays"
        raise UsageError(f"--pretrained is for text and images, but this data has {lacks}. Leave it out.")
    scratch.folds = 0
    dataset = scratch.loaded()
    are_images = source in ("images", "idx")
    chosen = model or (IMAGES if are_images else LANGUAGE_MODEL if source == "text" else _encoder_for(dataset))
    with _as_option():
        publication = Publication.of(Repository.open(convert(chosen, FolderOrName), None))
        family = publication.architecture(head=False)
    if isinstance(family, TextArchitecture) == are_images or (source == "text" and not isinstance(family, Decoder)):
        wanted = "images" if are_images else "next-token prediction" if source == "text" else "text"
        raise UsageError(f"--pretrained {chosen}: this data needs a model for {wanted}. Leave the name out to get one.")
    with _as_option():  # so that `train` accepts what is written
        if isinstance(family, TextArchitecture):
            tokenizer = publication.tokenizer(family, head=False, generates=source == "text")
        elif isinstance(family, ImageArchitecture):
            framing = publication.framing(family)
        sentence = publication.sentence_head() if scratch.with_encoder else None
    data = {key: value for key, value in scratch.data.items() if key not in (*_OWN_VOCABULARY, "shape")}
    draft = FineTuning(scratch.title, data, [], scratch.reasons, scratch.loss, per_step=scratch.per_step)
    draft.refits = scratch.refits
    draft.dataset, draft.optimizer = dataset, {"learning_rate": 0.001}
    name = unused("trunk", {*data.get("text_columns", ()), *data.get("id_columns", ())})
    place = forward_slashes(os.path.abspath(chosen)) if os.path.isdir(chosen) else chosen
    trunk = {"type": "pretrained", "name": name, "model": place}
    if are_images:
        _for_images(draft, trunk, family, framing, max(dataset.preprocessing.inputs["data"].dims[1:]))
    elif source == "text":
        _for_running_text(draft, trunk, tokenizer)
    else:
        _for_texts(draft, trunk, family, tokenizer.longest, sentence, scratch)
    return draft


@contextlib.contextmanager
def _as_option() -> Iterator[None]:
    try:
        yield
    except ConfigError as problem:
        raise UsageError(f"--pretrained: {problem}") from None


def _encoder_for(dataset: Dataset) -> str:
    stored = dataset.preprocessing
    texts = (found for found in stored.encoders.values() if isinstance(found, TextEncoder) and not found.feature)
    words = (word for found in texts for word in found.vocabulary[:2000])
    letters = list(filter(str.isalpha, "".join(words)))
    return MULTILINGUAL if sum(not letter.isascii() for letter in letters) > _FOREIGN_SHARE * len(letters) else ENGLISH


def _for_images(draft: FineTuning, trunk: Layer, family: Architecture, framing: Framing, side: int) -> None:
    everything, is_vit = f"{trunk['name']}.*", isinstance(family, Vit)
    draft.layers = [trunk, {"type": "first_step" if is_vit else "global_avg_pool"}]
    if side < _SMALL_SIDE and not is_vit and framing.resized:
        draft.set("shape", [_SMALL_SIDE, _SMALL_SIDE], "the images are small, so they are resized only to this")
        draft.rules = [({"match": everything, "lr_mult": 0.3}, "a lower learning rate for the pretrained weights")]
        draft.batch, draft.updates, draft.epoch_range = 32, 500, (2, 10)
        draft.size_up(trunk, Shape("image", (framing.shape[0], _SMALL_SIDE, _SMALL_SIDE)), passes=3)
    else:
        draft.rules = [({"match": everything, "grad_req": "null"}, "frozen; with many images, try lr_mult: 0.1")]
        draft.optimizer, draft.batch, draft.updates, draft.epoch_range = {"learning_rate": 0.003}, 16, 100, (2, 10)
        draft.size_up(trunk, Shape("image", framing.shape), passes=1)


def _for_running_text(draft: FineTuning, trunk: Layer, tokenizer: Tokenizer) -> None:
    draft.title = "Adapts a language model to a text. `trainctl generate` then writes more of it."
    draft.layers, draft.has_output = [trunk | {"head": True}], True
    draft.data["sequence_length"] = min(256, tokenizer.longest)
    draft.rules = [
        ({"match": f"{trunk['name']}.*", "grad_req": "null"}, "frozen"),
        ({"match": f"{trunk['name']}.layers.*", "lora": {"rank": 8}}, "trains a small LoRA adapter on each matrix"),
    ]
    draft.optimizer, draft.batch, draft.accumulation_steps, draft.epoch_range = {"learning_rate": 0.0005}, 1, 4, (1, 1)
    draft.tokenizers = {DEFAULT_INPUT: tokenizer}
    draft.dataset = Draft.loaded(draft)  # an example is so many subwords, and not characters
    draft.size_up(draft.layers[0], Shape("tokens", draft.dataset.preprocessing.inputs[DEFAULT_INPUT].dims), passes=2.2)


def _for_texts(
    draft: FineTuning, trunk: Layer, family: Architecture, longest: int, sentence: SentenceHead | None, scratch: Draft
) -> None:
    """Each text's branch gives way to the model, which they all share."""
    is_small = getattr(family, "hidden_size", math.inf) <= 512
    draft.rules = [
        ({"match": f"{trunk['name']}.*", "lr_mult": 0.1 if is_small else 0.03}, "a lower rate for pretrained weights")
    ]
    draft.updates, draft.epoch_range, draft.batch, draft.accumulation_steps = 600, (2, 10), 16, 2
    lengths = longest_lengths(draft.loaded().splits["train"])
    subwords = 2 + int(_SUBWORDS_PER_WORD * (1 if lengths is None else lengths.mean()))
    draft.size_up(trunk, Shape("tokens", (min(subwords, longest),)), passes=3)
    if scratch.with_encoder is None:
        draft.layers = [trunk]
        return
    draft.rules += scratch.rules
    readers, pooling = list[str](), _pooling(family, sentence)
    trunk = trunk if pooling else trunk | {"head": True}

    def encoder(text: str, name: str) -> list[Layer]:
        model = trunk | ({"name": f"{trunk['name']}_{name}", "share": trunk["name"]} if readers else {})
        readers.append(name)
        *layers, last = [model | {"inputs": [text]}, *({"type": kind} for kind in pooling)]
        return [*layers, last | {"name": name}] if layers else [last]

    draft.layers = scratch.with_encoder(encoder)
    if len(draft.layers) == 1 + len(pooling):  # one text and nothing else needs no wiring
        draft.layers = [trunk, *({"type": kind} for kind in pooling)]
        if sentence and sentence.steps[-1:] == (None,):
            rule = {"match": f"{draft.network()[-1]['name']}.*", "lr_mult": _UNIT_VECTOR_RATE}
            draft.rules.append((rule, "a higher rate, since it reads vectors of length 1"))


def _pooling(family: Architecture, sentence: SentenceHead | None) -> list[str]:
    """The types of the layers that give one vector for a text. Empty if only the model's own head can."""
    if sentence is None:
        return ["last_step" if isinstance(family, Decoder) else "global_avg_pool"]
    if sentence.folders or len(sentence.modes) > 1:
        return []
    return [POOLINGS[sentence.modes[0]]().type_name, *["l2_normalize"] * len(sentence.steps)]
