"""What `pretrained` layers bring to a run: a pinned revision, an architecture, a tokenizer, and a way with pictures.

A new run reads the models' small files. They are then stored with the preprocessing, so nothing later needs the hub.
"""

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from msgspec.structs import replace

from trainctl.config import Config, LoadedConfig
from trainctl.core.errors import ConfigError, DataError
from trainctl.data.dataset import Dataset
from trainctl.data.layout import DataNeeds
from trainctl.nn.layers import Layer
from trainctl.nn.layers.wiring import input_names, layer_names
from trainctl.pretrained.families.architecture import ImageArchitecture, TextArchitecture
from trainctl.pretrained.framing import Framing
from trainctl.pretrained.hub import CONFIG, GENERATION, PREPROCESSOR, TOKENIZER, Repository, json_object
from trainctl.pretrained.image_processor import read_framing
from trainctl.pretrained.layer import Pretrained
from trainctl.pretrained.tokenizer import Tokenizer

Files = dict[str, str]  # their texts, by name


def _pretrained(layers: Sequence[Layer]) -> Iterator[tuple[int, str, Pretrained]]:
    for index, (layer, name) in enumerate(zip(layers, layer_names(layers), strict=True)):
        if isinstance(layer, Pretrained):
            yield index, name, layer


@contextlib.contextmanager
def _at_layer(index: int) -> Iterator[None]:
    try:
        yield
    except ConfigError as problem:
        raise ConfigError(str(problem), ("network", index, *problem.key)) from None


def pinned(loaded: LoadedConfig) -> LoadedConfig:
    """With the hub's commit as each model's revision."""
    layers = list(loaded.config.network)
    for index, _, layer in _pretrained(loaded.config.network):
        with loaded.locating(), _at_layer(index):
            layers[index] = replace(layer, revision=Repository.open(layer.model, layer.revision).revision)
    return replace(loaded, config=replace(loaded.config, network=tuple(layers)))


class Publications:
    """`layers` are the config's, with their architectures. `stored` are the files of a run that is resumed."""

    def __init__(self, config: Config, stored: Mapping[str, Files] | None) -> None:
        self.layers, self._files, self._format = list(config.network), dict[str, Files](), config.data.format
        self._is_new = stored is None
        for index, name, layer in _pretrained(config.network):
            with _at_layer(index):
                if stored is None:
                    repository = Repository.open(layer.model, layer.revision)
                    layer, self._files[name] = replace(layer, revision=repository.revision), repository.texts()
                elif CONFIG in stored.get(name, ()):
                    self._files[name] = stored[name]
                else:
                    raise DataError(f"The run's stored preprocessing is damaged: the {CONFIG} of {name} is missing.")
                self.layers[index] = layer.described_by(self._files[name][CONFIG])

    def added_to(self, needs: DataNeeds) -> DataNeeds:
        tokenizers, framing, classes = dict[str, Tokenizer](), None, list[str]()
        for index, name, layer in _pretrained(self.layers) if self._is_new else ():
            files, family, (source,) = self._files[name], layer.family, input_names(self.layers)[index]
            with _at_layer(index):
                if isinstance(family, TextArchitecture) and self._format in ("table", "lines", "conll", "text"):
                    tokenizer = _tokenizer(layer.model, files, family)
                    if tokenizers.setdefault(source, tokenizer) != tokenizer:
                        raise ConfigError(
                            f"reads {source!r}, which an earlier pretrained layer reads with a different tokenizer."
                        )
                elif isinstance(family, ImageArchitecture):
                    own = self._framing(layer.model, files, family)
                    if framing not in (None, own):
                        raise ConfigError("preprocesses images differently from an earlier pretrained layer.")
                    framing = own
                if layer.head and index == len(self.layers) - 1 and family.head_kind != "language model":
                    classes = _published_classes(json_object(files[CONFIG], CONFIG))
        return replace(needs, tokenizers=tokenizers, framing=framing, classes=classes)

    def kept_in(self, dataset: Dataset) -> Dataset:
        """A tokenizer that the layout holds is not stored again."""
        if not self._is_new:
            return dataset
        held = {tokenizer.definition for tokenizer in dataset.preprocessing.layout.tokenizers.values()}
        published = {
            name: {file: text for file, text in files.items() if text not in held}
            for name, files in self._files.items()
        }
        notes = [
            f"Pretrained: {name} is {layer.model}" + (f" at {layer.revision[:10]}" if layer.revision else "")
            for _, name, layer in _pretrained(self.layers)
        ]
        preprocessing = replace(dataset.preprocessing, published=published)
        return replace(dataset, preprocessing=preprocessing, notes=notes + dataset.notes)

    def _framing(self, model: str, files: Files, family: ImageArchitecture) -> Framing | None:
        needed = self._format in ("images", "idx")
        if PREPROCESSOR not in files:
            if needed:
                raise ConfigError(
                    f"{model} has no {PREPROCESSOR} to say how its images are prepared. Add that file, or give "
                    "prepared arrays, with `source: npz`.",
                    ("model",),
                )
            return None
        with contextlib.nullcontext() if needed else contextlib.suppress(ConfigError):
            return read_framing(json_object(files[PREPROCESSOR], f"{model}: {PREPROCESSOR}"), model, family)
        return None


def _tokenizer(model: str, files: Files, family: TextArchitecture) -> Tokenizer:
    if TOKENIZER not in files:
        raise ConfigError(
            f"{model} has no {TOKENIZER}. To make one, load its tokenizer in `transformers`, and call "
            "save_pretrained(FOLDER) on that and on the model. Or give ids, with `source: npz`.",
            ("model",),
        )
    configs = [json_object(files[name], f"{model}: {name}") for name in (GENERATION, CONFIG) if name in files]

    def ids(key: str) -> list[int]:
        given: Any = next((config[key] for config in configs if config.get(key) is not None), [])
        listed = given if isinstance(given, list) else [given]
        return [number for number in listed if type(number) is int and 0 <= number < family.vocab_size]

    ends = ids("eos_token_id")
    start = [*ids("bos_token_id"), *ends, None][0]
    return Tokenizer(files[TOKENIZER], family.vocab_size, family.longest, start, tuple(ends))


def _published_classes(config: dict[str, Any]) -> list[str]:
    """Empty unless the head's outputs have names of their own."""
    labels = config.get("id2label")
    names = [labels.get(str(index)) for index in range(len(labels))] if isinstance(labels, dict) else []
    if not all(isinstance(name, str) and name for name in names) or names[:1] == ["LABEL_0"]:
        return []
    # ImageNet has two cranes.
    return [f"{name} ({index})" if name in names[:index] else str(name) for index, name in enumerate(names)]
