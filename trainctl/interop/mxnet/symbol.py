"""A symbol file: MXNet's graph as JSON, in the forms that versions 0.x to 1.9 wrote."""

from typing import Annotated, NamedTuple

import msgspec

from trainctl.core.errors import DataError, UsageError
from trainctl.core.text import encoding_of
from trainctl.core.wording import listed, quoted, suggestion
from trainctl.data.files import open_bytes
from trainctl.interop.mxnet.params import FILE_MARK

MOST_BYTES = 8 * 2**20
MOST_NODES = 100_000
MOST_INPUTS = 200_000  # of all nodes together
VARIABLE = "null"  # the operator of an input or a parameter

_Entry = Annotated[list[Annotated[int, msgspec.Meta(ge=0)]], msgspec.Meta(min_length=2, max_length=3)]
_Attributes = dict[str, str | int | float | bool | None] | None


class _WrittenNode(msgspec.Struct):
    op: str
    name: str
    inputs: list[_Entry] = []
    attrs: _Attributes = None  # from 1.0 on
    attr: _Attributes = None  # in 0.9 to 0.12; before that, only the user's own notes
    param: _Attributes = None  # up to 0.8


class _WrittenGraph(msgspec.Struct):
    nodes: list[_WrittenNode]
    heads: Annotated[list[_Entry], msgspec.Meta(min_length=1)]


class Entry(NamedTuple):
    """One of a node's outputs."""

    node: int
    output: int


class Node(NamedTuple):
    op: str
    name: str
    attributes: dict[str, str]
    inputs: tuple[Entry, ...]  # all of earlier nodes


class Symbol(NamedTuple):
    path: str
    nodes: list[Node]
    heads: list[Entry]

    def output(self, name: str | None) -> Entry:
        """The only head, or any operator by name: also as `get_internals` spells it, or without Gluon's `_fwd`."""
        heads = list(dict.fromkeys(self.heads))
        names = listed(self.nodes[head.node].name for head in heads)
        if name is None:
            if len(heads) > 1:
                raise UsageError(f"{self.path} has {len(heads)} outputs: {names}. Choose one with --output NAME.")
            return heads[0]
        operators = [(node.name, index) for index, node in enumerate(self.nodes) if node.op != VARIABLE]
        for spelling in (name, name.removesuffix("_output"), f"{name}_fwd"):
            found = [index for own, index in operators if own == spelling]
            among_heads = [head for head in heads if head.node in found]
            if len(entries := among_heads or [Entry(index, 0) for index in found]) > 1:
                raise UsageError(
                    f"{self.path} has {len(entries)} outputs called {quoted(spelling)}. Rename or remove the others "
                    "in that file, or choose a node before them."
                )
            if entries:
                return entries[0]
        near = suggestion(name, [own for own, _ in reversed(operators)])
        raise UsageError(f"{self.path} has no operator called {quoted(name)}.{near} Its outputs are {names}.")


def read_symbol(path: str) -> Symbol:
    with open_bytes(path, unpack=False) as file:
        content = file.read(MOST_BYTES + 1)
    if content.startswith(FILE_MARK):
        raise DataError(f"{path} is a parameter file. Name the symbol file first: trainctl import SYMBOL.json PARAMS.")
    if len(content) > MOST_BYTES:
        raise DataError(f"{path} is larger than {MOST_BYTES // 2**20} MiB, the limit for a symbol file.")
    try:
        graph = msgspec.json.decode(content.decode(encoding_of(content)).lstrip("\ufeff"), type=_WrittenGraph)
    except (msgspec.DecodeError, UnicodeError, RecursionError) as problem:
        raise DataError(
            f"{path} is not an MXNet symbol file, or is damaged: {problem}. `save_checkpoint` and Gluon's `export` "
            "write one as PREFIX-symbol.json."
        ) from None
    if len(graph.nodes) > MOST_NODES or sum(len(node.inputs) for node in graph.nodes) > MOST_INPUTS:
        raise DataError(f"{path} exceeds the limit of {MOST_NODES:,} nodes, with {MOST_INPUTS:,} inputs in all.")
    nodes = [_node(written) for written in graph.nodes]
    for index, node in enumerate(nodes):
        if any(entry.node >= index for entry in node.inputs):
            raise DataError(f"{path} is damaged: the node {quoted(node.name)} reads one that does not come before it.")
    if any(head[0] >= len(nodes) for head in graph.heads):
        raise DataError(f"{path} is damaged: `heads` names a node that it does not have.")
    return Symbol(path, nodes, [Entry(*head[:2]) for head in graph.heads])


def _node(written: _WrittenNode) -> Node:
    attributes = next((found for found in (written.attrs, written.param, written.attr) if found is not None), {})
    inputs = () if written.op == VARIABLE else tuple(Entry(*entry[:2]) for entry in written.inputs)
    return Node(written.op, written.name, {key: str(value).strip() for key, value in attributes.items()}, inputs)
