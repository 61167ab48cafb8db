"""Pushing from each broker, beside what its bare Rust client consumes and acknowledges. Needs scripts/with-brokers."""

import os
import uuid
from collections.abc import Iterator

from .rig import BODY, Figure, Rig, output, until

BROKERS = {"redis": "REDIS_URL", "rabbitmq": "AMQP_URL", "kafka": "KAFKA_URL"}
EVENTS = 100_000


def brokers(rig: Rig) -> Iterator[Figure]:
    target = rig.nginx()
    limit = rig.wrk(target, BODY, 64)
    for kind in os.environ.get("BROKERS", "").split() or BROKERS:
        yield from one_broker(rig, kind, target, limit)


def one_broker(rig: Rig, kind: str, target: str, limit: float) -> Iterator[Figure]:
    url = os.environ[BROKERS[kind]]
    queue = "queue = true\n" if kind == "rabbitmq" else ""
    server = rig.forebay(f'[backends.b]\nurl = "{url}"\n[defaults.topic]\nbackend = "b"\n{queue}')
    bare_topic, topic, deep = (f"bench-{uuid.uuid4().hex[:8]}" for _ in range(3))

    def waiting(name: str, events: int) -> None:
        server.subscribe(name, name, target=target, concurrency=64)
        until(lambda: server.status(name)["state"] == "active", f"{kind} to attach")
        server.call("POST", f"/v1/subscriptions/{name}/pause")
        server.fill(name, events)

    server.fill(bare_topic, EVENTS)
    bare = float(output(str(rig.binaries / "forebay-bench"), kind, url, bare_topic, str(EVENTS)))
    waiting(topic, EVENTS)
    peer = "its bare client" if bare < limit else f"wrk, below its bare client's {bare:,.0f}"
    yield Figure(f"Push from {kind}", server.release(topic, EVENTS), "/s", peer, min(bare, limit))
    waiting(deep, 1_000_000)
    server.release(deep, 20_000)
    yield Figure(f"Peak memory, 1 million waiting in {kind}", server.peak_megabytes(), "MB")
    server.kill()
