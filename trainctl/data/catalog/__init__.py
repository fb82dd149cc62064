"""Named data sets: what the manifest says of them, where they are kept, and how they are downloaded."""

from collections.abc import Callable

Progress = Callable[[str, int, int | None], None]  # a file's name, the bytes so far, and their total if it is known
