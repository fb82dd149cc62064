"""What `pretrained` layers bring to a run: a pinned revision, an architecture, a tokenizer, and a way with images.

A new run reads the models' small files. They are then stored with the preprocessing, so nothing later needs the hub.
"""

import contextlib
from collections.abc import Iterator, Mapping, Sequence

from msgspec.structs import replace

from trainctl.config import Config, LoadedConfig
from trainctl.core.errors import ConfigError, DataError
from trainctl.data.dataset import Dataset
from trainctl.data.needs import DEFAULT_INPUT, SEGMENTS, DataNeeds
from trainctl.data.settings import NEXT_TOKEN_FORMATS, PAIR_INPUT
from trainctl.nn.layers import Layer
from trainctl.nn.layers.wiring import input_names, layer_names
from trainctl.nn.network import Network
from trainctl.pretrained.families.architecture import ImageArchitecture, TextArchitecture
from trainctl.pretrained.framing import Framing
from trainctl.pretrained.hub import CONFIG, VOCABULARIES, Repository
from trainctl.pretrained.layer import Pretrained
from trainctl.pretrained.publication import Publication
from trainctl.pretrained.tokenizer import Tokenizer
from trainctl.pretrained.weights import POOLER, packed_pooler

Files = dict[str, str]  # their texts, by name
_ARCHITECTURE = "architecture"  # beside the stored files: what they were read as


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


def with_poolers(dataset: Dataset, network: Network) -> Dataset:
    """Keeps the pooler of each model that runs without its head, for export. This needs the weights."""
    published = dict(dataset.preprocessing.published)
    for _, name, layer in _pretrained(network.layers):
        if not layer.share and not (layer.head and layer.family.has_saved_head):
            pooler = packed_pooler(Repository.open(layer.model, layer.revision), layer.family)
            published[name] = published[name] | ({POOLER: pooler} if pooler else {})
    return replace(dataset, preprocessing=replace(dataset.preprocessing, published=published))


class Publications:
    """`layers` are the config's, with their architectures. `stored` are the files of a run that is resumed."""

    def __init__(self, config: Config, stored: Mapping[str, Files] | None) -> None:
        self.layers, self._format = list(config.network), config.data.format
        self._reads_images = self._format in ("images", "idx") or bool(config.data.image_columns)
        self._new = dict[str, Publication]()
        self._reads_text = self._format in ("table", "lines", "conll", *NEXT_TOKEN_FORMATS)
        for index, name, layer in _pretrained(config.network):
            with _at_layer(index):
                if stored is None:
                    repository = Repository.open(layer.model, layer.revision)
                    self._new[name] = Publication.of(repository, layer.ignore_fields)
                    architecture = self._new[name].architecture(layer.head).to_json()
                    layer = replace(layer, revision=repository.revision)
                elif CONFIG in stored.get(name, ()):
                    read = replace(layer, architecture=stored[name].get(_ARCHITECTURE, stored[name][CONFIG]))
                    architecture = read.family.to_json()
                else:
                    raise DataError(f"The run's stored preprocessing is damaged: the {CONFIG} of {name} is missing.")
                self.layers[index] = layer = replace(layer, architecture=architecture)
            sources = input_names(config.network)[index]
            if config.data.text_pair and sources in ((DEFAULT_INPUT,), (PAIR_INPUT,)):
                self.layers[index] = layer.reading_pair(sources[0], sources[0] + SEGMENTS)

    def added_to(self, needs: DataNeeds) -> DataNeeds:
        tokenizers, framing, classes = dict[str, Tokenizer](), None, list[str]()
        for index, name, layer in _pretrained(self.layers) if self._new else ():
            publication, family, (source, *_) = self._new[name], layer.family, input_names(self.layers)[index]
            with _at_layer(index):
                if isinstance(family, TextArchitecture) and self._reads_text:
                    tokenizer = publication.tokenizer(family, layer.head, generates=self._format in NEXT_TOKEN_FORMATS)
                    if self._format == "chat":
                        needs = replace(needs, chat_template=publication.chat_template())
                    if tokenizers.setdefault(source, tokenizer) != tokenizer:
                        raise ConfigError(
                            f"reads {source!r}, which an earlier pretrained layer reads with a different tokenizer."
                        )
                elif isinstance(family, ImageArchitecture):
                    own = self._framing(publication, family)
                    if framing not in (None, own):
                        raise ConfigError("preprocesses images differently from an earlier pretrained layer.")
                    framing = own
                if layer.head and index == len(self.layers) - 1 and family.head_kind in ("classes", "tags"):
                    classes = publication.classes()
        return replace(needs, tokenizers=tokenizers, framing=framing, classes=classes * (len(needs.outputs) == 1))

    def kept_in(self, dataset: Dataset) -> Dataset:
        """A tokenizer that reads the data is stored with it, and so not again."""
        if not self._new:
            return dataset
        published, notes = dict[str, Files](), list[str]()
        for index, name, layer in _pretrained(self.layers):
            files = self._new[name].files
            published[name] = {file: files[file] for file in files if not (self._reads_text and file in VOCABULARIES)}
            published[name][_ARCHITECTURE] = layer.architecture or ""
            notes.append(
                f"Pretrained: {name} is {layer.model}" + (f" at {layer.revision[:10]}" if layer.revision else "")
            )
            if not self._reads_text:
                _refuse_padded_ids(dataset, layer, input_names(self.layers)[index][0])
        preprocessing = replace(dataset.preprocessing, published=published)
        return replace(dataset, preprocessing=preprocessing, notes=notes + dataset.notes)

    def _framing(self, publication: Publication, family: ImageArchitecture) -> Framing | None:
        """Arrays are used as they stand, so they can do without."""
        with contextlib.nullcontext() if self._reads_images else contextlib.suppress(ConfigError):
            return publication.framing(family)
        return None


def _refuse_padded_ids(dataset: Dataset, layer: Pretrained, source: str) -> None:
    """A decoder's classifier reads the last token that is not padding, which arrays must mark by their lengths."""
    family = layer.family
    if not (layer.head and isinstance(family, TextArchitecture)) or (padding := family.skipped_padding) is None:
        return
    for split, examples in dataset.splits.items():
        ids = examples.inputs.get(source)
        if ids is None or ids.starts is None or ids.lengths is None:
            continue
        if ((ids.values[ids.starts + ids.lengths - 1] == padding) & (ids.lengths > 1)).any():
            raise DataError(
                f"Some {split} sequences end in the id {padding}, the pad_token_id of {layer.model}, whose classifier "
                "reads the last token before the padding. Add an array `lengths` that leaves the padding out."
            )
