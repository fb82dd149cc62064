"""Compiling kernels and caching their code. `cache`, `loader`, `building` and `target` must not import Numba."""
