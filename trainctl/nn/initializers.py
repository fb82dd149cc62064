"""How tensors get their first values. Each tensor's come from the seed and its name alone."""

import math
import zlib
from typing import TYPE_CHECKING, ClassVar

import numpy as np

from trainctl.core.arrays import Array
from trainctl.core.settings.base import Choice, NonNegative

if TYPE_CHECKING:
    from trainctl.backend.tensor import Tensor

_CHUNK = 1 << 20  # values drawn at a time, so that a large table needs no second copy


def _fans(shape: tuple[int, ...]) -> tuple[int, int]:
    """(in, out), of a shape (out, in, *window)."""
    if len(shape) < 2:
        return math.prod(shape), math.prod(shape)
    return math.prod(shape[1:]), shape[0] * math.prod(shape[2:])


class Initializer(Choice, frozen=True, kw_only=True):
    from_data: ClassVar[bool] = False  # a run replaces what it draws

    def draw(self, random: "np.random.Generator", shape: tuple[int, ...], rows: int) -> Array | float:
        """The next `rows` rows of a tensor of `shape`."""
        raise NotImplementedError

    def rows_at_once(self, shape: tuple[int, ...]) -> int:
        return max(1, _CHUNK // math.prod(shape[1:]))

    def fill(self, tensor: "Tensor", seed: int) -> None:
        random = np.random.default_rng([seed, zlib.crc32(tensor.name.encode())])
        data, step = tensor.data, self.rows_at_once(tensor.shape)
        for start in range(0, len(data), step):
            part = data[start : start + step]
            part[...] = self.draw(random, tensor.shape, len(part))


class Uniform(Initializer, frozen=True, kw_only=True, tag="uniform"):
    """Uniform in ±scale."""

    scale: NonNegative = 0.07

    def draw(self, random: "np.random.Generator", shape: tuple[int, ...], rows: int) -> Array:
        return (2 * random.random((rows, *shape[1:]), np.float32) - 1) * np.float32(self.scale)


class Normal(Initializer, frozen=True, kw_only=True, tag="normal"):
    """Normal around zero."""

    sigma: NonNegative = 0.01

    def draw(self, random: "np.random.Generator", shape: tuple[int, ...], rows: int) -> Array:
        return random.standard_normal((rows, *shape[1:]), np.float32) * np.float32(self.sigma)


class Xavier(Initializer, frozen=True, kw_only=True, tag="xavier"):
    """Uniform in ±√(6 / (fan_in + fan_out))."""

    def draw(self, random: "np.random.Generator", shape: tuple[int, ...], rows: int) -> Array:
        return Uniform(scale=math.sqrt(6 / sum(_fans(shape)))).draw(random, shape, rows)


class He(Initializer, frozen=True, kw_only=True, tag="he"):
    """Normal with σ = √(2 / fan_in)."""

    def draw(self, random: "np.random.Generator", shape: tuple[int, ...], rows: int) -> Array:
        return Normal(sigma=math.sqrt(2 / _fans(shape)[0])).draw(random, shape, rows)


class Orthogonal(Initializer, frozen=True, kw_only=True, tag="orthogonal"):
    """Orthonormal rows, or columns where those are fewer."""

    def rows_at_once(self, shape: tuple[int, ...]) -> int:
        return shape[0]

    def draw(self, random: "np.random.Generator", shape: tuple[int, ...], rows: int) -> Array:
        columns = math.prod(shape[1:])
        basis, triangle = np.linalg.qr(random.standard_normal((max(rows, columns), min(rows, columns))))
        basis = basis * np.sign(np.diag(triangle))  # makes the draw uniform over orthogonal matrices
        return np.asarray(basis if rows >= columns else basis.T).reshape(shape)


class Constant(Initializer, frozen=True, kw_only=True, tag="constant"):
    """One value everywhere."""

    value: float

    def draw(self, random: "np.random.Generator", shape: tuple[int, ...], rows: int) -> float:
        return self.value


class Zeros(Initializer, frozen=True, kw_only=True, tag="zeros"):
    """Zero everywhere."""

    def draw(self, random: "np.random.Generator", shape: tuple[int, ...], rows: int) -> float:
        return 0.0


class LeastSquares(Initializer, frozen=True, kw_only=True, tag="least_squares"):
    """For a dense layer in a `params` rule: the linear model that fits the training split best."""

    from_data: ClassVar[bool] = True

    def draw(self, random: "np.random.Generator", shape: tuple[int, ...], rows: int) -> float:
        return 0.0


class Ones(Initializer, frozen=True, kw_only=True, tag="ones"):
    """One everywhere."""

    def draw(self, random: "np.random.Generator", shape: tuple[int, ...], rows: int) -> float:
        return 1.0
