"""The kernels, in Numba. Except for `constants`, a module is imported only when the cache lacks its kernel."""
