"""What to compute, as a graph of coarse operations: no addresses, threads or kernels."""
