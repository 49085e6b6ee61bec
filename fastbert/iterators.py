"""Long sequences a piece at a time, so that memory does not grow with them."""

from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

Item = TypeVar("Item")
Made = TypeVar("Made")


def chunks(
    items: Iterable[Item], size: Callable[[Item], int], total: int, count: int | None = None
) -> Iterator[list[Item]]:
    """Each ends once its items' sizes add up to `total`, or it has `count` of them."""
    chunk, used = [], 0
    for item in items:
        chunk.append(item)
        used += size(item)
        if len(chunk) == count or used >= total:
            yield chunk
            chunk, used = [], 0
    if chunk:
        yield chunk


def ahead(make: Callable[[Item], Made], items: Iterable[Item], threads: int = 1) -> Generator[Made, None, None]:
    """`map`, kept a few items ahead by threads, which end when the generator is closed."""
    waiting: deque[Future[Made]] = deque()
    with ThreadPoolExecutor(threads) as pool:
        for item in items:
            waiting.append(pool.submit(make, item))
            if len(waiting) > 2 * threads + 1:
                yield waiting.popleft().result()
        while waiting:
            yield waiting.popleft().result()
