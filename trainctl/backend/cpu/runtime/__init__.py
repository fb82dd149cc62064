"""Running programs: their steps, their memory and their threads. Plain Python, which never imports Numba."""
