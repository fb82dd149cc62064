"""The CPU back end. `compiler.compile_graph` turns a graph into a program of kernel calls."""
