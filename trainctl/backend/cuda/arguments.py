"""What kernels take, and the sizes on which they and their callers must agree. This file does not import Numba.

A kernel's annotations give its signature. A record is passed as its fields.
"""

from typing import Annotated, Any, NamedTuple, TypeAlias

WARP = 32
THREADS = 256  # of every block
WARPS = THREADS // WARP
TILE = 64  # rows and columns of a product that a block computes
TILE_DEPTH = 16
UPDATE_CHUNK = 16 * THREADS  # weights that a block updates

Floats: TypeAlias = Annotated[Any, "*float32"]
Doubles: TypeAlias = Annotated[Any, "*float64"]
Ints: TypeAlias = Annotated[Any, "*int64"]
Single: TypeAlias = Annotated[Any, "float32"]  # a Python float would make the arithmetic around it float64
Count: TypeAlias = Annotated[Any, "count"]  # an integer that is read from memory as the kernel starts


class Matrix(NamedTuple):
    """With its strides. One of 0 repeats a row or a column."""

    values: Floats
    row: int = 0
    column: int = 1

    @property
    def transposed(self) -> "Matrix":
        return Matrix(self.values, self.column, self.row)


NO_MATRIX = Matrix(None)


class Rows(NamedTuple):
    """Of a value in the current micro-batch. Launches are sized for the `most`, and spare threads do nothing."""

    starts: Ints  # each example's first, and then the total
    examples: Count
    total: Count
    most: int


class Operand(NamedTuple):
    """A value in the current micro-batch."""

    buffer: Floats
    width: int
    rows: Rows

    @property
    def matrix(self) -> Matrix:
        return Matrix(self.buffer, self.width)

    @property
    def most(self) -> int:
        """Elements."""
        return self.rows.most * self.width


class Parts(NamedTuple):
    """Sums of some columns, each in a `number` of parts."""

    sums: Doubles  # (number, width)
    number: int
    width: int


class Source(NamedTuple):
    """Where some examples lie in a column's values. Without `starts` they have one size and follow each other."""

    starts: Ints
    lengths: Ints
    first: Count  # the index of the first that is on the GPU


class Draws(NamedTuple):
    """What random choices are a hash of."""

    examples: Ints
    seed: Count
    epoch: Count
    place: int


class Tiling(NamedTuple):
    """How blocks share several products of one size, each summed in `parts` of a `depth`."""

    down: int
    across: int
    groups: int
    parts: int
    depth: int
    a_group: int  # how far each operand of the next product lies
    b_group: int
    c_group: int


class Result(NamedTuple):
    """c = max(floor, a product + initial). One that has several parts first writes them to `partial`."""

    c: Matrix
    initial: Matrix
    floor: Single
    rows: Count
    columns: int
    tiling: Tiling
    partial: Floats


class Patches(NamedTuple):
    """An image's values as the matrix (pixels, taps), or its transpose. Those outside the image are zero."""

    values: Floats
    pixels: Ints  # for each: its example's first row in `values`, that example's lines, and a line and column there
    taps: Ints  # for each: the lines and columns to go on from those, and a channel
    width: int
    channels: int
    spacing_down: int  # the image counts as if its pixels were so far apart, with zeros between
    spacing_across: int
    is_transposed: int


class Slide(NamedTuple):
    """A window along one axis. A mean counts up to `counted` places beyond each end."""

    size: int
    stride: int
    padding: int
    counted: int


class Pooling(NamedTuple):
    reduction: int
    rows: Rows
    pooled_rows: Rows
    width: int
    pooled_width: int
    channels: int
    down: Slide
    across: Slide


MAXIMUM, MEAN, SUM = range(3)


class Images(NamedTuple):
    total: Count
    height: int
    width: int
    channels: int


class Attending(NamedTuple):
    stacked: Floats
    rows: Rows
    heads: int
    kv_heads: int
    size: int
    causal: int
    window: int
    scale: Single
    bias: Floats  # (buckets, heads), or null
    buckets: Ints  # for each distance from -farthest to farthest
    farthest: int
    rate: Single  # of dropout
    gain: Single
    draws: Draws


class Unrolled(NamedTuple):
    """A recurrent layer's steps. Each array has a row for each row of its input."""

    cell: int
    rows: Rows
    reverse: int
    hidden: int
    width: int  # of all gates
    gates: Floats  # the input's share of their sums, replaced by the activated gates
    before: Floats  # h before the step
    memory: Floats  # an LSTM's c before the step, or a GRU's recurrent share of n


TANH, RELU, GRU, LSTM = range(4)


class Binning(NamedTuple):
    """As `BinTable`."""

    width: int
    ramps: int
    copies: int
    sources: Ints
    lows: Floats
    highs: Floats
    centres: Floats
    gains: Floats


class Targets(NamedTuple):
    """Of a loss."""

    z: Floats
    rows: Rows
    width: int
    weights: Floats  # two for each example, or null
    figures: Doubles  # for each: 1 if it counts, its loss, and its log loss


MSE, MAE, HUBER, PLAIN_SUM = range(4)

# A parameter's row in an update's table: addresses, its first block, and sizes. A dense one has no TOUCHED.
WEIGHTS, GRADIENT, FIRST_STATE, SECOND_STATE, TOUCHED, FIRST_BLOCK, SIZE, ROW_SIZE, MEMBER = range(9)
