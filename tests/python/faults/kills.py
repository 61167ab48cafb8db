"""Kills, pauses and restarts the servers of a load, and measures how busy they were."""

import math
import signal
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from faults.workload import DRAIN_PATIENCE, Workload

WARM_UP_SECONDS, MEASURE_SECONDS = 3, 5
# From when events flow to every consumer until the kill.
BUSY_SECONDS = (0.1, 0.4)
# Longer than a lease at a broker.
PAUSE_SECONDS_MAX = 15


def top_rate(load: Workload) -> float:
    """The events a second that the load confirms and consumes with no pace and no faults."""
    load.pace.rate = math.inf
    load.progress()
    load.rate_over(WARM_UP_SECONDS)
    return load.rate_over(MEASURE_SECONDS)


class Killer:
    """`while_down` is called after each kill, and returns what to count.
    `totals` are seconds, and the events that were confirmed in them."""

    def __init__(self, load: Workload, while_down: Callable[[], Counter[str]] = Counter) -> None:
        self.load, self._while_down = load, while_down
        self.counts, self.totals = Counter[str](), Counter[str]()
        self.begin()

    def begin(self) -> None:
        """The time that the server is up counts from now."""
        self._up_since, self._confirmed = time.monotonic(), self.load.history.confirmed

    def kill(self, busy_seconds: float = 0.03, stays_down: bool = False) -> None:
        """Strikes while events flow. If the server stays down, the others have to take over."""
        load = self.load
        load.progress()
        self.totals.update(busy_seconds=busy_seconds, busy_events=load.rate_over(busy_seconds) * busy_seconds)
        self._kill_now(stays_down)
        self.counts.update(kills=1, takeovers=stays_down)

    def _kill_now(self, stays_down: bool = False) -> None:
        load = self.load
        load.dice.choice(load.servers).kill()
        self.totals.update(
            up_seconds=time.monotonic() - self._up_since, up_events=load.history.confirmed - self._confirmed
        )
        self.counts.update(self._while_down())
        if stays_down:
            load.progress()
        load.start_servers()
        self.begin()

    @contextmanager
    def outage(self, name: str) -> Iterator[None]:
        """Counts a fault, and leaves it out of the time that the server was up."""
        began, confirmed = time.monotonic(), self.load.history.confirmed
        yield
        self._up_since += time.monotonic() - began
        self._confirmed += self.load.history.confirmed - confirmed
        self.counts[name] += 1

    def pause(self, seconds: float) -> None:
        self.load.progress()
        process = self.load.dice.choice(self.load.servers).process
        with self.outage("pauses"):
            process.send_signal(signal.SIGSTOP)
            time.sleep(seconds)
            process.send_signal(signal.SIGCONT)

    def restart(self) -> None:
        self.load.progress()
        process = self.load.dice.choice(self.load.servers).process
        with self.outage("restarts"):
            process.terminate()
            assert process.wait(DRAIN_PATIENCE) == 0, "a graceful stop failed"
            self.load.start_servers()

    def strike(self) -> None:
        """One kill under load, and by chance another fault before it."""
        dice, has_leases = self.load.dice, self.load.history.backend.variable is not None
        roll = dice.random()
        if roll < 0.02 and has_leases:
            self.pause(dice.uniform(5, PAUSE_SECONDS_MAX))
        elif roll < 0.1:
            self.pause(dice.uniform(0, 0.5))
        elif roll < 0.15:
            self.restart()
        elif roll < 0.25:
            self._kill_now()
            self.counts["further kills during recovery"] += 1
        self.kill(dice.uniform(*BUSY_SECONDS), stays_down=len(self.load.servers) > 1 and dice.random() < 0.02)
