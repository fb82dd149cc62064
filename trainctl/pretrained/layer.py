"""A published model as a layer. The families and the hub are imported only when a network has one."""

import json
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, ClassVar, Self

from msgspec.structs import replace

from trainctl.core.errors import ConfigError
from trainctl.core.settings.paths import FilePath, FolderOrName
from trainctl.core.shapes import Kind, Shape
from trainctl.nn.layers.base import Layer, Sample
from trainctl.nn.layers.composite import Composite, SavedWeights
from trainctl.nn.layers.tensors import TensorSpec

if TYPE_CHECKING:
    from trainctl.pretrained.families.architecture import Architecture


class Pretrained(Composite, frozen=True, kw_only=True, tag="pretrained"):
    """A model in the `transformers` format, from a folder or the Hugging Face hub. `head` keeps its published head."""

    model: FolderOrName
    revision: str | None = None
    head: bool = False
    adapter: FilePath | None = None  # a folder of PEFT's LoRA adapters, which are merged into the weights
    ignore_fields: tuple[str, ...] = ()  # of its JSON files, which are then read as if they lacked them
    architecture: str | None = None  # what its config.json says, as JSON. A run fills it in for the model file

    accepts: ClassVar[tuple[Kind, ...]] = ("tokens", "image")

    @classmethod
    def samples(cls) -> list[Sample]:
        sizes = {"vocab_size": 9, "n_embd": 6, "n_layer": 1, "n_head": 2, "n_inner": 7, "n_positions": 600}
        settings = {"model": "sample", "head": True, "architecture": json.dumps({"model_type": "gpt2", **sizes})}
        return [Sample(settings, (Shape("tokens", (7,), ragged=True, vocabulary=9),))]

    @property
    def family(self) -> "Architecture":
        from trainctl.pretrained.families import stored_architecture
        from trainctl.pretrained.hub import json_object

        fields = json_object(self.described().architecture or "", f"The architecture of {self.model}")
        return stored_architecture(fields, self.model)

    def described(self) -> Self:
        """With its architecture, and with the hub's commit as its revision."""
        if self.architecture is not None:
            return self
        from trainctl.pretrained.hub import Repository
        from trainctl.pretrained.publication import Publication

        repository = Repository.open(self.model, self.revision)
        family = Publication.of(repository, self.ignore_fields).architecture(self.head)
        return replace(self, revision=repository.revision, architecture=family.to_json())

    @property
    def reads_ids(self) -> bool:
        return self.family.reads == "tokens"

    def reading(self, inputs: Sequence[str]) -> Self:
        """A second input has a pair's segment ids."""
        return self if len(inputs) == 2 else super().reading(inputs)

    def reading_pair(self, ids: str, segments: str) -> Self:
        return replace(self, inputs=(ids, segments)) if self.family.has_segments else self

    def resolved(self, shapes: Sequence[Shape], auto_units: int | None) -> Self:
        return self.described()

    def parts(self, shape: Shape) -> Sequence[Layer]:
        family = self.family
        if problem := family.objection_to(shape):
            raise ConfigError(f"({self.model}) {problem}")
        if len(self.inputs or ()) < 2:
            return family.layers(self.head)
        if not family.has_segments:
            raise ConfigError(f"({self.model}) takes one input, since it has no segment ids.", ("inputs",))
        return family.with_segments(family.layers(self.head))

    def saved_weights(self, specs: Mapping[str, TensorSpec]) -> SavedWeights | None:
        from trainctl.pretrained.adapter import AdaptedWeights
        from trainctl.pretrained.weights import PublishedWeights

        if self.share:
            return None
        published = PublishedWeights(self.model, self.revision, self.family, self.head, str(self.name), specs)
        return AdaptedWeights(published, self.adapter, self.ignore_fields) if self.adapter else published


def has_pretrained(layers: Sequence[Layer]) -> bool:
    return any(isinstance(layer, Pretrained) for layer in layers)
