"""Pushing, publishing and pulling, each beside a peer."""

import re
import time
from collections.abc import Iterator

from .jetstream import JetStream
from .rig import BODY, HOST, Figure, Forebay, Rig, batch_of, free_port, output

RECEIPT = re.compile(rb'"receipt":("[^"]+")')


def push_rate(server: Forebay, target: str, name: str, events: int, keys: int = 0, body: bytes = BODY) -> float:
    server.subscribe(name, name, paused=True, target=target, concurrency=64)
    server.fill(name, events, keys, body)
    return server.release(name, events)


def push(rig: Rig) -> Iterator[Figure]:
    target, server = rig.nginx(), rig.forebay()
    limit = rig.wrk(target, BODY, 64)
    unordered = push_rate(server, target, "unordered", 200_000)
    yield Figure("Push, one event a request, 64 at once", unordered, "/s", "wrk", limit)
    bare = float(output(str(rig.binaries / "forebay-bench"), "hyper", target, "unordered", "150000"))
    yield Figure("The same requests from hyper alone", bare, "/s", "wrk", limit)
    ordered = push_rate(server, target, "ordered", 200_000, keys=1000)
    yield Figure("Push, ordered over 1,000 keys", ordered, "/s", "unordered", unordered)


def redis_rate(rig: Rig, events: int, connections: int, pipeline: int) -> float:
    port = free_port()
    durable = ["--save", "", "--appendonly", "yes", "--appendfsync", "always", "--auto-aof-rewrite-percentage", "0"]
    redis = rig.start(["redis-server", "--bind", HOST, "--port", str(port), *durable], port)
    load = ["-p", str(port), "-n", str(events), "-c", str(connections), "-P", str(pipeline), "--csv"]
    report = output("redis-benchmark", "-h", HOST, *load, "XADD", "t", "*", "data", "x" * len(BODY))
    redis.kill()
    return float(report.splitlines()[-1].split(",")[1].strip('"'))


def publish(rig: Rig) -> Iterator[Figure]:
    server = rig.forebay()
    server.subscribe("s", "t")
    rate = rig.wrk(f"{server.url}/v1/topics/t/events", BODY, 64)
    yield Figure("Single publishes, 64 connections", rate, "/s", "Redis", redis_rate(rig, 150_000, 64, 1))


def pull_rate(server: Forebay, name: str, events: int) -> float:
    receipts: list[bytes] = []
    began, pulled = time.perf_counter(), 0
    while pulled < events:
        request = b'{"max":1000,"wait":"5s","ack":[%s]}' % b",".join(receipts)
        receipts = RECEIPT.findall(server.call("POST", f"/v1/subscriptions/{name}/pull", request))
        pulled += len(receipts)
    server.call("POST", f"/v1/subscriptions/{name}/ack", b'{"receipts":[%s]}' % b",".join(receipts))
    return pulled / (time.perf_counter() - began)


def batch(rig: Rig) -> Iterator[Figure]:
    """Each publisher keeps two batches in flight; each consumer, one."""
    server = rig.forebay()
    server.subscribe("s", "t")
    published = 1000 * rig.wrk(f"{server.url}/v1/topics/t/batch", batch_of(1000), 2)
    pulled = pull_rate(server, "s", min(500_000, server.status("s")["ledger"]["lag"]))
    server.kill()
    yield Figure("Batches of 1,000", published, "/s", "Redis", redis_rate(rig, 500_000, 2, 1000))
    jetstream = JetStream(rig)
    yield Figure("Batches of 1,000", published, "/s", "JetStream", jetstream.publish(300_000))
    yield Figure("Pull and ack, 1,000 at a time", pulled, "/s", "JetStream", jetstream.pull(300_000))
