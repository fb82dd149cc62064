"""Plain text for next-token prediction, in consecutive pieces. Each token's label is the one after it."""

from collections.abc import Iterator

import numpy as np
from msgspec.structs import replace

from trainctl.core.errors import ConfigError
from trainctl.data.formats.text_files import line_blocks, unix_ends
from trainctl.data.layout import DEFAULT_INPUT, DataNeeds, Layout, Request, common_layout
from trainctl.data.pieces import running_pieces
from trainctl.data.raw import Coded, CodedJoiner, Origin, Raw
from trainctl.data.settings import DataSettings
from trainctl.data.tokens import splitter

DEFAULT_SEQUENCE_LENGTH = 64


def survey(path: str, settings: DataSettings, needs: DataNeeds) -> Layout:
    if needs.targets == "numbers" or needs.multi_label:
        raise ConfigError("next-token prediction needs softmax_cross_entropy", ("loss",))
    length = settings.sequence_length or DEFAULT_SEQUENCE_LENGTH
    if (tokenizer := needs.tokenizers.get(DEFAULT_INPUT)) and length > tokenizer.longest:
        if settings.sequence_length:
            message = f"must be at most {tokenizer.longest:,}, the pretrained model's longest input"
            raise ConfigError(message, ("data", "sequence_length"))
        length = tokenizer.longest
    return replace(common_layout(settings, needs, "text"), per_step=True, sequence_length=length)


def read(path: str, request: Request) -> Iterator[Raw]:
    length, split = request.layout.sequence_length, splitter(request.layout.tokens)
    ahead = int(request.labels)  # the last token is only a label
    joiner, held, done = CodedJoiner(), 0, 0
    texts, tokenizer = _texts(path, request), request.layout.tokenizers.get(DEFAULT_INPUT)
    for tokens in map(Coded.of, running_pieces(texts, tokenizer) if tokenizer else map(split, texts)):
        joiner.add(tokens)
        held += len(tokens)
        if request.new_file and (whole := (held - ahead) // length * length) > 0:
            tokens = joiner.result()
            yield _pieces(Coded(tokens.names, tokens.codes[: whole + ahead]), whole, length, Origin(path, first=done))
            joiner, held, done = CodedJoiner(), held - whole, done + whole // length
            joiner.add(Coded.of(tokens.names[code] for code in tokens.codes[whole:].tolist()))
    if held > ahead:
        yield _pieces(joiner.result(), held - ahead, length, Origin(path, first=done))


def _texts(path: str, request: Request) -> Iterator[str]:
    comment = request.layout.comment
    for block in line_blocks(path, request, long_lines=True):
        text = unix_ends(block.text)
        if comment and comment in text:
            text = "".join(line for line in text.splitlines(keepends=True) if not line.lstrip().startswith(comment))
        yield text


def _pieces(tokens: Coded, steps: int, length: int, origin: Origin) -> Raw:
    """The last piece may be shorter."""
    lengths = np.minimum(steps - np.arange(0, steps, length, dtype=np.int64), length)
    return Raw(len(lengths), origin, {DEFAULT_INPUT: Coded(tokens.names, tokens.codes, lengths)})
