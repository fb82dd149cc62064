"""What depends on a step's place in its sequence. `past` steps came before an example's first row."""

from trainctl.backend.cuda.arguments import Count, Floats, Ints, Operand, Rows, Single
from trainctl.backend.cuda.kernels.singles import ZERO, fma
from trainctl.backend.cuda.kernels.threads import divide, example_of, position


def numbers(out: Ints, rows: Rows, first: int, past: Count) -> None:
    if position() < rows.total:
        out[position()] = first + past + position() - example_of(rows, position())[1]


def rotate(y: Operand, x: Floats, past: Count, turned: int, size: int, table: Floats, direction: Single) -> None:
    """Turns each row's first features, in heads of a `size`. A row of `table` has a step's cosines, then its sines."""
    at, half = position(), size >> 1
    row, j = divide(at, y.width)
    if row >= y.rows.total:
        return
    value = x[at]
    if j < turned:
        halves, pair = divide(j, half)
        angle = table + ((past + row - example_of(y.rows, row)[1]) * size + pair)
        other = x[at - half] if halves & 1 else -x[at + half]
        value = fma(value, angle[0], other * angle[half] * direction)
    y.buffer[at] = value


def last(y: Floats, x: Operand, split: int) -> None:
    """Features from `split` on come from the first step instead."""
    example, j = divide(position(), x.width)
    if example < x.rows.examples:
        row = x.rows.starts[example + 1] - 1 if j < split else x.rows.starts[example]
        y[position()] = x.buffer[row * x.width + j]


def last_backward(dx: Operand, dy: Floats, split: int) -> None:
    row, j = divide(position(), dx.width)
    if row < dx.rows.total:
        example, origin, steps = example_of(dx.rows, row)
        dx.buffer[position()] = dy[example * dx.width + j] if row - origin == (steps - 1 if j < split else 0) else ZERO
