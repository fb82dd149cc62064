"""Layers' names and what each reads, in a network or inside a block. None of it needs the data."""

import re
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence

from trainctl.core.errors import ConfigError
from trainctl.core.settings.convert import Key
from trainctl.core.wording import suggestion
from trainctl.nn.layers.base import Layer

DEFAULT_INPUT = "data"
BLOCK_INPUT = "input"
SECOND_INPUT = "input.2"  # of a composite that takes two


def given_or_default_names(types_and_names: Iterable[tuple[str, str | None]]) -> list[str]:
    """A layer without a name gets its type and its number among the layers of that type."""
    seen: Counter[str] = Counter()
    names = []
    for kind, name in types_and_names:
        seen[kind] += 1
        names.append(f"{kind}{seen[kind]}" if name is None else name)
    return names


def layer_names(layers: Sequence[Layer]) -> list[str]:
    return given_or_default_names((layer.type_name, layer.name) for layer in layers)


def input_names(layers: Sequence[Layer], first: str = DEFAULT_INPUT) -> list[tuple[str, ...]]:
    before = [first, *layer_names(layers)]
    return [(before[index],) if layer.inputs is None else layer.inputs for index, layer in enumerate(layers)]


def _outermost(name: str, composites: Collection[str]) -> str:
    """`body.0.dense1` lies in the layer `body`."""
    head = name.partition(".")[0]
    return head if head in composites else name


def _composites(layers: Sequence[Layer]) -> set[str]:
    return {name for layer, name in zip(layers, layer_names(layers), strict=True) if layer.is_composite}


def data_inputs(layers: Sequence[Layer], first: str = DEFAULT_INPUT) -> tuple[list[str], list[str]]:
    """The names of the data inputs that the layers read, and of those among them that an embedding reads."""
    own, composites = set(layer_names(layers)), _composites(layers)
    reads = [(name, layer) for layer, names in zip(layers, input_names(layers, first), strict=True) for name in names]
    outside = [(name, layer) for name, layer in reads if _outermost(name, composites) not in own]
    ids = [name for name, layer in outside if layer.reads_ids]
    return list(dict.fromkeys(name for name, _ in outside)), list(dict.fromkeys(ids))


def widths_by_layer(
    layers: Sequence[Layer], outputs: Mapping[str, str] | None, widths: int | Mapping[str, int | None] | None
) -> dict[str, int | None]:
    """What `units: auto` means in each layer: the width of the output that it is, or of all that it leads to."""
    names = [name.partition(".")[0] for name in layer_names(layers)]
    if not isinstance(widths, Mapping):
        return dict.fromkeys(names, widths)
    own = {
        layer.partition(".")[0]: {widths[name]} for name, layer in (outputs or dict.fromkeys(widths, names[-1])).items()
    }
    reached = defaultdict[str, set[int | None]](set)
    for name, sources in zip(names[::-1], input_names(layers)[::-1], strict=True):
        reached[name] = own.get(name) or reached[name] or set(widths.values())
        for source in sources:
            reached[source.partition(".")[0]] |= reached[name]
    return {name: reached[name].pop() if len(reached[name]) == 1 else None for name in names}


def check_wiring(layers: Sequence[Layer], path: Key = ("network",), first: str = DEFAULT_INPUT) -> None:
    """Raises every error that can be found without the data. `first` names what the first layer reads."""
    in_block = first == BLOCK_INPUT
    if not layers:
        owner = "block" if in_block else "network"
        raise ConfigError(f"The {owner} has no layers. Add one, such as {{type: dense, units: auto}}.", path)
    names, composites = layer_names(layers), _composites(layers)
    every, earlier = set(names), set[str]()
    for index, (layer, name, inputs) in enumerate(zip(layers, names, input_names(layers, first), strict=True)):
        key = (*path, index)
        if name in earlier or name == first:
            owner = "an earlier layer" if name != first else "the block's input" if in_block else "the data"
            raise ConfigError(f"The name {name!r} already belongs to {owner}. Choose another.", (*key, "name"))
        if not name or "." in name or not name.isprintable():
            raise ConfigError(
                f"{name!r} cannot name a layer: a name must be printable and have no dot.", (*key, "name")
            )
        try:
            layer.reading(inputs)
        except ConfigError as problem:
            raise ConfigError(f"Layer {name} {problem}", (*key, *problem.key)) from None
        for source in (_outermost(source, composites) for source in inputs):
            if source in every and source not in earlier:
                raise ConfigError(
                    f"Layer {name} reads {source!r}, which does not come before it. Layers run in order, "
                    "and a layer cannot have the name of a data input.",
                    (*key, "inputs"),
                )
            if in_block and source not in (*every, first):
                raise ConfigError(
                    f"Layer {name} reads {source!r}, which is not in its block. A block's layers read each other, "
                    f"and the block's input as {first!r}.{suggestion(source, earlier)}",
                    (*key, "inputs"),
                )
        if layer.share is not None and _outermost(layer.share, composites) not in earlier:
            raise ConfigError(
                f"Layer {name} shares {layer.share!r}, which is not an earlier layer{' of its block' * in_block}."
                + suggestion(layer.share, earlier),
                (*key, "share"),
            )
        earlier.add(name)


def in_first_copy(name: str) -> str:
    """`body.0.mix` for `body.3.mix`. A name outside any block stays as it is."""
    return re.sub(r"\.\d+(\.[^.]+)$", r".0\1", name)
