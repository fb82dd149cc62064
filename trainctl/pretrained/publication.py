"""A model's small files, and all that they say: its architecture, tokenizer, image preparation and class names."""

import datetime
import json
from collections.abc import Collection, Mapping
from typing import Any, Self

from msgspec.structs import replace

from trainctl.core.errors import ConfigError
from trainctl.pretrained.chat import ChatTemplate
from trainctl.pretrained.families import read_architecture
from trainctl.pretrained.families.architecture import Architecture, ImageArchitecture, TextArchitecture
from trainctl.pretrained.families.rotary import without
from trainctl.pretrained.fields import Fields
from trainctl.pretrained.framing import Framing
from trainctl.pretrained.generation import GENERATION_FIELDS, Generation, read_generation
from trainctl.pretrained.hub import (
    ADDED_TOKENS,
    CHAT_TEMPLATE,
    CONFIG,
    GENERATION,
    MODULES,
    PREPROCESSOR,
    PROCESSOR,
    TOKENIZER_CONFIG,
    VOCABULARIES,
    Repository,
    json_object,
)
from trainctl.pretrained.image_processor import read_framing
from trainctl.pretrained.sentences import SentenceHead, read_sentence_head, read_sentence_input
from trainctl.pretrained.tokenizer import Tokenizer
from trainctl.pretrained.tokenizer_config import checked_class, lower_cased, read_tokenizer_config, tokenizer_definition

# Where the model was when it was saved. Nothing reads them, and a model that is shared must not carry them.
_PLACES = (
    "_name_or_path", "name_or_path", "special_tokens_map_file", "tokenizer_file", "full_tokenizer_file", "vocab_file",
    "merges_file", "cache_dir",
)  # fmt: skip


class Publication:
    """`files` are their texts, by name, without paths and without the `ignored` fields."""

    def __init__(self, model: str, files: Mapping[str, str], ignored: Collection[str] = ()) -> None:
        self.model, self.files = model, dict(files)
        dropped = {*_PLACES, *ignored}
        for name in files:
            if name.endswith(".json") and name not in (*VOCABULARIES, ADDED_TOKENS, MODULES):
                fields = self.fields(name)
                if (kept := without(fields, dropped)).keys() != fields.keys() or (ignored and kept != fields):
                    self.write(name, kept)

    @classmethod
    def of(cls, repository: Repository, ignored: Collection[str] = ()) -> Self:
        return cls(repository.model, repository.texts(), ignored)

    def fields(self, name: str) -> Fields:
        """Empty if there is no such file."""
        return json_object(self.files.get(name, "{}"), f"{self.model}: {name}")

    def write(self, name: str, fields: Fields) -> None:
        self.files[name] = json.dumps(fields, indent=2) + "\n"

    def architecture(self, head: bool) -> Architecture:
        family = read_architecture(self.fields(CONFIG), self.model)
        # A sentence model's config may still name the language model that it was made from.
        pools = '.Pooling"' in self.files.get(MODULES, "") and family.task_class.endswith(("MaskedLM", "CausalLM"))
        if head and isinstance(family, TextArchitecture) and (pools or not family.has_saved_head):
            return replace(family, sentence=self.sentence_head())
        return family

    def sentence_head(self) -> SentenceHead | None:
        return read_sentence_head(self.files[MODULES], self.fields, self.model) if MODULES in self.files else None

    def tokenizer(self, family: TextArchitecture, head: bool, generates: bool = False) -> Tokenizer:
        config = read_tokenizer_config(self.fields, self.model)
        name = checked_class(self.tokenizer_class(family), self.model, CONFIG)
        definition = tokenizer_definition(self.files, config, name, family.vocab_size, self.model)
        sentence = read_sentence_input(self.fields, self.model)
        longest = (family.sentence and sentence.max_seq_length) or config.model_max_length or family.longest
        ends = self._ids("eos_token_id", family)
        return Tokenizer(
            lower_cased(definition) if sentence.do_lower_case else definition,
            family.vocab_size,
            int(min(longest, family.longest)),
            start=[*self._ids("bos_token_id", family), *ends, None][0],
            ends=tuple(ends),
            keeps_end=config.truncation_side == "left",
            splits_special=config.split_special_tokens,
            padding=family.skipped_padding if head else None,
            generation=self._generation() if generates else Generation(),
        )

    def chat_template(self) -> ChatTemplate:
        source = self.files.get(CHAT_TEMPLATE) or self.fields(TOKENIZER_CONFIG).get("chat_template")
        if isinstance(source, list):
            named = (entry for entry in source if isinstance(entry, dict) and entry.get("name") == "default")
            source = next(named, {}).get("template")
        if not source or not isinstance(source, str):
            raise ConfigError(
                f"{self.model} has no chat template. Choose a model that was tuned for chat (its name often ends in "
                f"Instruct), or put a {CHAT_TEMPLATE} in its folder.",
                ("model",),
            )
        config = read_tokenizer_config(self.fields, self.model)
        tokens = {f"{role}_token": config.token(role) or "" for role in config.special if "." not in role}
        return ChatTemplate(source, tokens, datetime.date.today() if "strftime_now" in source else None)

    def framing(self, family: ImageArchitecture) -> Framing:
        nested = self.fields(PROCESSOR).get("image_processor")
        if not isinstance(nested, dict) and PREPROCESSOR not in self.files:
            raise ConfigError(
                f"{self.model} has no {PREPROCESSOR} to say how its images are prepared. Add that file, or give "
                "prepared arrays, with `source: npz`.",
                ("model",),
            )
        return read_framing(nested if isinstance(nested, dict) else self.fields(PREPROCESSOR), self.model, family)

    def classes(self) -> list[str]:
        """Empty unless the head's outputs have names of their own."""
        labels = self.fields(CONFIG).get("id2label")
        names = [labels.get(str(index)) for index in range(len(labels))] if isinstance(labels, dict) else []
        if not all(isinstance(name, str) and name for name in names) or names[:1] == ["LABEL_0"]:
            return []
        # ImageNet has two cranes.
        return [f"{name} ({index})" if name in names[:index] else str(name) for index, name in enumerate(names)]

    def tokenizer_class(self, family: TextArchitecture) -> str:
        named = (self.fields(file).get("tokenizer_class") for file in (TOKENIZER_CONFIG, CONFIG))
        return str(next(filter(None, named), family.usual_tokenizer))

    def _ids(self, key: str, family: TextArchitecture) -> list[int]:
        found = (self.fields(name).get(key) for name in (GENERATION, CONFIG))
        given: Any = next((value for value in found if value is not None), [])
        listed = given if isinstance(given, list) else [given]
        return [number for number in listed if type(number) is int and 0 <= number < family.vocab_size]

    def _generation(self) -> Generation:
        if GENERATION in self.files:
            return read_generation(self.fields(GENERATION), self.model, GENERATION)
        fields = {name: value for name, value in self.fields(CONFIG).items() if name in GENERATION_FIELDS}
        return read_generation(fields, self.model, CONFIG)
