"""Dropout from a counter-based hash. The same call masks values on the way forward and gradients on the way back."""

from typing import Any

from numba import types

from trainctl.backend.jit.pointers import INT32, WORD, Floats, Ints, inline, primitive
from trainctl.backend.jit.vectors import INT_VECTOR, VECTOR, WIDTH, emit_splat, load, store, vector, where
from trainctl.ir.constants import KEY_MIXERS, POSITION_MIXERS


@primitive(types.int64, types.int64, types.int64)
def _mix(builder: Any, key: Any, part: Any) -> Any:
    key = builder.add(builder.add(key, part), WORD(KEY_MIXERS[0]))
    for shift, mixer in ((30, KEY_MIXERS[1]), (27, KEY_MIXERS[2])):
        key = builder.mul(builder.xor(key, builder.lshr(key, WORD(shift))), WORD(mixer))
    return builder.xor(key, builder.lshr(key, WORD(31)))


@inline
def example_key(seed: int, epoch: int, place: int, example: int) -> int:
    key: int = _mix(_mix(_mix(_mix(0, seed), epoch), place), example)
    return key


@primitive(vector, types.int64, types.int64)
def uniform(builder: Any, key: Any, position: Any) -> Any:
    """A number in [0, 1) for `position` and each of the following ones."""

    def everywhere(word: Any) -> Any:
        return emit_splat(builder, builder.trunc(word, INT32))

    def scramble(bits: Any, shift: int, mixer: int) -> Any:
        return builder.mul(builder.xor(bits, builder.lshr(bits, everywhere(WORD(shift)))), everywhere(WORD(mixer)))

    positions = builder.add(everywhere(position), INT_VECTOR(list(range(WIDTH))))
    bits = builder.add(builder.mul(positions, everywhere(WORD(POSITION_MIXERS[0]))), everywhere(key))
    bits = builder.xor(scramble(bits, 16, POSITION_MIXERS[1]), everywhere(builder.lshr(key, WORD(32))))
    highest = builder.lshr(scramble(bits, 15, POSITION_MIXERS[2]), everywhere(WORD(8)))
    return builder.fmul(builder.sitofp(highest, VECTOR), VECTOR([2.0**-24] * WIDTH))


def apply(
    out: Floats,
    x: Floats,
    first_row: int,
    rows: int,
    examples: Ints,
    count: int,
    starts: Ints,
    width: int,
    rate: float,
    seed: int,
    epoch: int,
    place: int,
) -> None:
    """To `rows` rows from `first_row` on, wherever examples begin and end among them."""
    gain = 1 / (1 - rate)
    for example in range(count):
        key, origin = example_key(seed, epoch, place, examples[example]), starts[example] * width
        end = min(starts[example + 1], first_row + rows) * width
        for i in range(max(origin, first_row * width), end, WIDTH):
            store(out + i, where(uniform(key, i - origin) < rate, 0.0, load(x + i, end - i) * gain), end - i)
