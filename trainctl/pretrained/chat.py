"""A model's chat template, which writes a conversation as the text that the model reads."""

import datetime
import functools
import json
from collections.abc import Sequence
from typing import Any, NoReturn

import msgspec

from trainctl.core.errors import DataError
from trainctl.core.extras import require
from trainctl.core.wording import quoted
from trainctl.pretrained.tokenizer import Tokenizer

Message = dict[str, Any]  # with a role and a content, which are strings
_PROBE: list[Message] = [{"role": "user", "content": "Which?"}, {"role": "assistant", "content": "That one."}]


class ConversationError(DataError):
    """About one conversation. Whoever knows where it came from adds that."""


class ChatTemplate(msgspec.Struct, frozen=True, omit_defaults=True):
    source: str  # Jinja
    tokens: dict[str, str] = {}  # its variables, such as eos_token
    day: datetime.date | None = None  # for one that writes the date: a run's data must not change overnight


class Chat:
    """Conversations as one model's ids."""

    def __init__(self, template: ChatTemplate, tokenizer: Tokenizer) -> None:
        self._tokenizer, self._compiled = tokenizer, _compiled(template.source)
        self._variables = dict[str, Any](template.tokens, tools=None, documents=None, raise_exception=_refuse)
        self._variables["strftime_now"] = (template.day or datetime.date.today()).strftime
        added = tokenizer.engine.get_added_tokens_decoder()
        special = {number: token.content for number, token in added.items() if token.special}
        text = self._rendered(_PROBE, asks=False)
        closing = [number for number in tokenizer.encode(text.rpartition(_PROBE[1]["content"])[2]) if number in special]
        if not closing:
            raise DataError(
                "The model's chat template puts no special token after an answer, so nothing tells where one ends."
            )
        self.end = closing[0]  # of a turn
        self.special = frozenset(special)
        self._markers = [token for token in special.values() if token in text]

    def prompt(self, messages: Sequence[Message]) -> list[int]:
        """What the next answer follows."""
        return self._tokenizer.encode(self._checked(messages, asks=True))

    def answered(self, messages: Sequence[Message], most: int) -> tuple[list[int], list[range], bool]:
        """The ids up to the last answer that ends within `most`, where each answer is, and whether all are there."""
        text = self._checked(messages, asks=False)
        ids, answers, is_whole = self._tokenizer.encode(text), list[range](), True
        for place in answer_places(messages):
            prompt = self._rendered(messages[:place], asks=True)
            # The prompt's last space may be one token with the start of the answer.
            start = shared_start(self._tokenizer.encode(prompt), ids)
            if not (start and text.startswith(prompt.rstrip()) and self.end in ids[start:]):
                raise ConversationError(
                    f"the model's chat template writes what comes before message {place + 1} in one way to ask for "
                    "it, and in another once it is there, so the model would not learn from what it is later shown."
                )
            if not (is_whole := (stop := ids.index(self.end, start) + 1) <= most):
                break
            answers.append(range(start, stop))
        return ids[: answers[-1].stop if answers else 0], answers, is_whole

    def _checked(self, messages: Sequence[Message], asks: bool) -> str:
        text = self._rendered(messages, asks)
        for number, message in enumerate(messages, 1):
            role, content = message["role"], message["content"]
            if asks and role == "assistant":  # the model's own words
                continue
            if marker := next((marker for marker in self._markers if marker in content), None):
                raise ConversationError(
                    f"message {number} contains {quoted(marker)}, with which the model marks turns. Remove it."
                )
            if role != "assistant" and content.strip() not in text:  # an answer may lose its reasoning
                raise ConversationError(
                    f"the model's chat template leaves out message {number}, whose role is {role}. Put its text in a "
                    "user's message."
                )
        return text

    def _rendered(self, messages: Sequence[Message], asks: bool) -> str:
        try:
            return self._compiled.render(self._variables, messages=list(messages), add_generation_prompt=asks)
        except Exception as problem:  # a template is a program, and may raise anything
            raise ConversationError(f"the model's chat template stopped with {str(problem)[:300]!r}.") from None


def answer_places(messages: Sequence[Message]) -> list[int]:
    """The places of the messages to learn from. A greeting that opens a conversation answers nothing."""
    return [at for at, own in enumerate(messages) if at and own["role"] == "assistant" and own.get("weight") != 0]


def shared_start(first: Sequence[int], second: Sequence[int]) -> int:
    """How many ids both begin with."""
    differing = (at for at, (one, other) in enumerate(zip(first, second, strict=False)) if one != other)
    return next(differing, min(len(first), len(second)))


def _refuse(message: object) -> NoReturn:
    raise ValueError(message)


@functools.cache
def _compiled(source: str) -> Any:
    """With the dialect that `transformers` gives templates. The sandbox keeps them from Python's objects and files."""
    sandbox, extensions = (require(f"jinja2.{part}", "pretrained") for part in ("sandbox", "ext"))

    class Generation(extensions.Extension):  # type: ignore[misc, name-defined]
        tags = frozenset({"generation"})  # some templates put it around answers; it writes nothing

        def parse(self, parser: Any) -> Any:
            next(parser.stream)
            return parser.parse_statements(("name:endgeneration",), drop_needle=True)

    environment = sandbox.ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[Generation, extensions.loopcontrols]
    )
    environment.filters["tojson"] = functools.partial(json.dumps, ensure_ascii=False)  # Jinja's own escapes HTML
    try:
        return environment.from_string(source)
    except (require("jinja2", "pretrained").TemplateError, RecursionError, SyntaxError) as problem:
        raise DataError(f"The model's chat template is damaged: {str(problem).rstrip('.')}.") from None
