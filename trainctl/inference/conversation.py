"""Talking with a chat model, which reads each turn only once."""

import logging
from collections.abc import Iterator, Sequence

import numpy as np
from msgspec.structs import replace

from trainctl.core.arrays import Array
from trainctl.core.errors import UsageError
from trainctl.data.encoders.chat import ChatEncoder
from trainctl.data.encoders.subwords import SubwordEncoder
from trainctl.data.needs import DEFAULT_INPUT
from trainctl.inference.batches import with_free_lengths
from trainctl.inference.generate import continuation
from trainctl.inference.sampling import Sampling, drawn_ids, usual_threads
from trainctl.nn.decoder import Decoder
from trainctl.pretrained.chat import Chat, ConversationError, Message, shared_start
from trainctl.pretrained.layer import Pretrained
from trainctl.pretrained.publication import Publication
from trainctl.store.model_file import StoredModel

_USUAL_LENGTH = 1000
_FIRST_CACHE = 2048  # tokens. One for a model's longest input can take many gigabytes
log = logging.getLogger("trainctl")


class Assistant:
    """Answers any conversation. What one has in common with the one before it is not read again."""

    def __init__(self, model: StoredModel, threads: int | None = None) -> None:
        stored, network = model.preprocessing, with_free_lengths(model.network)
        if not (stored.next_token and isinstance(encoder := stored.encoders[DEFAULT_INPUT], SubwordEncoder)):
            raise UsageError(
                f"--chat needs a pretrained language model, trained with `source: chat` or `text`. {model.path} is not."
            )
        if isinstance(encoder, ChatEncoder):
            template = encoder.template
        else:
            layer = next(layer for layer in model.member(0).network.layers if isinstance(layer, Pretrained))
            template = Publication(layer.model, stored.published.get(str(layer.name), {})).chat_template()
        self.tokenizer = encoder.tokenizer
        self._chat = Chat(replace(template, day=None), self.tokenizer)
        self._weights, self._threads = replace(model, network=network).module(), threads or usual_threads(network)
        self._decoder: Decoder | None = None
        self._room = 0  # of its cache
        self._text, self._read = list[int](), list[int]()  # this turn's ids so far, and those in the cache

    def warm_up(self) -> None:
        self._scores_after([self._chat.end] * 2)
        self._scores_after([self._chat.end])

    def prompt(self, messages: Sequence[Message]) -> list[int]:
        try:
            return self._chat.prompt(messages)
        except ConversationError as problem:
            raise ConversationError(f"Cannot answer: {problem}") from None

    def wanted_length(self, prompt: list[int], length: int | None) -> int:
        usual = Sampling(rules=self.tokenizer.generation).usual_length(len(prompt), _USUAL_LENGTH)
        return usual if length is None else length

    def room_after(self, prompt: list[int], length: int | None) -> int:
        """The most tokens of an answer."""
        if len(prompt) >= (longest := self.tokenizer.longest):
            raise ConversationError(
                f"The message makes {len(prompt):,} tokens, but the model reads only {longest:,}. Shorten it."
            )
        return min(self.wanted_length(prompt, length), longest - len(prompt))

    def answer(
        self, prompt: list[int], length: int, sampling: Sampling, random: np.random.Generator, drawn: list[int]
    ) -> Iterator[str]:
        """In pieces. Its tokens are added to `drawn`."""
        sampling = sampling._replace(ends={*sampling.ends, self._chat.end})

        def shown() -> Iterator[int]:
            for chosen in drawn_ids(self._scores_after, prompt, length, sampling, random):
                drawn.append(chosen)
                if chosen not in self._chat.special:
                    yield chosen

        self._text = []
        yield from continuation(self.tokenizer, [], shown())

    def _scores_after(self, ids: list[int]) -> Array:
        """A template may write earlier turns anew, so the cache holds only as far as the text is the same."""
        is_prompt = not self._text
        self._text += ids
        if self._decoder is None or len(self._text) > self._room:
            self._room = min(max(2 * len(self._text), _FIRST_CACHE), self.tokenizer.longest)
            self._decoder = Decoder(self._weights, self._room, self._threads)
        elif is_prompt:
            self._decoder.back_to(shared_start(self._read, ids[:-1]))
        if not self._decoder.streams:
            self._decoder.restart()
        self._read = self._text
        return self._decoder.read(self._text[self._decoder.steps :])


class Conversation:
    """A setting that is None is the model's own."""

    def __init__(
        self,
        model: StoredModel,
        system: str | None = None,
        length: int | None = None,
        temperature: float | None = None,
        top_k: int | None = None,
        top_p: float | None = None,
        seed: int | None = None,
        threads: int | None = None,
    ) -> None:
        self._assistant, self._length, self._random = Assistant(model, threads), length, np.random.default_rng(seed)
        self._sampling = Sampling.of(self._assistant.tokenizer, temperature, top_k, top_p, seed, answers=True)
        self._opening: list[Message] = [] if system is None else [{"role": "system", "content": system}]
        self._turns = list[Message]()
        self.cut_at: int | None = None  # the length that the latest answer reached, if it had not ended by then

    def answer(self, message: str) -> Iterator[str]:
        """In pieces, as it is drawn."""
        turns, prompt, length = self._fitting([*self._turns, {"role": "user", "content": message}])
        drawn, pieces = list[int](), list[str]()
        for piece in self._assistant.answer(prompt, length, self._sampling, self._random, drawn):
            pieces.append(piece)
            yield piece
        self._turns = [*turns, {"role": "assistant", "content": "".join(pieces)}]
        self.cut_at = length if len(drawn) == length else None

    def _fitting(self, turns: list[Message]) -> tuple[list[Message], list[int], int]:
        """The latest turns that leave room for an answer, their ids, and the most tokens of that answer."""
        assistant, longest = self._assistant, self._assistant.tokenizer.longest
        for first in range(0, len(turns), 2):
            prompt = assistant.prompt([*self._opening, *turns[first:]])
            if len(prompt) + min(assistant.wanted_length(prompt, self._length), longest // 4) <= longest:
                break
        length = assistant.room_after(prompt, self._length)
        if first:
            log.info("The model reads only %s tokens, so it forgets the earliest turns.", f"{longest:,}")
        return turns[first:], prompt, length
