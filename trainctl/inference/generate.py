"""Sampling from a language model, a token at a time."""

import logging
from collections.abc import Iterable, Iterator

from trainctl.core.errors import UsageError
from trainctl.core.wording import listed
from trainctl.data.encoders.subwords import SubwordEncoder
from trainctl.data.encoders.text import TextEncoder, tokens_of
from trainctl.data.needs import DEFAULT_INPUT
from trainctl.inference.sampling import Sampling, sample_ids
from trainctl.pretrained.tokenizer import Tokenizer
from trainctl.store.model_file import StoredModel

_UNKNOWN_ID, _COMMONEST_ID = 0, 1
_USUAL_LENGTH = 200
_DECODED_BEFORE = 4  # subwords; a character has at most that many bytes


def generate(
    model: StoredModel,
    prompt: str,
    length: int | None = None,
    temperature: float | None = None,
    top_k: int | None = None,
    seed: int | None = None,
    threads: int | None = None,
    top_p: float | None = None,
) -> Iterator[str]:
    """The prompt, and then `length` tokens, each with the space before it; fewer, if the model ends its text.

    A setting that is None is the pretrained model's own, where it has one.
    """
    stored = model.preprocessing
    if not stored.next_token:
        raise UsageError(
            f"{model.path} was trained on {stored.format} data. generate needs a model trained with `source: "
            "text`, such as that of `trainctl init shakespeare_gpt`. For this one, use `trainctl predict`."
        )
    if isinstance(encoder := stored.encoders[DEFAULT_INPUT], SubwordEncoder):
        if stored.format == "chat":
            logging.getLogger("trainctl").info("This continues the prompt as plain text. For an answer, add --chat.")
        tokenizer = encoder.tokenizer
        ids, sampling = tokenizer.prompt(prompt), Sampling.of(tokenizer, temperature, top_k, top_p, seed)
        length = sampling.usual_length(len(ids), _USUAL_LENGTH) if length is None else length
        yield prompt
        yield from continuation(tokenizer, ids, sample_ids(model, ids, length, sampling, threads))
        return
    assert isinstance(encoder, TextEncoder)
    vocabulary = encoder.vocabulary
    if len(vocabulary) <= _COMMONEST_ID:
        raise UsageError(
            f"{model.path} has an empty vocabulary. Train it with a lower data.min_count, or on more text."
        )
    ids = encoder.ids_of(encoder.running(prompt)).tolist()
    written = tokens_of(prompt, encoder.tokens)
    if unknown := [token for token, number in zip(written, ids, strict=True) if number == _UNKNOWN_ID]:
        logging.getLogger("trainctl").warning(
            "The model does not know %s in the prompt.", listed(dict.fromkeys(unknown))
        )
    # With no prompt, start as after a line break; or, among words, after a full stop.
    starts = [vocabulary.index(mark) for mark in ("\n", ".") if mark in vocabulary]
    ids = ids or [*starts, _COMMONEST_ID][:1]

    length, temperature = _USUAL_LENGTH if length is None else length, 1.0 if temperature is None else temperature
    sampling = Sampling(temperature, top_k, top_p, seed, banned=(_UNKNOWN_ID,))  # it stands for no text
    space = "" if encoder.tokens == "char" else " "
    yield prompt
    for position, chosen in enumerate(sample_ids(model, ids, length, sampling, threads)):
        is_spaced = position == 0 and not prompt[-1:].strip()
        yield ("" if is_spaced else space) + vocabulary[chosen]


def continuation(tokenizer: Tokenizer, prompt: list[int], drawn: Iterable[int]) -> Iterator[str]:
    """A subword is decoded after those before it, which settle its space. One that ends inside a character waits."""
    ids = prompt[-_DECODED_BEFORE:]
    text = shown = tokenizer.decode(ids)
    for chosen in drawn:
        text = tokenizer.decode(ids := [*ids, chosen])
        if not text.endswith("\ufffd"):
            yield text[len(shown) :]
            text = shown = tokenizer.decode(ids := ids[-_DECODED_BEFORE:])
    yield text[len(shown) :]
