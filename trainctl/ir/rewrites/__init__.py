"""Rewrites that hold on any hardware. Each is a function from a pruned graph to one with the same results."""
