"""The events that one consumer holds, from their pull until the server has their outcome."""

import threading
import time
from collections import deque
from itertools import islice, takewhile
from typing import NamedTuple

from ._client import RECEIPTS_MAX
from ._events import Event
from ._time import Duration

PREFETCH_SECONDS = 0.25
"""How much work to hold beyond what is running. More would keep events from other processes."""
ACK_LINGER_SECONDS = 0.05
"""How long an ack waits for a pull to carry it."""


class Failure(NamedTuple):
    reason: str
    delay: Duration | None = None
    unavailable: bool = False


class Outcome(NamedTuple):
    receipt: str
    failure: Failure | None
    at: float


class Leases:
    """Shared by the thread that pulls, the thread that reports, and the workers."""

    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._changed = threading.Condition(self._lock)
        self._waiting: deque[Event] = deque()
        self._running: dict[tuple[str, str], str] = {}
        # In the order of finishing, since the server's breaker counts failures in a row.
        self._outcomes: deque[Outcome] = deque()
        self._unreported_failures = 0
        self._busy_workers = 0
        self._handler_seconds = PREFETCH_SECONDS * 2
        self._pulling = self._stopping = self._closed = False

    def begin_pull(self, workers: int, batch_size: int) -> tuple[int, list[str]] | None:
        """Waits for a free worker. Returns how many events to ask for and the acks to carry; None once stopping."""
        with self._lock:
            self._changed.wait_for(
                lambda: self._stopping or (self._busy_workers < workers and not self._unreported_failures)
            )
            if self._stopping:
                return None
            self._pulling = True
            ahead = int(workers * PREFETCH_SECONDS / max(self._handler_seconds, 1e-6))
            wanted = min(workers - self._busy_workers + ahead, batch_size)
            return wanted, [outcome.receipt for outcome in self._take_run()]

    def end_pull(self, events: list[Event], workers: int) -> int:
        """Queues what a pull brought, and returns how many workers to wake."""
        with self._lock:
            self._pulling = False
            for event in events:
                if (event.topic, event.id) in self._running:
                    # The server restarted under a running handler: that run will settle the new lease.
                    self._running[event.topic, event.id] = event.receipt
                else:
                    self._waiting.append(event)
            woken = min(len(self._waiting), workers - self._busy_workers)
            self._busy_workers += woken
            return woken

    def fail_pull(self, acks: list[str]) -> None:
        with self._lock:
            self._pulling = False
            self._outcomes.extendleft(Outcome(receipt, None, 0) for receipt in acks)
            self._changed.notify_all()

    def start_next(self) -> Event | None:
        """The next event for a woken worker. None sends the worker back to sleep."""
        with self._lock:
            if self._waiting and not self._stopping:
                event = self._waiting.popleft()
                self._running[event.topic, event.id] = event.receipt
                return event
            self._busy_workers -= 1
            self._changed.notify_all()
            return None

    def finish(self, event: Event, failure: Failure | None, began: float) -> None:
        now = time.monotonic()
        with self._lock:
            self._handler_seconds += (now - began - self._handler_seconds) / 4
            receipt = self._running.pop((event.topic, event.id), event.receipt)
            self._outcomes.append(Outcome(receipt, failure, now))
            self._unreported_failures += failure is not None
            if failure or len(self._outcomes) == 1:
                self._changed.notify_all()

    def begin_report(self, deadline: float) -> list[Outcome] | None:
        """Waits for outcomes that no pull will carry soon: one failure, or a run of acks.

        Returns none of them at `deadline`, and None once closed with nothing left.
        """
        with self._lock:
            while (now := time.monotonic()) < deadline:
                due = deadline
                if self._outcomes:
                    urgent = self._pulling or self._stopping or self._unreported_failures
                    due = min(deadline, self._outcomes[0].at + ACK_LINGER_SECONDS)
                    if urgent or due <= now:
                        return self._take_run() or [self._outcomes.popleft()]
                elif self._closed:
                    return None
                self._changed.wait(due - now)
            return []

    def end_report(self, outcomes: list[Outcome], *, again: bool) -> None:
        with self._lock:
            if again:
                self._outcomes.extendleft(reversed(outcomes))
            elif outcomes[0].failure:
                self._unreported_failures -= 1
                self._changed.notify_all()

    def _take_run(self) -> list[Outcome]:
        run = list(islice(takewhile(lambda outcome: outcome.failure is None, self._outcomes), RECEIPTS_MAX))
        for _ in run:
            self._outcomes.popleft()
        return run

    def receipts(self) -> list[str]:
        with self._lock:
            finished = [outcome.receipt for outcome in self._outcomes]
            return [*finished, *self._running.values(), *(event.receipt for event in self._waiting)]

    def take_unstarted(self) -> list[str]:
        with self._lock:
            receipts = [event.receipt for event in self._waiting]
            self._waiting.clear()
            return receipts

    def stop(self) -> None:
        """No further event starts."""
        with self._lock:
            self._stopping = True
            self._changed.notify_all()

    def close(self, grace: float) -> int:
        """Lets running handlers finish for `grace` seconds, and returns how many did not."""
        with self._lock:
            self._changed.wait_for(lambda: not self._running, grace)
            self._closed = True
            self._changed.notify_all()
            return len(self._running)
