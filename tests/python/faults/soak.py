"""A steady load with retention and the history on. Memory, disk and open files must level off."""

import random
import time
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path
from typing import NamedTuple

from faults import wire
from harness import Server, toml_table

SAMPLES = 40
KEYS = 1_000_000
BODY = "x" * 500
# Of the history, for each event of the whole run. An event's tries take about a hundred, so it is full after a tenth.
RECORD_BYTES_PER_EVENT = 10
RECORD_BYTES_MIN = 256 * 1024


class Usage(NamedTuple):
    memory_kib: int
    store_kib: int
    history_kib: int
    open_files: int


# What each may grow by, beside a tenth, without that being a leak: a checkpoint's 12 MiB, a pool of connections.
SLACK = Usage(memory_kib=4096, store_kib=12 * 1024, history_kib=64, open_files=32)


def memory_kib(server: Server, field: str = "RssAnon") -> int:
    status = Path(f"/proc/{server.process.pid}/status").read_text()
    return int(status.split(f"{field}:")[1].split()[0])


def usage(server: Server) -> Usage:
    sizes = {file.name: file.stat().st_size // 1024 for file in (server.folder / "forebay-data").iterdir()}
    history = sum(size for name, size in sizes.items() if name == "history.db")
    store = sum(size for name, size in sizes.items() if not name.startswith(("history.db", "forebay.ballast")))
    return Usage(memory_kib(server), store, history, len(list(Path(f"/proc/{server.process.pid}/fd").iterdir())))


def peak(samples: list[Usage]) -> Usage:
    return Usage(*map(max, zip(*samples, strict=True)))


def still_growing(samples: list[Usage]) -> list[str]:
    """What peaks higher in the last quarter than in the first half."""
    early, late = peak(samples[: len(samples) // 2]), peak(samples[-(len(samples) // 4) :])
    columns = zip(Usage._fields, early, late, SLACK, strict=True)
    return [name for name, before, after, slack in columns if after > before * 1.1 + slack]


def record_max_bytes(seconds: float, rate: int) -> int:
    return max(RECORD_BYTES_MIN, int(seconds * rate * RECORD_BYTES_PER_EVENT))


def violations(server: Server, samples: list[Usage], seconds: float, rate: int) -> list[str]:
    """For a soak that has just ended."""
    found = [f"{name} did not level off" for name in still_growing(samples)]
    size, bound = peak(samples).history_kib * 1024, record_max_bytes(seconds, rate)
    if size > bound:
        found.append(f"the history took {size} bytes, over its bound of {bound}")
    for name in ("push", "pull"):
        route = f"/v1/subscriptions/{name}/attempts?limit=1"
        if server.ok("GET", f"{route}&until={seconds * 0.75:.0f}s")["attempts"]:
            found.append(f"the history never reached its bound: {name} still has its first tries")
        if not server.ok("GET", f"{route}&since={seconds / 20:.0f}s&outcome=acked")["attempts"]:
            found.append(f"the history lacks the last tries of {name}")
    return found


def soak(server: Server, seconds: float, rate: int) -> Iterator[Usage]:
    """Every event has a new idempotency key and most a new key. Some are delayed, some fail, and one subscription
    has no consumer, so retention takes its whole backlog. Every try is recorded."""
    dice, keep = random.Random(0), f"{max(1, int(seconds / 20))}s"
    with closing(wire.serve(lambda *_: 500 if dice.random() < 0.02 else 204)) as target:
        url = wire.url(target)
        server.start(
            toml_table("server", record_max_bytes=record_max_bytes(seconds, rate)),
            toml_table("topics.soak", retention=keep, dedup_window=keep),
            toml_table("defaults.subscription", retry_delay="100ms", dead_letter="discard", record_attempts="all"),
            toml_table("subscriptions.push", topics=["soak"], target=url, push_batch=20),
            toml_table("subscriptions.pull", topics=["soak"], filter="data.number % 10 != 0"),
            toml_table("subscriptions.matched", topics=["soak"], target=url, match={"rare": "*"}),
            toml_table("subscriptions.absent", topics=["soak"]),
        )
        start, sent = time.monotonic(), 0
        for sample in range(1, SAMPLES + 1):
            while (elapsed := time.monotonic() - start) < seconds * sample / SAMPLES:
                count = min(rate, int(elapsed * rate) - sent) + 1
                events = [_event(dice, number) for number in range(sent, sent + count)]
                server.ok("POST", "/v1/topics/soak/batch", {"events": events})
                sent += count
                _consume(server, dice)
                time.sleep(0.5)
            server.http("GET", "/metrics")
            server.ok("GET", "/v1/subscriptions/push/attempts?outcome=failed")
            server.ok("GET", "/v1/subscriptions/pull/timeline")
            yield usage(server)


def _event(dice: random.Random, number: int) -> dict[str, object]:
    event = {"data": {"number": number, "body": BODY}, "key": str(dice.randrange(KEYS)), "idempotency_key": str(number)}
    rare = {"attributes": {"rare": "yes"}} if dice.random() < 0.01 else {}
    return {**event, **rare, "delay": "500ms"} if dice.random() < 0.05 else {**event, **rare}


def _consume(server: Server, dice: random.Random) -> None:
    events = server.ok("POST", "/v1/subscriptions/pull/pull", {"max": 10_000})["events"]
    receipts = [event["receipt"] for event in events]
    failed = sum(dice.random() < 0.02 for _ in receipts)
    server.ok("POST", "/v1/subscriptions/pull/nack", {"receipts": receipts[:failed]})
    server.ok("POST", "/v1/subscriptions/pull/ack", {"receipts": receipts[failed:]})
