"""From a publish to its arrival at the target."""

import os
import statistics
import time
from collections.abc import Iterator

from .rig import BODY, Figure, Rig
from .traffic import Traffic


def p99_ms(seconds: list[float]) -> float:
    return 1000 * statistics.quantiles(seconds, n=100)[98]


def sync_seconds(rig: Rig) -> list[float]:
    times = []
    with (rig.folder / "bare").open("ab", buffering=0) as file:
        for _ in range(2000):
            began = time.perf_counter()
            file.write(BODY)
            os.fsync(file.fileno())
            times.append(time.perf_counter() - began)
    return times


def paced_sync_seconds(rig: Rig, rate: int, seconds: int) -> list[float]:
    """From when each event is due until it is synced, with no network and no server: the least that one could take."""
    delays: list[float] = []
    with (rig.folder / "paced").open("wb", buffering=0) as file:
        # Writing over old pages syncs faster than growing the file.
        file.write(BODY * rate * (seconds + 1))
        os.fsync(file.fileno())
        file.seek(0)
        began = time.perf_counter()
        while len(delays) < rate * seconds:
            time.sleep(max(0, began + len(delays) / rate - time.perf_counter()))
            due = range(len(delays), int((time.perf_counter() - began) * rate) + 1)
            file.write(BODY * len(due))
            os.fsync(file.fileno())
            synced = time.perf_counter() - began
            delays += [synced - event / rate for event in due]
    return delays


def latency(rig: Rig) -> Iterator[Figure]:
    server, traffic = rig.forebay(), Traffic()
    server.subscribe("s", "t", target=traffic.target)
    traffic.run(server.port, rate=2000, seconds=6)
    server.kill()
    delays, syncs = traffic.delays[2000:], sync_seconds(rig)
    yield Figure(
        "Publish to arrival at 2,000/s, p99", p99_ms(delays), "ms", "2 syncs at p99 + 2 ms", 2 * p99_ms(syncs) + 2
    )
    paced = paced_sync_seconds(rig, rate=2000, seconds=5)
    yield Figure("Only writing and syncing at that pace, p99", p99_ms(paced), "ms", "the same", 2 * p99_ms(syncs) + 2)
    yield Figure(
        "Publish to arrival, median",
        1000 * statistics.median(delays),
        "ms",
        "one sync",
        1000 * statistics.median(syncs),
    )
