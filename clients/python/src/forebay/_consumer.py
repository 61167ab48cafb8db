"""One handler's life: join its subscription, pull, report outcomes, keep leases, and stop."""

import asyncio
import threading
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from ._client import Client, Settled
from ._errors import ForebayError
from ._leases import Leases, Outcome
from ._time import backoff, duration_seconds
from ._workers import Handler, Workers, log

PULL_WAIT_SECONDS = 1
"""Short, so that a stop can let the last pull finish: events in an abandoned answer would each lose an attempt."""
DEFAULT_WORKERS_MAX = 64
LEASE_SECONDS_MIN = 1


@dataclass(frozen=True)
class Registration:
    name: str
    topics: str | Sequence[str]
    settings: Mapping[str, object]
    workers: int | None
    handler: Handler


class Terms(NamedTuple):
    """What the subscription's settings mean for this process."""

    workers: int
    batch_size: int
    lease: float


class Consumer:
    def __init__(self, client: Client, registration: Registration, loop: asyncio.AbstractEventLoop) -> None:
        self._client, self._registration, self._name = client, registration, registration.name
        self._leases = Leases()
        self._workers = Workers(self._name, registration.handler, self._leases, loop)
        self._terms = Terms(1, 1, LEASE_SECONDS_MIN)
        self._stopping = threading.Event()

    def stop(self) -> None:
        self._leases.stop()
        self._stopping.set()

    def run(self, grace: float) -> None:
        """Consumes until `stop`, or until a refusal that waiting cannot cure."""
        reporter = threading.Thread(target=self._report_and_extend, name=f"forebay-{self._name}-acks", daemon=True)
        reporter.start()
        try:
            self._consume()
        finally:
            self.stop()
            self._release_unstarted()
            if unfinished := self._leases.close(grace):
                log.warning("%s: %d events did not finish in time, and will be delivered again", self._name, unfinished)
            self._workers.close()
            reporter.join()

    def _consume(self) -> None:
        joined, waits, problem = False, backoff(), None
        while not self._stopping.is_set():
            try:
                if not joined:
                    self._terms, joined = self._join(), True
                self._pull()
            except ForebayError as error:
                # Someone else may yet create (404) or resume (410) the subscription.
                if not error.transient and error.status not in (404, 410):
                    raise
                joined = joined and error.status != 404
                if error.detail != problem:
                    log.warning("%s: %s; trying again", self._name, error)
                problem = error.detail
                self._stopping.wait(error.retry_after or next(waits))
            else:
                if problem:
                    log.info("%s: consuming again", self._name)
                    waits, problem = backoff(), None

    def _join(self) -> Terms:
        wanted = self._registration
        try:
            self._client.subscribe(self._name, wanted.topics, **wanted.settings)
        except ForebayError as error:
            # The server's file declares it (409), or this token may only consume (403).
            if error.status not in (403, 409):
                raise
            log.info("%s: joining with the server's settings: %s", self._name, error)
        status = self._client.status(self._name)
        settings = status["settings"]
        stated = status["origins"].get("concurrency", "built-in") != "built-in"
        workers = wanted.workers or (min(settings["concurrency"], DEFAULT_WORKERS_MAX) if stated else 1)
        return Terms(workers, settings["batch_size"], max(duration_seconds(settings["timeout"]), LEASE_SECONDS_MIN))

    def _pull(self) -> None:
        workers, batch_size, lease = self._terms
        if (plan := self._leases.begin_pull(workers, batch_size)) is None:
            return
        wanted, acks = plan
        try:
            events = self._client.pull(self._name, max=wanted, wait=PULL_WAIT_SECONDS, lease=lease, ack=acks)
        except ForebayError:
            self._leases.fail_pull(acks)
            raise
        if woken := self._leases.end_pull(events, workers):
            self._workers.wake(woken, workers)

    def _report_and_extend(self) -> None:
        extended, waits = time.monotonic(), backoff()
        while (outcomes := self._leases.begin_report(extended + self._terms.lease / 3)) is not None:
            again = False
            try:
                if not outcomes:
                    extended = time.monotonic()
                if self._send(outcomes).stale:
                    # A restart or a seek: events that still wait here may have gone to someone else.
                    self._release_unstarted()
                waits = backoff()
            except ForebayError as error:
                again = error.transient and not self._stopping.is_set()
                if again:
                    self._stopping.wait(min(next(waits), self._terms.lease / 3))
                elif outcomes:
                    log.warning("%s: %d events will be delivered again: %s", self._name, len(outcomes), error)
            if outcomes:
                self._leases.end_report(outcomes, again=again)

    def _send(self, outcomes: list[Outcome]) -> Settled:
        """Reports the outcomes; with none, it is time to extend every lease."""
        if not outcomes:
            return self._client.extend(self._name, self._leases.receipts(), self._terms.lease)
        receipts = [outcome.receipt for outcome in outcomes]
        if failure := outcomes[0].failure:
            return self._client.nack(self._name, receipts, **failure._asdict())
        return self._client.ack(self._name, receipts)

    def _release_unstarted(self) -> None:
        try:
            self._client.release(self._name, self._leases.take_unstarted())
        except ForebayError as error:
            log.warning("%s: unstarted events return only when their leases run out: %s", self._name, error)
