"""What a run starts from: the layers that a `transformer` or a `block` stands for, and the weights that are drawn."""

import math
import zlib
from collections.abc import Iterator
from fnmatch import fnmatchcase
from typing import Any

import numpy as np

from trainctl.config import Config
from trainctl.gradcheck.updates.findings import Finding, exactly
from trainctl.nn.layers.composite import Block
from trainctl.nn.layers.transformer import Transformer
from trainctl.nn.module import Module
from trainctl.nn.network import Network
from trainctl.pretrained.layer import Pretrained

_DRAWN = 1000  # of each tensor's first values

Plain = tuple[str, str, tuple[str, ...], dict[str, Any]]  # a layer's name, type, inputs and some of its settings


def _plain_transformer(name: str, layer: Transformer, x: str, features: int) -> list[Plain]:
    found: list[Plain] = []

    def add(own: str, kind: str, *inputs: str, **settings: Any) -> str:
        found.append((prefix + own, kind, inputs, settings))
        return found[-1][0]

    def dropped(own: str, h: str) -> str:
        return add(own, "dropout", h, rate=layer.dropout) if layer.dropout else h

    for index in range(layer.num_layers):
        prefix = f"{name}.layers.{index}."
        for half in (1, 2):
            h = add(f"norm{half}", "layer_norm", x) if layer.norm_first else x
            if half == 1:
                h = add("self_attn", "attention", h, heads=layer.heads, causal=layer.causal, dropout=layer.dropout)
            else:
                h = add("linear1", "dense", h, units=layer.hidden_size or 4 * features, activation=layer.activation)
                h = add("linear2", "dense", dropped("dropout", h), units=features, activation=None)
            x = add(f"residual{half}", "add", x, dropped(f"dropout{half}", h))
            x = x if layer.norm_first else add(f"norm{half}", "layer_norm", x)
    return found


def wiring(network: Network) -> Iterator[Finding]:
    nodes = {node.name: node for node in network.nodes}
    for name, (layer, (x, *_), output) in network.composites.items():
        holds = True
        if isinstance(layer, Transformer):
            plain = _plain_transformer(name, layer, x, nodes[output].shape.features)
            own = [node for node in network.nodes if node.name.startswith(f"{name}.")]
            holds = output == plain[-1][0] and plain == [
                (node.name, node.layer.type_name, node.inputs, {key: getattr(node.layer, key, None) for key in like[3]})
                for node, like in zip(own, plain * 2, strict=False)
            ]
        elif isinstance(layer, Block):
            for repeat in (network.composites.get(f"{name}.{index}") for index in range(layer.repeat)):
                if repeat is None or repeat.inputs != (x,) or (layer.residual and nodes[repeat.output].inputs[0] != x):
                    holds = False
                    break
                x = repeat.output
            holds &= x == output
        yield exactly("outputs", f"the layers that {name} stands for", holds)._replace(layers=[name])


def first_weights(config: Config, module: Module) -> Iterator[Finding]:
    """The matrices that `init` or a rule draws at random."""
    network = module.network
    published = tuple(f"{name}." for name, whole in network.composites.items() if isinstance(whole.layer, Pretrained))
    for name, spec in network.tensors.items():
        if config.init_from or spec.initial != "weight" or spec.initializer or name.startswith(published):
            continue
        init: Any = [config.init, *(r.init for r in config.params if r.init and fnmatchcase(name, r.match))][-1]
        random, count = np.random.default_rng([config.seed, zlib.crc32(name.encode())]), min(spec.size, _DRAWN)
        fan_in, fan_out = math.prod(spec.shape[1:]), spec.shape[0] * math.prod(spec.shape[2:])
        if init.type_name in ("he", "normal"):
            wanted = random.standard_normal(count, np.float32) * getattr(init, "sigma", math.sqrt(2 / fan_in))
        elif init.type_name in ("xavier", "uniform"):
            wanted = (2 * random.random(count, np.float32) - 1) * getattr(
                init, "scale", math.sqrt(6 / (fan_in + fan_out))
            )
        else:
            continue
        yield exactly(
            "movement",
            f"the first values of {name}",
            np.allclose(module.tensors[name].read().flat[:count], wanted, 1e-6, 0),
        )
