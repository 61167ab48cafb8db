"""Runs producers, consumers, repairs and changes of definition against servers, and gathers what they are told."""

import math
import random
import threading
import time
from collections import Counter
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

from faults.backends import BACKENDS
from faults.consumers import Puller, PushTarget
from faults.definitions import Definitions
from faults.history import BACKLOG, History
from faults.link import Link
from faults.producers import Pace, Producer
from faults.repairs import Repairs
from harness import Server, until

PRODUCERS = 8
THREADS_MAX = 32
# Events a second that a debug build keeps up with.
SHORT_RUN_RATE = 600
DRAIN_PATIENCE = 180
# A broker's lag is measured from time to time, so it can read 0 with events still to come.
BROKER_LAG_DELAY = 30


class Crew:
    """Threads that each repeat a step."""

    def __init__(self) -> None:
        self._pool, self._has_ended = ThreadPoolExecutor(THREADS_MAX), threading.Event()
        self._threads: list[Future[None]] = []

    def add(self, *steps: Callable[[], None]) -> None:
        self._threads += [self._pool.submit(self._repeat, step) for step in steps]

    def _repeat(self, step: Callable[[], None]) -> None:
        while not self._has_ended.is_set():
            step()

    def check(self) -> None:
        """Raises what any of them has raised."""
        for thread in self._threads:
            if thread.done():
                thread.result()

    def end(self) -> None:
        self._has_ended.set()

    def has_ended(self) -> bool:
        self.check()
        return all(thread.done() for thread in self._threads)


class Workload:
    """`rate` is in events a second. `broker` is a URL, if the topic is not on the servers' store. `subscription` has
    settings for every subscription."""

    def __init__(
        self,
        servers: list[Server],
        seed: int,
        rate: float = math.inf,
        backend: str = "embedded",
        broker: str | None = None,
        subscription: dict[str, Any] | None = None,
    ) -> None:
        self.servers, self.dice, self.broker, self.pace = servers, random.Random(seed), broker, Pace(rate)
        self.history, self.topic = History(BACKENDS[backend]), f"faults-{seed}-{time.time_ns()}"
        self._links: list[Link] = []
        self._link, self._target = self.link(), PushTarget(self.history, self.dice.random())
        self._definitions = Definitions(self.link(), servers, broker, self._target.url, subscription or {})
        self._giving, self._taking = Crew(), Crew()

    def link(self) -> Link:
        self._links.append(Link([server.port for server in self.servers], self.topic, self.history, self.dice.random()))
        return self._links[-1]

    def producer(self, number: int) -> Producer:
        return Producer(self.link(), number, self.pace)

    def start_servers(self) -> None:
        """Those that are not running."""
        for server in self.servers:
            if server.process is None or server.process.poll() is not None:
                server.start()

    def start(self) -> None:
        self._definitions.write_file()
        self.start_servers()
        self._definitions.create()
        # RabbitMQ gives a subscription only what is published once its queue exists.
        until(lambda: all(map(self._link.status, self.history.accounts)), "every subscription", DRAIN_PATIENCE)
        repaired, reader = Puller(self.link(), "repaired", failure_share=0.1), self.link()
        self._taking.add(Puller(self.link(), "all", failure_share=0.005).step, repaired.step)
        self._taking.add(Repairs(self.link(), repaired.settled).redrive, lambda: self._read(reader))
        self._giving.add(self._definitions.step, *(self.producer(number).step for number in range(PRODUCERS)))
        if self.history.backend.replays:
            self._giving.add(Repairs(self.link(), repaired.settled).replay)

    def _read(self, link: Link) -> None:
        for consumer in self.history.accounts:
            link.status(consumer)
        link.ask("GET", link.route("repaired") + link.dice.choice(["/attempts?limit=5", "/timeline?since=5s"]))
        time.sleep(0.1)

    def _positions(self) -> Counter[str]:
        takes = {name: account.takes for name, account in self.history.accounts.items()}
        return Counter(takes, confirmed=self.history.confirmed)

    def wait(self, condition: Callable[[], object], what: str) -> None:
        def holds() -> object:
            self._giving.check()
            self._taking.check()
            return condition()

        until(holds, lambda: f"{what}, at {dict(self._positions())}", DRAIN_PATIENCE)

    def progress(self, events: int = 1) -> None:
        """Returns once that many more events have been confirmed, and taken by each consumer."""
        before = self._positions()
        self.wait(
            lambda: all(count >= before[name] + events for name, count in self._positions().items()),
            f"progress from {dict(before)}",
        )

    def rate_over(self, seconds: float) -> float:
        """The events confirmed each second, from now."""
        confirmed, start = self.history.confirmed, time.monotonic()
        time.sleep(seconds)
        return (self.history.confirmed - confirmed) / (time.monotonic() - start)

    def drain(self) -> History:
        """Stops producing, and returns the history once the server says that nothing is left."""
        self._giving.end()
        self.wait(self._giving.has_ended, "the last publishes")
        self.wait(self._drained, "the backlog to drain")
        deadline = time.monotonic() + (BROKER_LAG_DELAY if self.history.backend.variable else 0)
        while time.monotonic() < deadline and not (self._drained() and self._is_all_there()):
            time.sleep(0.1)
        self.wait(self._drained, "the last ledgers")
        self._taking.end()
        self.wait(self._taking.has_ended, "the last acks")
        self._definitions.check_revision()
        self.wait(lambda: self._link.ask("GET", f"{self._link.route('repaired')}/attempts"), "the recorded tries")
        for server in self.servers:
            self._read_log(server.log())
        return self.history

    def _is_all_there(self) -> bool:
        is_current = (self._definitions.shown_revision() or 0) >= self.history.revision
        return is_current and not any(map(self.history.missing, self.history.accounts))

    def _read_log(self, log: str) -> None:
        self.history.count("reloads", log.count("reloaded the configuration"))
        if (at := log.find("panicked")) >= 0:
            self.history.note("panic", log[at : at + 500])

    def _drained(self) -> bool:
        topic = {"published": 0} if self.broker else self._link.ask("GET", f"/v1/topics/{self.topic}")
        for name, account in self.history.accounts.items():
            if not (topic and (status := self._link.status(name))) or status["repairs"]:
                return False
            ledger = account.last_ledger = status["ledger"]
            if ledger["received"] < topic["published"] or any(ledger[count] for count in (*BACKLOG, "dead")):
                return False
        return True

    def close(self) -> None:
        self._giving.end()
        self._taking.end()
        for server in self.servers:
            server.close()
        self._target.close()
        until(lambda: self._giving.has_ended() and self._taking.has_ended(), "the load to end")
        for link in self._links:
            link.client.close()
