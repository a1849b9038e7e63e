"""Handing what one thread computes to another that writes it."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from queue import Queue
from typing import Generic, TypeVar

WAITING = 2  # items, beyond which the sender waits

Item = TypeVar("Item")


class Relay(Generic[Item]):
    """One thread `send`s items. The other iterates, and then must `close`."""

    def __init__(self) -> None:
        self.queue: Queue[Item | BaseException | None] = Queue(WAITING)
        self.is_closed = self.has_ended = False

    def send(self, items: Iterable[Item], start_other: Callable[[], None]) -> None:
        """An error or an interrupt is raised in both threads, so that nothing half done looks whole."""
        try:
            start_other()
            for item in items:
                if self.is_closed:
                    break
                self.queue.put(item)
            self.queue.put(None)
        except BaseException as error:
            self.queue.put(error)
            raise

    def __iter__(self) -> Iterator[Item]:
        while not self.has_ended:
            item = self.queue.get()
            self.has_ended = item is None or isinstance(item, BaseException)
            if isinstance(item, BaseException):
                raise item
            if item is not None:
                yield item

    def close(self) -> None:
        """Stop the sender, and take what it still sends, so that it is not left waiting."""
        self.is_closed = True
        with suppress(BaseException):  # the sender raises it too
            for _ in self:
                pass
