"""Handlers, and the process that runs them."""

import asyncio
import contextlib
import os
import signal
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from ._client import Client
from ._consumer import Consumer, Registration
from ._workers import Handler

H = TypeVar("H", bound=Handler)


class App:
    """Runs handlers over pull. On a stop, running handlers get `shutdown_grace` seconds to finish."""

    def __init__(
        self,
        url: str | None = None,
        *,
        token: str | None = None,
        ca_file: str | os.PathLike[str] | None = None,
        shutdown_grace: float = 25,
    ) -> None:
        self.client = Client(url, token=token, ca_file=ca_file)
        self._grace = shutdown_grace
        self._registrations: dict[str, Registration] = {}
        self._consumers: list[Consumer] = []
        self._stopped = False

    def handler(
        self,
        topics: str | Sequence[str],
        *,
        name: str,
        sequential_by: str | None = None,
        workers: int | None = None,
        **settings: object,
    ) -> Callable[[H], H]:
        """Registers a plain or async function for the subscription `name`. Returning acknowledges; raising is a nack.

        Events that share the body field `sequential_by` go one at a time, in order. `workers` is how many calls run at
        once in this process: by default the subscription's `concurrency` (up to 64) if it states one, and else 1.
        Other keywords are the subscription's settings.
        """
        if sequential_by is not None:
            if "order_by" in settings:
                raise ValueError("give sequential_by or order_by, not both")
            settings["order_by"] = f"data.{sequential_by}"
        if workers is not None and workers < 1:
            raise ValueError("workers must be at least 1")

        def register(handler: H) -> H:
            if name in self._registrations:
                raise ValueError(f"the subscription {name} already has a handler")
            self._registrations[name] = Registration(name, topics, settings, workers, handler)
            return handler

        return register

    def run(self) -> None:
        """Handles events until SIGTERM, SIGINT or `stop`. Raises `ForebayError` on a wrong setting or token."""
        with _on_first_signal(self.stop):
            asyncio.run(self.serve())

    async def serve(self) -> None:
        """Like `run`, on the caller's event loop and without signals. Cancelling it stops gracefully too."""
        if not self._registrations:
            raise ValueError("the app has no handlers")
        loop = asyncio.get_running_loop()
        self._consumers = [Consumer(self.client, registration, loop) for registration in self._registrations.values()]
        with ThreadPoolExecutor(len(self._consumers), "forebay") as threads:
            runs = [loop.run_in_executor(threads, consumer.run, self._grace) for consumer in self._consumers]
            try:
                if not self._stopped:
                    await asyncio.wait(runs, return_when=asyncio.FIRST_COMPLETED)
            finally:
                self.stop()
                await asyncio.wait(runs)
                self.client.close()
        await asyncio.gather(*runs)

    def stop(self) -> None:
        """Starts a graceful stop and returns at once. Any thread or handler may call it; the app does not run again."""
        self._stopped = True
        for consumer in self._consumers:
            consumer.stop()


@contextlib.contextmanager
def _on_first_signal(action: Callable[[], None]) -> Iterator[None]:
    """A second signal ends the process at once."""
    signals = (signal.SIGTERM, signal.SIGINT) if threading.current_thread() is threading.main_thread() else ()

    def handle(*_: object) -> None:
        for number in signals:
            signal.signal(number, signal.SIG_DFL)
        action()

    previous = {number: signal.signal(number, handle) for number in signals}
    try:
        yield
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)
