"""From MXNet's graph to a list of layers."""

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from trainctl.core.errors import DataError, UsageError
from trainctl.core.shapes import Shape
from trainctl.core.wording import counted, listed, quoted
from trainctl.interop.mxnet.builder import Builder
from trainctl.interop.mxnet.call import Call
from trainctl.interop.mxnet.operators import RULES
from trainctl.interop.mxnet.operators.outputs import WITH_LABELS
from trainctl.interop.mxnet.operators.recurrent import NotTimeFirst
from trainctl.interop.mxnet.operators.shapes import COPIES
from trainctl.interop.mxnet.operators.weighted import EMBEDDINGS
from trainctl.interop.mxnet.params import Params
from trainctl.interop.mxnet.symbol import VARIABLE, Entry, Node, Symbol
from trainctl.interop.mxnet.values import BATCH, Absent, Flow, Refusal, Settings, Value
from trainctl.nn.layers.wiring import DEFAULT_INPUT
from trainctl.nn.renaming import Dims

_MOST_RANK = 8  # of MXNet's values
_MOST_LISTED = 100


class Translation(NamedTuple):
    layers: list[Settings]
    input: Shape
    builder: Builder


class _NodeError(DataError):
    progress: tuple[int, bool]  # how far the translation came


def translate(symbol: Symbol, params: Params, dims: Dims, output: Entry) -> Translation:
    """`dims` is one example's shape. Only the nodes that the output depends on are looked at."""
    nodes = _needed(symbol, output)
    _check_operators(symbol, nodes)
    name, operators = _input_name(symbol, nodes, params), {node.op for node in nodes.values()}
    if operators.isdisjoint(EMBEDDINGS):
        shape = Shape.of_numbers(dims)
    elif len(dims) == 1:
        shape = Shape("tokens", dims)
    else:
        raise UsageError(f"{symbol.path} has an Embedding, so it reads ids. Give their number: --input-shape T.")
    # The file does not say which axis is the batch. Only a recurrent operator calls for time to come first.
    errors = []
    for batch_axis in (0, 1) if "RNN" in operators and shape.has_steps else (0,):
        x = Flow(DEFAULT_INPUT, shape, tuple(range(len(dims))), (*dims[:batch_axis], BATCH, *dims[batch_axis:]))
        try:
            last = _walk(net := Builder(params), symbol, nodes, name, x, output)
        except _NodeError as error:
            errors.append(error)
            continue
        if batch_axis:
            net.tell(f"MXNet took {quoted(name)} with time first. Here the batch comes first.")
        return Translation(_tidied(net.layers, last), shape, net)
    raise max(errors, key=lambda error: error.progress)


def _needed(symbol: Symbol, output: Entry) -> dict[int, Node]:
    """In order, and without labels."""
    nodes, wanted = {}, {output.node}
    for index in range(output.node, -1, -1):
        if index in wanted:
            node = symbol.nodes[index]
            nodes[index] = node._replace(inputs=node.inputs[:1]) if node.op in WITH_LABELS else node
            wanted.update(entry.node for entry in nodes[index].inputs)
    return dict(reversed(nodes.items()))


def _check_operators(symbol: Symbol, nodes: dict[int, Node]) -> None:
    unknown = [node for node in nodes.values() if node.op != VARIABLE and node.op not in RULES]
    if counts := Counter(node.op for node in unknown):
        first = {node.op: node.name for node in reversed(unknown)}
        lines = [
            f"  {quoted(op)}: {counted(count, 'node')}, from {quoted(first[op])} on" for op, count in counts.items()
        ]
        more = [f"  and {len(lines) - _MOST_LISTED:,} more"] if len(lines) > _MOST_LISTED else []
        advice = "To import the part of the model before them, name its last node with --output."
        title = f"{symbol.path} has {counted(len(counts), 'operator')} that cannot be imported:"
        raise DataError("\n".join([title, *lines[:_MOST_LISTED], *more, advice]))


