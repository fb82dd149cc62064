"""Plain text. A batch is one stretch of it, which ends between two words."""

import re
from collections.abc import Iterator, Sequence

from trainctl.data.batch import Batch, Origin
from trainctl.data.sources.base import TEXT, Source
from trainctl.data.sources.text_files import TextFile

_LAST_WORD_BREAK = re.compile(r".*\w(?= \w)", re.DOTALL)  # no tokenizer joins what stands on its two sides


class RunningText(Source):
    def batches(self, columns: Sequence[str]) -> Iterator[Batch]:
        file, rest, origin = TextFile(self), "", Origin.of_examples(self.path, 1)
        for text in (block.text for block in file.blocks(long_lines=True)):
            if self.request.reading.comment:
                text = "".join(line for line in text.splitlines(keepends=True) if not file.is_comment(line))
            text = rest + text
            end = found.end() if (found := _LAST_WORD_BREAK.match(text)) else len(text)
            yield Batch({TEXT: text[:end]}, origin)
            rest = text[end:]
        yield Batch({TEXT: rest}, origin)


SOURCE = RunningText
