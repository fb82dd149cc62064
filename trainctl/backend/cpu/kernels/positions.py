"""Each step's place in its sequence. `past` steps came before an example's first row, and are in a cache."""

from trainctl.backend.jit.pointers import Floats, Ints, address
from trainctl.backend.jit.vectors import WIDTH, copy, fma, load, splat, store


def number_steps(out: Ints, starts: Ints, count: int, first: int, past: int) -> None:
    for example in range(count):
        for row in range(starts[example], starts[example + 1]):
            out[row] = first + past + row - starts[example]


def rotate(
    out: Floats,
    x: Floats,
    steps: Ints,
    rows: int,
    width: int,
    heads: int,
    size: int,
    table: Floats,
    direction: float,
) -> None:
    """Turns each row's first `heads` heads. A row of `table` has a step's cosines, then its sines. out may be x."""
    half, turned = size // 2, heads * size
    for row in range(rows):
        source, target, angles = x + row * width, out + row * width, table + steps[row] * size
        for j in range(0, half, WIDTH):
            left = half - j
            cosine, sine = load(angles + j, left), load(angles + (half + j), left) * direction
            for head in range(heads):
                at = head * size + j
                a, b = load(source + at, left), load(source + (at + half), left)
                store(target + at, a * cosine - b * sine, left)
                store(target + (at + half), fma(b, cosine, a * sine), left)
        if address(out) != address(x):
            copy(target + turned, source + turned, width - turned)


def blend(
    out: Floats, table: Floats, first: int, rows: int, width: int, places: Ints, shares: Floats, steps: int, taps: int
) -> None:
    """Each step sums `taps` rows of the table. `places` and `shares` are (steps, taps), and `out` is row `first`."""
    for row in range(rows):
        own = (first + row) % steps * taps
        for j in range(0, width, WIDTH):
            total = splat(0.0)
            for tap in range(own, own + taps):
                total = fma(load(table + (places[tap] * width + j), width - j), shares[tap], total)
            store(out + (row * width + j), total, width - j)


def add_blended(
    d_table: Floats, dy: Floats, rows: int, width: int, places: Ints, shares: Floats, steps: int, taps: int
) -> None:
    for row in range(rows):
        own = row % steps * taps
        for tap in range(own, own + taps):
            target = d_table + places[tap] * width
            for j in range(0, width, WIDTH):
                left = width - j
                store(target + j, fma(load(dy + (row * width + j), left), shares[tap], load(target + j, left)), left)
