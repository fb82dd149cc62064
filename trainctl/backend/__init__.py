"""Running graphs. `compiler.compile_graph` turns one into a program of kernel calls."""
