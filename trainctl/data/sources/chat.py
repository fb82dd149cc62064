"""Conversations in JSON Lines, or in a JSON array. A batch has each one's messages."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from trainctl.core.errors import DataError
from trainctl.core.wording import listed, quoted
from trainctl.data.batch import Batch, Origin
from trainctl.data.sources.base import TEXT, Source
from trainctl.data.sources.records import parsed
from trainctl.data.sources.text_files import TextFile
from trainctl.pretrained.chat import Message, answer_places

_ROLES = ("system", "developer", "user", "assistant", "tool")
_TOOL_KEYS = ("tools", "functions", "tool_calls", "function_call")
_ADVICE = (
    'Write one conversation on each line: {"messages": [{"role": "user", "content": "Hi"}, {"role": "assistant", '
    '"content": "Hello"}]}, or {"prompt": "Hi", "completion": "Hello"}.'
)


class Conversations(Source):
    def batches(self, columns: Sequence[str]) -> Iterator[Batch]:
        asks = self.request.new_file and not self.request.labels
        for records, origin in self._records():
            conversations = [messages_in(record, origin[row], asks) for row, record in enumerate(records)]
            yield Batch({TEXT: conversations}, origin)

    def _records(self) -> Iterator[tuple[list[Any], Origin]]:
        file = TextFile(self)
        if file.start().lstrip().startswith("["):
            records = parsed(self.path, 1, "".join(block.text for block in file.blocks(long_lines=True)), _ADVICE)
            yield from [(records, Origin.of_examples(self.path, len(records)))] if records else ()
            return
        for lines in file.filled_lines():
            origin = Origin(self.path, np.array([number for number, _ in lines]))
            yield [parsed(self.path, *line, _ADVICE) for line in lines], origin


def _fields(value: Any, where: str) -> dict[str, Any]:
    """Keys may be in any case. Programs that write tables give each object every key, with null for none."""
    if not isinstance(value, dict):
        raise DataError(f"{where} is not an object. {_ADVICE}")
    fields = {key.strip().lower(): own for key, own in value.items() if own is not None}
    if key := next(filter(fields.get, _TOOL_KEYS), None):
        raise DataError(f"{where} has {key}, but tools are not supported. Write them as text, in a message's content.")
    return fields


def messages_in(record: Any, where: str, asks: bool) -> list[Message]:
    """If it `asks`, it may end in a question."""
    fields = _fields(record, where)
    if "messages" in fields:
        if not isinstance(given := fields["messages"], list):
            raise DataError(f"{where}: messages is not a list. {_ADVICE}")
    elif "prompt" in fields and (asks or "completion" in fields):
        given = []
        for role, part in (("user", fields["prompt"]), ("assistant", fields.get("completion", []))):
            given += part if isinstance(part, list) else [{"role": role, "content": part}]
    else:
        found = f" Its keys are {listed(fields)}." if fields else ""
        raise DataError(f"{where} has neither messages, nor a prompt and a completion.{found} {_ADVICE}")
    messages = [_message(own, f"{where}, message {number}") for number, own in enumerate(given, 1)]
    if not answer_places(messages) and not (asks and messages and messages[-1]["role"] == "user"):
        if asks:
            raise DataError(f"{where} has no question: a last message with the role user.")
        raise DataError(f"{where} has no answer to learn from: a message with the role assistant, after another.")
    if fields.get("system") and messages[0]["role"] != "system":
        messages.insert(0, _message({"role": "system", "content": fields["system"]}, f"{where}, system"))
    return messages


def _message(given: Any, where: str) -> Message:
    """Its other keys are for the template."""
    fields = _fields(given, where)
    if absent := [key for key in ("role", "content") if key not in fields]:
        raise DataError(f"{where} has no {absent[0]}. {_ADVICE}")
    role, content = str(fields["role"]).strip().lower(), fields["content"]
    if role not in _ROLES:
        raise DataError(f"{where} has the role {quoted(role)}. Write system, user or assistant.")
    if isinstance(content, list) and all(isinstance(p, dict) and isinstance(p.get("text"), str) for p in content):
        content = "".join(part["text"] for part in content)
    if not isinstance(content, str):
        raise DataError(f"{where}: its content is not text. Write it as a string, in quotes.")
    if fields.get("weight", 1) not in (0, 1):
        raise DataError(f"{where}: its weight must be 1, or 0 for an answer that is not to be learnt.")
    return fields | {"role": role, "content": content}


SOURCE = Conversations
