"""Sizes and field numbers on which kernels and their Python callers must agree."""

# The matrix product's blocks, in floats: a block of B, DEPTH × COLUMNS, fills half of a 512 KiB L2 cache.
BLOCK_DEPTH = 256
BLOCK_COLUMNS = 256
WIDEST_PANEL = 64
FEW_ROWS = 18  # up to three strips read B where it lies, as packing would cost more than it saves
COPIED_STRIPS = 8  # of six rows of a transposed A: three whole cache lines
MULTIPLY_SCRATCH = BLOCK_DEPTH * (BLOCK_COLUMNS + 16 * COPIED_STRIPS) + 9 * WIDEST_PANEL
MULTIPLY_TABLES = 2 * BLOCK_DEPTH + 16
PACKED = 0  # as B's column stride: B comes from `matmul.pack`
MARKS_PER_WORD = 48  # of a sparse operand's nonzeros: whole vectors, and whole tiles of three

CONVOLUTION_CHUNK = 96  # output pixels whose input gradient is expanded at a time
DEPTHWISE_BLOCK = 64  # pixels whose weight gradient is summed in registers

WINNER_CHUNK = 64  # pooling windows whose winners are listed at a time
WINNER_VECTORS = 5  # of a patch, handled at a time: enough to hide a multiply-add's latency
NOTICE = 8  # words in which a lane tells the others where its rows are: a cache line

SUM_ROWS = 64  # summed in registers at a time: they stay in cache, and rounding grows slowly
FAR_ROWS = 1024  # floats: rows this far apart compete for the same cache sets, so fewer are summed at a time
NORM_ROWS = 128  # that batch_norm sums in float32 before the sum moves to float64
SUM_BLOCK = 1024  # floats of a gradient summed at a time: they stay in the L1 cache, and rounding grows slowly
MERGED_ROWS = 63  # of a sparse gradient, sorted out at a time: a bit of a word each

CACHED_WEIGHTS = 128 * 1024  # a dense layer of up to this many fits the L2 cache
SMALLEST_SPLIT = 16 * 1024  # weights of a dense layer that threads split: fewer do not repay the barriers

LEAKY_SLOPE = 0.01

# Dropout's hashes: odd multipliers that mix 64 bits (SplitMix64's) and 32 bits well.
KEY_MIXERS = 0x9E3779B97F4A7C15, 0xBF58476D1CE4E5B9, 0x94D049BB133111EB
POSITION_MIXERS = 0x9E3779B1, 0x7FEB352D, 0x846CA68B

# A program's instruction is INSTRUCTION words: one of these or a kernel's address, two operands, and nanoseconds spent.
HALT, BARRIER, JUMP_IF = 0, 1, 2
INSTRUCTION = 4
# What threads share while they run a program, a cache line or more apart.
ARRIVED, GENERATION, ABORTED, SLEEPERS, MUTEX, CONDITION, SHARED_WORDS = range(0, 112, 16)
# The C library's functions travel as addresses, which differ from process to process.
LIBRARY_FUNCTIONS = (
    "sched_yield",
    "pthread_mutex_lock",
    "pthread_mutex_unlock",
    "pthread_cond_wait",
    "pthread_cond_broadcast",
    "clock_gettime",
)

# A row set's header.
ROW_COUNT, ROW_WIDTH, ROW_IDS, ROW_VALUES, ROW_SLOTS, ROW_SLOT_MASK, ROW_HEADER = range(7)

# A window's sums, in float64. Numeric losses append Σerror², Σ|error|, Σy and Σy² for each output.
TARGETS, LOSS, LOG_LOSS, STOP_VOTES, WINDOW_SUMS = range(5)

# What a lane decided about the window, and how far it has come.
APPLY, UPDATES, WINDOWS, DIVERGED, STOPPED, GO_ON, VERDICT = range(7)

# The optimizer's settings.
RESCALE, CLIP_NORM, CLIP_ELEMENT, DECAY, FIRST_RATE, SECOND_RATE, EPSILON, RULE_SETTINGS = range(8)


def packed_size(depth: int, columns: int) -> int:
    """Floats that `matmul.pack` writes, at most."""
    return depth * -(-columns // WIDEST_PANEL) * WIDEST_PANEL
