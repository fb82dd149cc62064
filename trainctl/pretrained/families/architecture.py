"""What a family says of itself: the keys of config.json that it reads, its layers, and their tensors' names."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Annotated, ClassVar, Literal

import msgspec

from trainctl.core.arrays import Array
from trainctl.core.errors import ConfigError
from trainctl.core.shapes import Kind, Shape
from trainctl.ir.functions import Function
from trainctl.nn.layers.activation import Activation
from trainctl.nn.layers.base import Layer
from trainctl.nn.layers.combine import Add, Multiply
from trainctl.nn.layers.composite import Group
from trainctl.nn.layers.dense import Dense
from trainctl.nn.layers.dropout import Dropout
from trainctl.nn.layers.slice import Slice
from trainctl.nn.renaming import Renaming, Source
from trainctl.pretrained.fields import Allowed, Fields
from trainctl.pretrained.sentences import SentenceHead

Size = Annotated[int, msgspec.Meta(ge=1, le=2**24)]
Depth = Annotated[int, msgspec.Meta(ge=1, le=1000)]
Rate = Annotated[float, msgspec.Meta(ge=0, lt=1)]
Epsilon = Annotated[float, msgspec.Meta(gt=0, le=1)]
Factor = Annotated[float, msgspec.Meta(ge=1e-6, le=1e30)]
Names = Mapping[str, str | tuple[str, ...] | Source]
Head = Literal["language model", "classes", "tags", "sentence"]

ACTIVATIONS: dict[str, Function] = {
    "gelu": "gelu", "gelu_new": "gelu_tanh", "gelu_fast": "gelu_tanh", "gelu_pytorch_tanh": "gelu_tanh",
    "relu": "relu", "silu": "silu", "swish": "silu", "tanh": "tanh",
}  # fmt: skip


class Architecture(msgspec.Struct, frozen=True, kw_only=True, tag_field="model_type"):
    """Fields have the names and defaults that `transformers` gives them."""

    architectures: tuple[str, ...] | None = None  # the task class that saved it
    num_labels: Size = 2

    reads: ClassVar[Kind]
    pooling: ClassVar[str] = "global_avg_pool"  # the type of layer that makes one vector of the trunk's output
    base_class: ClassVar[str]  # the class that has no head
    base_prefix: ClassVar[str]  # of the trunk's tensors, in a file that has a head
    heads: ClassVar[Mapping[str, Head]]  # by how a task class's name ends
    implemented: ClassVar[Allowed] = {}
    harmless: ClassVar[frozenset[str]] = frozenset()  # fields that change nothing that is computed here
    aliases: ClassVar[Mapping[str, str]] = {}  # other names for its fields, which win over their own
    exported: ClassVar[Fields] = {}  # what an export's config.json must say

    @classmethod
    def with_aliases(cls, config: Fields) -> Fields:
        rest = {name: value for name, value in config.items() if name not in cls.aliases}
        return rest | {own: config[alias] for alias, own in cls.aliases.items() if config.get(alias) is not None}

    @classmethod
    def tidied(cls, config: Fields) -> Fields:
        """config.json under the names of this class's fields."""
        return config

    def layers(self, head: bool) -> Sequence[Layer]:
        return [*self.trunk(), *(self.head() if head else ())]

    @property
    def has_segments(self) -> bool:
        """Whether it tells the two texts of a pair apart by ids of their own."""
        return False

    def with_segments(self, layers: Sequence[Layer]) -> Sequence[Layer]:
        """Its layers, reading those ids too."""
        raise NotImplementedError

    def trunk(self) -> Sequence[Layer]:
        """From the input to `last_hidden_state`."""
        raise NotImplementedError

    def head(self) -> Sequence[Layer]:
        raise NotImplementedError

    def plain_head(self) -> Sequence[Layer]:
        """The layers after the trunk that an export can write as the head."""
        return self.head()

    def from_plain_head(self, tensors: dict[str, Array]) -> dict[str, Array]:
        """The tensors with which the head computes the same."""
        return tensors

    def trunk_names(self) -> Names:
        """Without the base prefix. See `Renaming`."""
        raise NotImplementedError

    def head_names(self) -> Names:
        raise NotImplementedError

    def objection_to(self, shape: Shape) -> str | None:
        raise NotImplementedError

    @property
    def task_class(self) -> str:
        return (self.architectures or (self.base_class,))[0]

    @property
    def has_saved_head(self) -> bool:
        return (self.architectures or (self.base_class,))[0] != self.base_class

    @property
    def module_folders(self) -> Sequence[str]:
        """Those that hold further weights."""
        return ()

    @property
    def tied_names(self) -> Mapping[str, str]:
        """For each tensor that the head shares: its name in a file that stores it again, by our name for it."""
        return {}

    @property
    def head_kind(self) -> Head:
        for ending, kind in self.heads.items():
            if self.task_class.endswith(ending):
                return kind
        problem = "which has no head" if self.task_class == self.base_class else "whose head is not implemented"
        raise ConfigError(
            f"cannot keep the model's head: it was saved as {self.task_class}, {problem}. Remove `head`, and add "
            "layers of your own after it.",
            ("head",),
        )

    def renaming(self, head: bool, prefixed: bool) -> Renaming:
        prefix, rules = f"{self.base_prefix}." if prefixed else "", {}
        for ours, theirs in self.trunk_names().items():
            source = theirs if isinstance(theirs, Source) else Source(theirs)
            rules[ours] = replace(source, names=tuple(prefix + name for name in source.parts))
        return Renaming({**rules, **(self._all_head_names() if head else {})})

    def _all_head_names(self) -> Names:
        return self.head_names()

    def to_json(self) -> str:
        return msgspec.json.encode(self).decode()


