"""A steady load with retention on. Memory, disk and open files must level off."""

import random
import time
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path
from typing import NamedTuple

from harness import Server, Target, toml_table

SAMPLES = 40
KEYS = 1_000_000
BODY = "x" * 500


class Usage(NamedTuple):
    memory_kib: int
    disk_kib: int
    open_files: int


# What each may grow by, beside a tenth, without that being a leak: a checkpoint's 12 MiB, a pool of connections.
SLACK = Usage(memory_kib=4096, disk_kib=12 * 1024, open_files=32)


def memory_kib(server: Server, field: str = "RssAnon") -> int:
    status = Path(f"/proc/{server.process.pid}/status").read_text()
    return int(status.split(f"{field}:")[1].split()[0])


def usage(server: Server) -> Usage:
    disk = sum(file.stat().st_size for file in (server.folder / "forebay-data").glob("forebay.db*"))
    return Usage(memory_kib(server), disk // 1024, len(list(Path(f"/proc/{server.process.pid}/fd").iterdir())))


def peak(samples: list[Usage]) -> Usage:
    return Usage(*map(max, zip(*samples, strict=True)))


def still_growing(samples: list[Usage]) -> list[str]:
    """What peaks higher in the last quarter than in the first half."""
    early, late = peak(samples[: len(samples) // 2]), peak(samples[-(len(samples) // 4) :])
    columns = zip(Usage._fields, early, late, SLACK, strict=True)
    return [name for name, before, after, slack in columns if after > before * 1.1 + slack]


def soak(server: Server, seconds: float, rate: int) -> Iterator[Usage]:
    """Every event has a new idempotency key and most a new key. Some are delayed, some fail, and one subscription
    has no consumer, so retention takes its whole backlog."""
    dice, keep = random.Random(0), f"{max(1, int(seconds / 20))}s"
    with closing(Target()) as target:
        target.respond = lambda _push: 500 if dice.random() < 0.02 else 204
        server.start(
            toml_table("topics.soak", retention=keep, dedup_window=keep),
            toml_table("defaults.subscription", retry_delay="100ms", dead_letter="discard"),
            toml_table("subscriptions.push", topics=["soak"], target=target.url, push_batch=20),
            toml_table("subscriptions.pull", topics=["soak"], filter="data.number % 10 != 0"),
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
                target.pushes.clear()
                time.sleep(0.2)
            server.http("GET", "/metrics")
            yield usage(server)


def _event(dice: random.Random, number: int) -> dict[str, object]:
    event = {"data": {"number": number, "body": BODY}, "key": str(dice.randrange(KEYS)), "idempotency_key": str(number)}
    return {**event, "delay": "500ms"} if dice.random() < 0.05 else {**event}


def _consume(server: Server, dice: random.Random) -> None:
    events = server.ok("POST", "/v1/subscriptions/pull/pull", {"max": 10_000})["events"]
    receipts = [event["receipt"] for event in events]
    failed = sum(dice.random() < 0.02 for _ in receipts)
    server.ok("POST", "/v1/subscriptions/pull/nack", {"receipts": receipts[:failed]})
    server.ok("POST", "/v1/subscriptions/pull/ack", {"receipts": receipts[failed:]})
