"""An update of all parameters at once. Each block has a chunk of one, and `members` is the table of them all."""

from collections.abc import Callable

from numba import float32, types

from trainctl.backend.cpu.jit.formulas import rule_functions
from trainctl.backend.cpu.jit.pointers import floats_at, given
from trainctl.backend.cpu.jit.vectors import splat
from trainctl.backend.cpu.kernels import sums as cpu_sums
from trainctl.backend.cpu.kernels.constants import APPLY, CLIP_ELEMENT, DECAY, GO_ON, OVERFLOWED, RULE_SETTINGS, UPDATES
from trainctl.backend.cuda.arguments import (
    FIRST_BLOCK,
    FIRST_STATE,
    GRADIENT,
    MEMBER,
    ROW_SIZE,
    SECOND_STATE,
    SIZE,
    THREADS,
    TOUCHED,
    UPDATE_CHUNK,
    WARPS,
    WEIGHTS,
    Count,
    Doubles,
    Floats,
    Ints,
    Single,
)
from trainctl.backend.cuda.jit import inline
from trainctl.backend.cuda.kernels.singles import ZERO, single
from trainctl.backend.cuda.kernels.threads import (
    barrier,
    block,
    divide,
    lane,
    last_up_to,
    position,
    shared,
    thread,
    warp_sum,
)
from trainctl.ir.formula import UpdateRule

_SMALLEST_NORMAL = float32(2.0**-126)
_of_warps = shared("of_warps", types.float64, WARPS)
_decide = inline(cpu_sums.decide)


@inline
def _block_sums(value: float) -> Doubles:
    """The sum of each warp."""
    of_warps, total = _of_warps(), warp_sum(value)
    if lane() == 0:
        of_warps[thread() >> 5] = total
    barrier()
    return of_warps


@inline
def _chunk(members: Ints, count: int) -> tuple[int, int, int]:
    """This block's parameter, this thread's first element of it, and the chunk's end."""
    number = last_up_to(members + FIRST_BLOCK, MEMBER, count, block())
    first = (block() - members[number * MEMBER + FIRST_BLOCK]) * UPDATE_CHUNK
    return number, first + thread(), min(first + UPDATE_CHUNK, members[number * MEMBER + SIZE])


def measure(squares: Doubles, members: Ints, count: int, goes_on: Count) -> None:
    """Each block's sum of squared gradients, which is finite exactly when they all are."""
    if not goes_on:
        return
    number, first, end = _chunk(members, count)
    gradient, total = floats_at(members[number * MEMBER + GRADIENT]), 0.0
    for at in range(first, end, THREADS):
        total += 1.0 * gradient[at] * gradient[at]
    of_warps = _block_sums(total)
    if thread() == 0:
        total = 0.0
        for other in range(WARPS):
            total += of_warps[other]
        squares[block()] = total


def judge(
    verdict: Ints,
    factor: Doubles,
    window: Doubles,
    sums: Doubles,
    size: int,
    epoch_sums: Doubles,
    squares: Doubles,
    count: int,
    settings: Doubles,
    limits: Ints,
) -> None:
    """One block moves the scores' `sums`, if there are any, to the `window`, and decides as the CPU does."""
    goes_on, total = verdict[GO_ON], 0.0
    for at in range(thread(), size if given(sums) and goes_on else 0, THREADS):
        window[at], sums[at] = sums[at], 0.0
    for at in range(thread(), count, THREADS):
        total += squares[at]
    of_warps = _block_sums(total)
    if thread() == 0:
        verdict[APPLY] = 0
        if goes_on:
            _decide(verdict, factor, window, size, epoch_sums, of_warps, WARPS, settings, limits[0], limits[1])


@inline
def _keep(state: Floats, at: int, value: Single) -> None:
    """Subnormals are flushed, as on the CPU."""
    if given(state):
        state[at] = ZERO if abs(value) < _SMALLEST_NORMAL else value


def apply(rule: UpdateRule) -> Callable[..., None]:
    """Scales and clips the gradient, applies the rule, and clears the gradient. A sparse one is cleared in any case."""
    prepare, updated = rule_functions(rule)

    def kernel(
        verdict: Ints,
        members: Ints,
        count: int,
        factor: Doubles,
        rates: Doubles,
        settings: Doubles,
        numbers: Doubles,
        lazy: int,
    ) -> None:
        number, start, end = _chunk(members, count)
        member, own, updates = members + number * MEMBER, numbers + 3 * number, verdict[UPDATES]
        weights, gradient, touched = floats_at(member[WEIGHTS]), floats_at(member[GRADIENT]), floats_at(member[TOUCHED])
        first, second = floats_at(member[FIRST_STATE]), floats_at(member[SECOND_STATE])
        if not verdict[APPLY]:
            for at in range(start, end if given(touched) else 0, THREADS):
                gradient[at] = ZERO
            return
        common = prepare(
            rates[updates - 1] * own[0], settings[DECAY] * own[1], own[2] + updates, settings + RULE_SETTINGS
        )
        scale, limit = float32(factor[0]), float32(settings[CLIP_ELEMENT])
        for at in range(start, end, THREADS):
            if lazy and given(touched) and not touched[divide(at, member[ROW_SIZE])[0]]:
                continue
            g = gradient[at] * scale
            g = -limit if g < -limit else limit if g > limit else g
            one, two = first[at] if given(first) else ZERO, second[at] if given(second) else ZERO
            found = updated(splat(weights[at]), splat(g), splat(one), splat(two), common)
            weight = single(found[0])
            weights[at], gradient[at] = weight, ZERO
            _keep(first, at, single(found[1]))
            _keep(second, at, single(found[2]))
            if weight - weight != ZERO:
                verdict[OVERFLOWED] = 1

    return kernel


def untouch(touched: Floats, rows: int) -> None:
    if position() < rows:
        touched[position()] = ZERO
