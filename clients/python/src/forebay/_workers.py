"""Calls a handler: a plain one on threads, an async one on the event loop."""

import asyncio
import inspect
import logging
import threading
import time
from collections.abc import Awaitable, Callable
from typing import Any

from ._errors import RetryLater, Unavailable
from ._events import Event
from ._leases import Failure, Leases

Handler = Callable[[Event], Any]
REASON_CHARACTERS_MAX = 1000

log = logging.getLogger("forebay")


class Workers:
    def __init__(self, name: str, handler: Handler, leases: Leases, loop: asyncio.AbstractEventLoop) -> None:
        self._name, self._handler, self._leases, self._loop = name, handler, leases, loop
        self._is_async = inspect.iscoroutinefunction(handler)
        self._tasks: set[asyncio.Task[None]] = set()
        self._threads = 0
        self._wakes = threading.Semaphore(0)
        self._closed = False

    def wake(self, count: int, limit: int) -> None:
        """Sets `count` more workers going through the waiting events, of `limit` in all."""
        if self._is_async:
            self._loop.call_soon_threadsafe(self._start_tasks, count)
            return
        # Threads last, since handlers keep database connections in them; as daemons, a hung one cannot block exit.
        while self._threads < limit:
            self._threads += 1
            threading.Thread(target=self._work, name=f"forebay-{self._name}-{self._threads}", daemon=True).start()
        self._wakes.release(count)

    def close(self) -> None:
        self._closed = True
        self._wakes.release(self._threads + 1)
        self._loop.call_soon_threadsafe(self._cancel_tasks)

    def _work(self) -> None:
        while self._wakes.acquire() and not self._closed:
            while event := self._leases.start_next():
                began, failure = time.monotonic(), None
                try:
                    result = self._handler(event)
                    # A decorator can hide an async handler, whose event must not be acknowledged unrun.
                    if result is not None and inspect.isawaitable(result):
                        asyncio.run_coroutine_threadsafe(_awaited(result), self._loop).result()
                except BaseException as error:
                    failure = self._failure(event, error)
                self._leases.finish(event, failure, began)

    def _start_tasks(self, count: int) -> None:
        for _ in range(count):
            task = self._loop.create_task(self._work_async())
            self._tasks.add(task)
            task.add_done_callback(self._tasks.discard)

    def _cancel_tasks(self) -> None:
        for task in self._tasks:
            task.cancel()

    async def _work_async(self) -> None:
        while event := self._leases.start_next():
            began, failure = time.monotonic(), None
            try:
                await self._handler(event)
            except BaseException as error:
                if self._closed:
                    raise
                failure = self._failure(event, error)
            self._leases.finish(event, failure, began)

    def _failure(self, event: Event, error: BaseException) -> Failure:
        if isinstance(error, RetryLater | Unavailable):
            log.info("%s: event %s will be tried again: %s", self._name, event.id, error)
            return Failure(_sendable(str(error)), error.delay, isinstance(error, Unavailable))
        log.error("%s: attempt %d of event %s failed", self._name, event.attempt, event.id, exc_info=error)
        return Failure(_sendable(f"{type(error).__name__}: {error}"))


async def _awaited(result: Awaitable[object]) -> None:
    await result


def _sendable(reason: str) -> str:
    return reason[:REASON_CHARACTERS_MAX].encode(errors="backslashreplace").decode()
