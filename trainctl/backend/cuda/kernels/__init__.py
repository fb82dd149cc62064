"""Functions that Numba compiles for the GPU. None adds floats atomically, so every run sums in the same order."""
