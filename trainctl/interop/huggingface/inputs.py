"""An export's tokenizer and image processor, which must prepare the input as the run did."""

from contextlib import suppress
from dataclasses import dataclass

from trainctl.core.errors import ConfigError
from trainctl.data.encoders.array import ArrayEncoder
from trainctl.data.encoders.subwords import SubwordEncoder
from trainctl.data.needs import DEFAULT_INPUT
from trainctl.data.pipeline import Pipeline
from trainctl.pretrained.families.architecture import Architecture, ImageArchitecture, TextArchitecture
from trainctl.pretrained.framing import Framing
from trainctl.pretrained.hub import PREPROCESSOR, PROCESSOR, TOKENIZER, TOKENIZER_CONFIG
from trainctl.pretrained.image_processor import framing_fields
from trainctl.pretrained.publication import Publication
from trainctl.pretrained.tokenizer import Tokenizer
from trainctl.pretrained.tokenizer_config import plain_fields, with_prefix_space


@dataclass(frozen=True)
class Reading:
    """How a run prepares one of its inputs."""

    tokenizer: Tokenizer | None
    max_length: int | None
    by_word: bool  # each word is split into subwords by itself
    framing: Framing | None
    scales_arrays: bool

    @property
    def longest(self) -> int | None:
        """The most subwords that a text may have."""
        return min(self.tokenizer.longest, self.max_length or self.tokenizer.longest) if self.tokenizer else None


def reading_of(preprocessing: Pipeline, source: str) -> Reading:
    """`source` may be a layer that the images pass first, such as a random flip."""
    encoders, max_length = preprocessing.encoders, preprocessing.max_length
    encoder = encoders.get(source) or encoders.get(DEFAULT_INPUT)
    if isinstance(encoder, ArrayEncoder):
        return Reading(None, max_length, False, encoder.framing, encoder.factor != 1 or bool(encoder.scales))
    tokenizer = encoder.tokenizer if isinstance(encoder, SubwordEncoder) else None
    return Reading(tokenizer, max_length, preprocessing.format == "conll", None, False)


def write_reading(reading: Reading, publication: Publication, family: Architecture) -> None:
    if isinstance(family, TextArchitecture) and (tokenizer := reading.tokenizer):
        spaced = reading.by_word and bool(tokenizer.word_prefix)
        publication.files[TOKENIZER] = with_prefix_space(tokenizer.definition) if spaced else tokenizer.definition
        fields = plain_fields(publication.fields(TOKENIZER_CONFIG), tokenizer, publication.tokenizer_class(family))
        fields |= {"model_max_length": reading.longest}
        publication.write(TOKENIZER_CONFIG, fields | ({"add_prefix_space": True} if spaced else {}))
    elif isinstance(family, ImageArchitecture) and reading.framing:
        with suppress(ConfigError):
            if publication.framing(family) == reading.framing:
                return
        publication.files.pop(PROCESSOR, None)
        publication.write(PREPROCESSOR, framing_fields(reading.framing))