def _input_name(symbol: Symbol, nodes: dict[int, Node], params: Params) -> str:
    """The one variable that is not stored. Those of a recurrent operator are left to its rule."""
    read = {entry.node for node in nodes.values() for entry in (node.inputs[:1] if node.op == "RNN" else node.inputs)}
    variables = list(dict.fromkeys(node.name for index, node in nodes.items() if node.op == VARIABLE and index in read))
    absent = [name for name in variables if name not in params.arrays]
    if not absent and DEFAULT_INPUT not in variables:
        raise DataError(f"{symbol.path} has no input: its output depends only on the parameters in {params.path}.")
    name = DEFAULT_INPUT if DEFAULT_INPUT in variables else absent[0]
    if not (missing := [other for other in absent if other != name]):
        return name
    if any("." in stored for stored in params.arrays) and len(missing) == len(variables) - 1:
        advice = "Its names are those of Gluon's `save_parameters`. Use the file that `export` wrote with the symbol."
    else:
        advice = (
            "The two files are from different models; or the model has several inputs, and only one can be imported."
        )
    raise DataError(f"{params.path} is missing arrays that {symbol.path} needs: {listed(missing, 6)}. {advice}")


def _walk(net: Builder, symbol: Symbol, nodes: dict[int, Node], name: str, x: Flow, output: Entry) -> str:
    """Returns the last layer's name."""
    results: dict[int, Sequence[Value]] = {}

    def value(entry: Entry) -> Value:
        if entry.output >= len(results[entry.node]):
            source = nodes[entry.node]
            raise Refusal(
                f"needs output {entry.output} of {quoted(source.name)} ({source.op}), which cannot be imported."
            )
        return results[entry.node][entry.output]

    index = final = output.node
    while nodes[final].op in COPIES and nodes[final].inputs:
        final = nodes[final].inputs[0].node
    try:
        for index, node in nodes.items():
            if node.op == VARIABLE:
                results[index] = [x if node.name == name else net.stored.get(node.name) or Absent(node.name)]
                continue
            net.scope, call = node.name, Call(node, [value(entry) for entry in node.inputs], index == final)
            result = RULES[node.op](net, call)
            results[index] = result if isinstance(result, Sequence) else [result]
            if unknown := call.unread():
                raise Refusal(
                    f"has attributes that may change its result, and that trainctl does not know: {listed(unknown)}."
                )
            if any(isinstance(y, Flow) and len(y.dims) > _MOST_RANK for y in results[index]):
                raise Refusal(f"gives a value with more than {_MOST_RANK} axes.")
        y = value(output)
        last = net.arranged(y, y.example_axes).layer if isinstance(y, Flow) else DEFAULT_INPUT
        if last == DEFAULT_INPUT:
            raise Refusal("is the output, but there is no layer between the input and this node.")
        return last
    except Refusal as problem:
        error = _NodeError(f"{symbol.path}: the node {quoted(node.name)} ({node.op}) {problem}")
        error.progress = index, not isinstance(problem, NotTimeFirst)
        raise error from None


def _tidied(layers: dict[str, Settings], last: str) -> list[Settings]:
    """As a person would write them: no unused layer, activations inside their layers, and `inputs` only at forks."""
    readers = Counter([last])
    for name in reversed(layers):
        if readers[name]:
            readers.update([*layers[name]["inputs"], *filter(None, [layers[name].get("share")])])
    kept: dict[str, Settings] = {}
    fused: dict[str, str] = {}
    for name in filter(readers.get, layers):
        layer = layers[name] | {"inputs": [fused.get(source, source) for source in layers[name]["inputs"]]}
        source, before = layers[name]["inputs"][0], kept.get(layers[name]["inputs"][0], {})
        is_plain = layer["type"] == "activation" and "slope" not in layer
        if is_plain and before.get("type") in ("dense", "conv1d", "conv2d") and readers[source] == 1:
            before["activation"], fused[name] = layer["function"], source
            continue
        if layer["inputs"] == [next(reversed(kept), DEFAULT_INPUT)]:
            del layer["inputs"]
        kept[name] = layer
    return list(kept.values())
