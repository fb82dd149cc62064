"""A second thread for large data. NumPy and Arrow let go of the interpreter's lock while they work."""

from collections.abc import Callable, Iterator, Sequence
from typing import TypeVar

Item = TypeVar("Item")
Result = TypeVar("Result")


def read_ahead(items: Iterator[Item]) -> Iterator[Item]:
    """Makes each item while the one before it is being used."""
    from concurrent.futures import ThreadPoolExecutor

    with ThreadPoolExecutor(1) as pool:
        item = next(items, None)
        while item is not None:
            coming = pool.submit(next, items, None)
            yield item
            item = coming.result()


def map_in_two(function: Callable[[Item], Result], items: Sequence[Item], size: int) -> list[Result]:
    """`size` is the number of values that an item stands for."""
    if size < 2**14:
        return list(map(function, items))
    from concurrent.futures import ThreadPoolExecutor

    with ThreadPoolExecutor(2) as pool:
        return list(pool.map(function, items))