class TextArchitecture(Architecture, frozen=True, kw_only=True):
    vocab_size: Size
    tie_word_embeddings: bool = True
    sentence: SentenceHead | None = None  # from the sentence-transformers files, if it is used as the head

    reads: ClassVar[Kind] = "tokens"
    usual_tokenizer: ClassVar[str]  # the class, where the files name none
    output_weight: ClassVar[str]  # of a language model's head, in the file

    def layers(self, head: bool) -> Sequence[Layer]:
        if head and self.sentence:
            trunk = self.trunk()
            return [*trunk, *self.sentence.layers(str(trunk[-1].name))]
        return super().layers(head)

    def _all_head_names(self) -> Names:
        return self.sentence.tensor_names() if self.sentence else self.head_names()

    @property
    def has_saved_head(self) -> bool:
        return not self.sentence and super().has_saved_head

    @property
    def head_kind(self) -> Head:
        return "sentence" if self.sentence else super().head_kind

    @property
    def module_folders(self) -> Sequence[str]:
        return self.sentence.folders if self.sentence else ()

    @property
    def tied_names(self) -> Mapping[str, str]:
        is_tied = self.head_kind == "language model" and self.tie_word_embeddings
        return {"embedding.weight": self.output_weight} if is_tied else {}

    @property
    def skipped_padding(self) -> int | None:
        """The id that the head passes over at the end of a text."""
        return None

    @property
    def longest(self) -> int:
        """The most tokens that an input may have."""
        raise NotImplementedError

    @property
    def tied_to(self) -> str | None:
        """What a language model's output layer shares."""
        return "embedding" if self.tie_word_embeddings else None

    def objection_to(self, shape: Shape) -> str | None:
        if shape.kind != "tokens":
            return f"reads text, but gets {shape}. Give it a table's `text_columns`, text, or ids of shape (N, T)."
        if not shape.ragged and shape.dims[0] > self.longest:
            return f"reads at most {self.longest:,} tokens, but gets {shape}. Cut them with data.max_length."
        return None


class ImageArchitecture(Architecture, frozen=True, kw_only=True):
    num_channels: Size = 3

    reads: ClassVar[Kind] = "image"
    reads_any_size: ClassVar[bool] = True
    adds_mean: ClassVar[bool] = False  # its head reads the patches' mean beside the class token
    usual_processor: ClassVar[str] = "ConvNext"  # how its class's name starts, where the files name none
    heads: ClassVar[Mapping[str, Head]] = {"ForImageClassification": "classes"}

    def objection_to(self, shape: Shape) -> str | None:
        if shape.kind != "image" or shape.features != self.num_channels:
            return f"reads images of ({self.num_channels}, H, W), but gets {shape}."
        return None


def dropout(name: str, rate: float) -> list[Layer]:
    return [Dropout(name=name, rate=rate)] if rate else []


def residual(number: int, source: str, *branch: Layer, rate: float = 0.0) -> list[Layer]:
    """The branch, then dropout, and then `source` added, as the layer `residualNUMBER`."""
    layers = [*branch, *dropout(f"dropout{number}", rate)]
    return [*layers, Add(name=f"residual{number}", inputs=(source, str(layers[-1].name)))]


def stack(each: Iterable[Sequence[Layer]]) -> Layer:
    """As a block named `layers`, but its copies may differ."""
    return Group(name="layers", layers=tuple(Group(name=str(at), layers=tuple(own)) for at, own in enumerate(each)))


def gated_halves(units: int, activation: Function, use_bias: bool) -> list[Layer]:
    """One matrix of twice the units, whose first half gates its second."""
    return [
        Dense(name="linear1", units=2 * units, use_bias=use_bias),
        Slice(name="first_half", stop=units),
        Activation(name="gate", function=activation),
        Slice(name="second_half", start=units, inputs=("linear1",)),
        Multiply(name="gated", inputs=("gate", "second_half")),
    ]
