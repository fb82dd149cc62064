"""More threads for large data. NumPy, Arrow and Pillow let go of the interpreter's lock while they work."""

from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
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


def in_parallel(make: Callable[[Item], Result], items: Iterable[Item], threads: int) -> Generator[Result, None, None]:
    """In order, with only a few results waiting at a time."""
    if threads == 1:
        yield from map(make, items)
        return
    from concurrent.futures import Future, ThreadPoolExecutor

    with ThreadPoolExecutor(threads) as pool:
        coming = deque[Future[Result]]()
        for item in items:
            coming.append(pool.submit(make, item))
            if len(coming) > 2 * threads:
                yield coming.popleft().result()
        yield from (future.result() for future in coming)
