"""The CPU: graphs become lists of kernel calls, one list for each thread."""
