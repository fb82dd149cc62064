"""Numbers that are part of what an operation means, on any back end. They are compiled into kernels."""

# Dropout's hashes: odd multipliers that mix 64 bits (SplitMix64's) and 32 bits well.
KEY_MIXERS = 0x9E3779B97F4A7C15, 0xBF58476D1CE4E5B9, 0x94D049BB133111EB
POSITION_MIXERS = 0x9E3779B1, 0x7FEB352D, 0x846CA68B
SOFT_LIMIT = 3.0  # the size that a softly clipped number tends to
