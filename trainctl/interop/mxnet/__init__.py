"""Importing MXNet models: a symbol file and its parameters become a run folder. MXNet itself is not needed."""
