"""The heads that all decoders have in common."""

from collections.abc import Mapping, Sequence
from typing import ClassVar

from trainctl.nn.layers.base import Layer
from trainctl.nn.layers.dense import Dense
from trainctl.nn.layers.pooling import LastStep
from trainctl.pretrained.families.architecture import Head, Names, TextArchitecture


class Decoder(TextArchitecture, frozen=True, kw_only=True):
    pad_token_id: int | None = None

    pooling: ClassVar[str] = "last_step"
    output_weight: ClassVar[str] = "lm_head.weight"
    heads: ClassVar[Mapping[str, Head]] = {
        "LMHeadModel": "language model",
        "ForCausalLM": "language model",
        "ForSequenceClassification": "classes",
    }
    language_class: ClassVar[str]

    @property
    def task_class(self) -> str:
        """A file without a head has a language model's all the same, if that is the embedding."""
        saved = super().task_class
        return self.language_class if saved == self.base_class and self.tie_word_embeddings else saved

    @property
    def skipped_padding(self) -> int | None:
        return self.pad_token_id if self.head_kind == "classes" else None

    def head(self) -> Sequence[Layer]:
        if self.head_kind == "classes":
            return [LastStep(name="head.last_step"), Dense(name="head.output", units=self.num_labels, use_bias=False)]
        return [Dense(name="head.output", units=self.vocab_size, use_bias=False, share=self.tied_to)]

    def head_names(self) -> Names:
        return {"head.output.": "score." if self.head_kind == "classes" else "lm_head."}
