"""Compiling kernels and formulas, and caching their code, for both devices.

`cache`, `loader`, `building` and `target` must not import Numba.
"""
