"""Threads with bounded queues between them. An error in any stage is raised in the one that the caller runs."""

from collections.abc import Callable, Generator, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager, suppress
from queue import Empty, Full, Queue
from threading import Event
from typing import TypeVar

T = TypeVar("T")

PATIENCE = 0.05  # seconds between looks at whether the other side is still there


def _put(queue: "Queue[T]", item: T, is_abandoned: Callable[[], bool]) -> bool:
    while not is_abandoned():
        with suppress(Full):
            queue.put(item, timeout=PATIENCE)
            return True
    return False


def ahead(items: Generator[T, None, None], length: int) -> Generator[T, None, None]:
    """`items`, made by another thread up to `length` ahead."""
    queue: Queue[T | None] = Queue(length)
    stopped = Event()

    def produce() -> None:
        try:
            with closing(items):
                all(_put(queue, item, stopped.is_set) for item in items)
        finally:
            _put(queue, None, stopped.is_set)

    with ThreadPoolExecutor(1, "decode") as thread:
        producer = thread.submit(produce)
        try:
            while (item := queue.get()) is not None:
                yield item
            producer.result()
        finally:
            stopped.set()


@contextmanager
def behind(consume: Callable[[Iterator[T]], None], length: int) -> Iterator[Callable[[T], None]]:
    """A function that hands an item to `consume`, which another thread runs up to `length` behind."""
    queue: Queue[T | None] = Queue(length)
    stopped = Event()

    def items() -> Iterator[T]:
        while True:
            try:
                item = queue.get(timeout=PATIENCE)
            except Empty:
                if stopped.is_set():
                    return
                continue
            if item is None:
                return
            yield item

    def put(item: T | None) -> None:
        if not _put(queue, item, consumer.done):
            consumer.result()

    with ThreadPoolExecutor(1, "encode") as thread:
        consumer = thread.submit(consume, items())
        try:
            yield put
            put(None)
        finally:
            stopped.set()
        consumer.result()
