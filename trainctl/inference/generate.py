"""Sampling from a language model, a token at a time."""

import logging
from collections.abc import Callable, Iterator

import numpy as np

from trainctl.core.arrays import Array
from trainctl.core.errors import TrainctlError, UsageError
from trainctl.core.wording import listed
from trainctl.data.layout import DEFAULT_INPUT
from trainctl.data.tokens import splitter
from trainctl.inference.batches import module_with
from trainctl.nn.network import Network
from trainctl.runs.model_file import StoredModel

_UNKNOWN_ID, _COMMONEST_ID = 0, 1
_PROMPT_STEPS_AT_ONCE = 256


def generate(
    model: StoredModel,
    prompt: str,
    length: int,
    temperature: float = 1.0,
    top_k: int | None = None,
    seed: int | None = None,
    threads: int | None = None,
) -> Iterator[str]:
    """The prompt, and then `length` tokens, each with the space that goes before it."""
    stored = model.preprocessing
    if not stored.next_token:
        raise UsageError(
            f"{model.path} was trained on {stored.layout.format} data. generate needs a model of the source `text`, "
            "such as that of `trainctl init shakespeare_lstm`. For this one, use `trainctl predict`."
        )
    vocabulary = stored.vocabularies[DEFAULT_INPUT]
    if len(vocabulary.tokens) <= _COMMONEST_ID:
        raise UsageError(f"{model.path} knows no tokens. Train it with a lower data.min_count, or on more text.")
    ids = stored.encode_text(prompt).tolist()
    written = splitter(stored.layout.tokens)(prompt)
    if unknown := [token for token, number in zip(written, ids, strict=True) if number == _UNKNOWN_ID]:
        logging.getLogger("trainctl").warning(
            "The model does not know %s in the prompt.", listed(dict.fromkeys(unknown))
        )
    # With no prompt, start as after a line break; or, among words, after a full stop.
    starts = [vocabulary.tokens.index(mark) for mark in ("\n", ".") if mark in vocabulary.tokens]
    ids = ids or [*starts, _COMMONEST_ID][:1]

    read, random = next_token_reader(model, threads), np.random.default_rng(seed)
    space = "" if vocabulary.kind == "char" else " "
    yield prompt
    for position in range(length):
        ids = [sample(read(ids), temperature, top_k, random)]
        is_spaced = position == 0 and not prompt[-1:].strip()
        yield ("" if is_spaced else space) + vocabulary.tokens[ids[0]]


def carries_state(network: Network) -> bool:
    """Whether all that a step needs of the earlier ones is in the recurrent layers' states."""
    return all(layer.streams for layer in network.layers)


def next_token_reader(model: StoredModel, threads: int | None = None) -> Callable[[list[int]], Array]:
    """A function that reads further tokens, and returns the scores for the one after them."""
    network = model.network
    # One token's work is too little to share out.
    module = module_with(network, model.tensors, threads or 1)
    state, context = None, list[int]()

    def read_with_state(ids: list[int]) -> Array:
        nonlocal state
        for start in range(0, len(ids), _PROMPT_STEPS_AT_ONCE):
            scores = module.forward(np.array([ids[start : start + _PROMPT_STEPS_AT_ONCE]]), initial_state=state)
            state = module.final_state
        return scores[0, -1]

    def read_again(ids: list[int]) -> Array:
        context[:] = [*context, *ids][-model.preprocessing.layout.sequence_length :]
        return module.forward(np.array([context]))[0, -1]

    return read_with_state if carries_state(network) else read_again


def sample(scores: Array, temperature: float, top_k: int | None, random: np.random.Generator) -> int:
    """Never the unknown token, which stands for no text. A temperature of 0 takes the likeliest."""
    scores = scores[_COMMONEST_ID:].astype(np.float64)
    if not np.isfinite(scores).all():
        raise TrainctlError("The model's output is not finite. Its state has blown up: try a shorter --length.")
    if temperature == 0:
        return _COMMONEST_ID + int(scores.argmax())
    candidates = np.arange(len(scores)) if top_k is None else np.argsort(-scores, kind="stable")[:top_k]
    with np.errstate(over="ignore"):
        weights = np.exp((scores[candidates] - scores.max()) / temperature)
    return _COMMONEST_ID + int(random.choice(candidates, p=weights / weights.sum()))
