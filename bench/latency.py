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


def latency(rig: Rig) -> Iterator[Figure]:
    server, traffic = rig.forebay(), Traffic()
    server.subscribe("s", "t", target=traffic.target)
    traffic.run(server.port, rate=2000, seconds=6)
    server.kill()
    delays, syncs = traffic.delays[2000:], sync_seconds(rig)
    yield Figure(
        "Publish to arrival at 2,000/s, p99", p99_ms(delays), "ms", "2 syncs at p99 + 2 ms", 2 * p99_ms(syncs) + 2
    )
    yield Figure(
        "The same, median", 1000 * statistics.median(delays), "ms", "one sync", 1000 * statistics.median(syncs)
    )
