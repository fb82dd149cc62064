"""A conversation, as the subwords of its model's chat template. Only those of the answers are targets."""

import functools
from collections.abc import Iterator

import numpy as np
from msgspec.structs import replace

from trainctl.core.errors import DataError
from trainctl.core.examples import NO_TARGET, Column
from trainctl.core.wording import counted
from trainctl.data.batch import Batch, Strings
from trainctl.data.encoders.subwords import SubwordEncoder, Subwords
from trainctl.data.sources.base import Source
from trainctl.pretrained.chat import Chat, ChatTemplate, ConversationError

_ANSWER = "\0\1"  # before each of an answer's subwords, as they are read


class ChatEncoder(SubwordEncoder, frozen=True, kw_only=True, tag="chat"):
    template: ChatTemplate

    @functools.cached_property
    def chat(self) -> Chat:
        return Chat(self.template, self.tokenizer)

    def batches(self, source: Source, slot: str, max_length: int | None) -> Iterator[Batch]:
        """A conversation that is too long ends after its last answer that fits. With none, it is skipped.

        Where no labels are wanted, every conversation needs its row, and a last question is put as `generate` puts it.
        """
        asks = source.request.new_file and not source.request.labels
        chat, vocabulary, most = self.chat, self.vocabulary, self.longest(max_length)
        limit = f"{'`max_length`' if most == max_length else 'the longest input of the model'}, {most:,} tokens"
        total, shortened, skipped, first = 0, 0, 0, ""
        for batch in source.batches([self.column]):
            rows, sequences = list[int](), list[list[str]]()
            for row, messages in enumerate(batch.columns[self.column]):
                try:
                    if asks and messages[-1]["role"] == "user":
                        ids, answers, is_whole = chat.prompt(messages), list[range](), True
                    else:
                        ids, answers, is_whole = chat.answered(messages, most)
                except ConversationError as problem:
                    raise DataError(f"{batch.origin[row]}: {problem}") from None
                if asks and not 0 < len(ids) <= most:
                    raise DataError(f"{batch.origin[row]} does not fit in {limit}. Shorten it, or remove it.")
                if not is_whole:
                    shortened, skipped = shortened + bool(answers), skipped + (not answers)
                    first = first or batch.origin[row]
                if ids:
                    rows.append(row)
                    sequences.append(subwords := [vocabulary[number] for number in ids])
                    for answer in answers:
                        subwords[answer.start : answer.stop] = (_ANSWER + subwords[at] for at in answer)
            total += batch.size
            if rows:
                yield Batch({slot: Strings.of_sequences(sequences)}, batch.take(np.array(rows)).origin)
        if first:
            if skipped == total:
                raise DataError(f"{source.path}: no conversation's first answer ends within {limit}.")
            source.tell(
                f"{first}: {shortened + skipped:,} of {counted(total, 'conversation')} did not fit in {limit}. "
                f"Ended after an earlier answer: {shortened:,}. Skipped: {skipped:,}."
            )

    def subwords(self, values: Strings, max_length: int | None, seconds: Strings | None = None) -> Subwords:
        ids = values.look_up(lambda name: self.tokenizer.engine.token_to_id(name.removeprefix(_ANSWER)) or 0)
        return Subwords(values.as_column(ids, self.tokenizer.size), np.zeros(len(values), bool))

    def labels(self, values: Strings, ids: Column) -> Column:
        """Each step's next token, if that is an answer's. No conversation's first token is."""
        targets = np.where(values.look_up(lambda name: name.startswith(_ANSWER)), ids.values, np.int32(NO_TARGET))
        return replace(ids, values=np.roll(targets, -1))
