"""Recurrent cells. A block takes one example through all of its steps, with a thread for each unit."""

from trainctl.backend.cpu.jit.pointers import given
from trainctl.backend.cuda.arguments import GRU, LSTM, TANH, THREADS, Floats, Ints, Single, Unrolled
from trainctl.backend.cuda.jit import inline
from trainctl.backend.cuda.kernels.singles import ONE, ZERO, fma, sigmoid, tanh
from trainctl.backend.cuda.kernels.threads import barrier, block, thread


@inline
def _course(u: Unrolled) -> tuple[int, int, int]:
    """The row of this block's first step, the way to the next, and the number of steps."""
    first, end = u.rows.starts[block()], u.rows.starts[block() + 1]
    return (end - 1, -1, end - first) if u.reverse else (first, 1, end - first)


@inline
def _times_column(vector: Floats, size: int, matrix: Floats, width: int, column: int) -> Single:
    total = ZERO
    for k in range(size):
        total = fma(vector[k], matrix[k * width + column], total)
    return total


@inline
def _step(u: Unrolled, row: int, j: int, weights: Floats, bias: Floats) -> tuple[Single, Single]:
    """Activates unit j's gates, and returns its new h and c."""
    size, at = u.hidden, row * u.hidden + j
    gates, before = u.gates + (row * u.width + j), u.before + row * size
    for gate in range(4 if u.cell == LSTM else 3 if u.cell == GRU else 1):
        column = gate * size + j
        recurrent = _times_column(before, size, weights, u.width, column) + bias[column]
        if u.cell == GRU and gate == 2:
            u.memory[at], recurrent = recurrent, gates[0] * recurrent
        total = gates[gate * size] + recurrent
        if u.cell == TANH or gate == 2:
            total = tanh(total)
        elif u.cell == LSTM or u.cell == GRU:
            total = sigmoid(total)
        elif total < ZERO:
            total = ZERO
        gates[gate * size] = total
    if u.cell == LSTM:
        c = fma(gates[size], u.memory[at], gates[0] * gates[2 * size])
        return gates[3 * size] * tanh(c), c
    return fma(gates[size], before[j] - gates[2 * size], gates[2 * size]) if u.cell == GRU else gates[0], ZERO


def forward(
    y: Floats,
    u: Unrolled,
    weights: Floats,
    bias: Floats,
    places: Ints,
    initial: tuple[Floats, Floats],
    final: tuple[Floats, Floats],
) -> None:
    """The states are h and c, by place in the order. Any may be null."""
    if block() >= u.rows.examples:
        return
    (row, way, steps), size, own = _course(u), u.hidden, places[block()] * u.hidden
    for j in range(thread(), size, THREADS):
        u.before[row * size + j] = initial[0][own + j] if given(initial[0]) else ZERO
        if u.cell == LSTM:
            u.memory[row * size + j] = initial[1][own + j] if given(initial[1]) else ZERO
    for step in range(steps):
        barrier()
        is_last = step == steps - 1
        next_h, next_c = final if is_last else (u.before, u.memory)
        at = own if is_last else (row + way) * size
        for j in range(thread(), size, THREADS):
            h, c = _step(u, row, j, weights, bias)
            y[row * size + j] = h
            if given(next_h):
                next_h[at + j] = h
                if u.cell == LSTM:
                    next_c[at + j] = c
        row += way


@inline
def _step_back(
    u: Unrolled, row: int, j: int, dh: Single, carry: Single, from_input: Floats, from_state: Floats
) -> Single:
    """Writes the gradients of unit j's gates. `carry` is an LSTM's dc, or the part of a GRU's dh that skips them."""
    size, at, place = u.hidden, row * u.hidden + j, row * u.width + j
    gates, out, other = u.gates + place, from_input + place, from_state + place
    if u.cell == LSTM:
        admit, forget, candidate, emit = gates[0], gates[size], gates[2 * size], gates[3 * size]
        squashed = tanh(fma(forget, u.memory[at], admit * candidate))
        dc = fma(dh * emit, ONE - squashed * squashed, carry)
        out[0] = dc * candidate * admit * (ONE - admit)
        out[size] = dc * u.memory[at] * forget * (ONE - forget)
        out[2 * size] = dc * admit * (ONE - candidate * candidate)
        out[3 * size] = dh * squashed * emit * (ONE - emit)
        return dc * forget
    if u.cell == GRU:
        reset, keep, candidate = gates[0], gates[size], gates[2 * size]
        dh += carry
        d_candidate = dh * (ONE - keep) * (ONE - candidate * candidate)
        out[0] = other[0] = d_candidate * u.memory[at] * reset * (ONE - reset)
        out[size] = other[size] = dh * (u.before[at] - candidate) * keep * (ONE - keep)
        out[2 * size], other[2 * size] = d_candidate, d_candidate * reset
        return dh * keep
    out[0] = dh * (ONE - gates[0] * gates[0]) if u.cell == TANH else dh if gates[0] > ZERO else ZERO
    return ZERO


def backward(from_input: Floats, from_state: Floats, dy: Floats, u: Unrolled, weights: Floats, carried: Floats) -> None:
    """Writes the gradients of the gates' two shares. The `weights` are the state's, as (gates, hidden)."""
    if block() >= u.rows.examples:
        return
    (first, way, steps), size, carry = _course(u), u.hidden, carried + block() * u.hidden
    for back in range(steps):
        row = first + (steps - 1 - back) * way
        for j in range(thread(), size, THREADS):
            dh = dy[row * size + j]
            if back:
                dh += _times_column(from_state + (row + way) * u.width, u.width, weights, size, j)
            carry[j] = _step_back(u, row, j, dh, carry[j] if back else ZERO, from_input, from_state)
        barrier()
