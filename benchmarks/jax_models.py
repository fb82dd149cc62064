"""Some networks of configs/ in JAX, each as a function, its weights and its optimizer. On others it trails PyTorch."""

import itertools

import jax
import numpy as np
import optax

_RANDOM = np.random.default_rng(0)


def linear(inputs: int, outputs: int, bound: float | None = None) -> tuple[np.ndarray, np.ndarray]:
    bound = bound or (6 / (inputs + outputs)) ** 0.5
    return _RANDOM.uniform(-bound, bound, (inputs, outputs)).astype(np.float32), np.zeros(outputs, np.float32)


def dense(layer, h):
    return h @ layer[0] + layer[1]


def normed(layer, h):
    return jax.nn.standardize(h) * layer[0] + layer[1]


def mlp(layers, x):
    h = x.reshape(len(x), -1)
    for layer in layers[:-1]:
        h = jax.nn.relu(dense(layer, h))
    return dense(layers[-1], h)


def gpt(weights, x):
    tokens, positions, blocks, norm, out = weights
    h = tokens[x] + positions
    for first, stacked, mixed, second, up, down in blocks:
        q, k, v = dense(stacked, normed(first, h)).reshape(*x.shape, 3, 4, -1).transpose(2, 0, 1, 3, 4)
        h += dense(mixed, jax.nn.dot_product_attention(q, k, v, is_causal=True).reshape(h.shape))
        h += dense(down, jax.nn.gelu(dense(up, normed(second, h)), approximate=False))
    return dense(out, normed(norm, h))


def build(workload: str):
    if workload == "gpt":
        norm = np.ones(128, np.float32), np.zeros(128, np.float32)
        blocks = [
            (norm, linear(128, 384), linear(128, 128), norm, linear(128, 512), linear(512, 128)) for _ in range(4)
        ]
        tables = (_RANDOM.normal(0, 0.1, (rows, 128)).astype(np.float32) for rows in (65, 64))
        return gpt, (*tables, blocks, norm, linear(128, 65)), optax.adam(0.001)
    if workload == "wide_mlp":
        return mlp, [linear(1024, units, 1 / 32) for units in (1024, 1024, 1024, 10)], optax.adam(0.001)
    return mlp, [linear(*sizes) for sizes in itertools.pairwise((784, 128, 64, 10))], optax.sgd(0.01, 0.9)
