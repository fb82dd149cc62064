"""Compiling kernels and caching their code. `compiler`, `pointers` and `vectors` import Numba; the others must not."""
