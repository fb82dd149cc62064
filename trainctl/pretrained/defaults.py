"""A small published model for each kind of data."""

from collections.abc import Iterable

IMAGES = "facebook/dinov2-small"
SMALL_IMAGES = "microsoft/resnet-18"  # which is fine-tuned whole
LANGUAGE_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
ENGLISH = "sentence-transformers/all-MiniLM-L6-v2"
MULTILINGUAL = "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2"
_FOREIGN_SHARE = 0.01  # of letters beyond ASCII


def encoder_for(words: Iterable[str]) -> str:
    letters = list(filter(str.isalpha, "".join(words)))
    return MULTILINGUAL if sum(not letter.isascii() for letter in letters) > _FOREIGN_SHARE * len(letters) else ENGLISH
