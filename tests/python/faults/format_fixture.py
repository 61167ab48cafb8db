"""Makes a small data directory, or a dump of PostgreSQL, with one of everything that the store keeps, and a record of
what it must show."""

import json
import re
import shutil
import time
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from harness import Server, toml_table, until

# Nothing in the directory may come due or be forgotten while anyone still runs the test.
CENTURY = "36000d"
# A retry cannot wait that long, so it is due already when the record is made.
RETRY_SECONDS = 15
CONFIG = [
    toml_table("server", record_retention=CENTURY),
    toml_table("defaults.topic", retention="forever", dedup_window=CENTURY),
    toml_table("defaults.subscription", breaker_threshold=0, timeout="10m"),
    toml_table("topics.orders", partitions=3),
    toml_table("subscriptions.worker", topics=["orders"], max_attempts=2, retry_delay="0s"),
    toml_table("subscriptions.bounded", topics=["orders"], max_backlog=3, overflow="drop-oldest"),
]
ORPHAN = toml_table("subscriptions.orphan", topics=["orders"])
EVENTS = [
    {"data": {"order": 1}, "key": "acked", "idempotency_key": "first"},
    {"text": "dead: naïve ✓\r\n", "key": "dead", "attributes": {"origin": "till", "ce-type": "order"}},
    {"base64": "AP8A/w==", "key": "redriven", "content_type": "image/png"},
    {"data": [1.50, None], "key": "retried"},
    {"text": "behind the retry", "key": "retried"},
    {"text": "", "key": "acked out of order"},
    {"text": "delayed", "delay": CENTURY},
]
# These vary with the clock, or may gain fields in a later version.
STATUS_FIELDS = ("state", "mode", "topics", "ledger", "losses", "repairs")
SHOWN_ELSEWHERE = ("forebay.findings", "staged")
NOT_THE_STORE = ("forebay.lock", "forebay.ballast", "server-id", "*-journal")


def view(server: Server) -> dict[str, Any]:
    """All that the server shows of its store, consuming nothing."""
    topics, subscriptions = {}, {}
    for topic in server.ok("GET", "/v1/topics")["topics"]:
        route = f"/v1/topics/{topic['name']}/events"
        if topic["name"] not in SHOWN_ELSEWHERE:
            ids = [event["id"] for event in server.ok("GET", route)["events"]]
            topics[topic["name"]] = {field: topic[field] for field in ("partitions", "published", "events", "bytes")}
            topics[topic["name"]]["traces"] = [server.ok("GET", f"{route}/{id}?encoding=base64") for id in ids]
    for status in server.ok("GET", "/v1/subscriptions")["subscriptions"]:
        letters = server.ok("GET", f"/v1/subscriptions/{status['name']}/dead-letters?encoding=base64")["events"]
        subscriptions[status["name"]] = {field: status[field] for field in STATUS_FIELDS} | {"letters": letters}
    return {"topics": topics, "subscriptions": subscriptions, "audit": server.ok("GET", "/v1/audit")["entries"]}


def make(server: Server, destination: Path) -> None:
    _fill(server)
    shutil.copytree(server.folder / "forebay-data", destination, ignore=shutil.ignore_patterns(*NOT_THE_STORE))
    _record(server, destination)


def make_dump(server: Server, destination: Path) -> None:
    # Only PostgreSQL needs packages.
    from postgres_harness import new_database, program, sql

    with ExitStack() as stack:
        server.flags = ["--store", url := new_database(stack)]
        _fill(server)
        sql(url, """SELECT forebay.publish('staged', '{"n": 1}', key => 'k', attributes => '{"a": 1}')""")
        dump = program("pg_dump", "--no-owner", "--no-privileges", url)
        destination.mkdir(parents=True)
        # Without its comments, and the commands that only a newer psql has.
        (destination / "forebay.sql").write_text(re.sub(r"(?m)^(--( .*)?|\\(un)?restrict .*)\n+", "", dump))
        _record(server, destination)
        server.stop()


def start(server: Server, *config: str) -> None:
    """Returns once every subscription is attached."""

    def is_attached() -> bool:
        listed = server.http("GET", "/v1/subscriptions").json().get("subscriptions", [])
        return server.http("GET", "/readyz").status == 200 and all(each["state"] != "waiting" for each in listed)

    server.start(*config)
    until(is_attached, "every subscription to attach")


def _fill(server: Server) -> None:
    """In two runs of the server."""
    start(server, *CONFIG, ORPHAN)
    server.ok("PUT", "/v1/topics/audit", {"partitions": 2, "schema": {"required": ["who"]}})
    server.ok("PUT", "/v1/subscriptions/paused", {"topics": ["orders", "audit"], "filter": "key != 'dead'"})
    server.ok("POST", "/v1/subscriptions/paused/pause")
    for name, origin in (("routed", "till"), ("sleeping", "none")):
        keys = {"match": {"origin": origin}, "labels": {"plan": "paid"}, "retry_schedule": ["5s", "5m"]}
        server.ok("PUT", f"/v1/subscriptions/{name}", {"topics": ["orders"], "monitored": False} | keys)
    ids = server.ok("POST", "/v1/topics/orders/batch", {"events": EVENTS})["ids"]
    _work(server, "worker", redrive=ids[2])
    _leave_a_repair(server)
    server.stop()

    start(server, *CONFIG)
    server.ok("POST", "/v1/topics/audit/events", {"who": "Zoë"}, {"Idempotency-Key": "second"})
    server.ok("POST", "/v1/topics/orders/events", b"from a second run" + b"." * 9000)
    server.settles("paused", received=len(EVENTS) + 2)
    server.settles("bounded", received=len(EVENTS) + 1)
    server.stop()


def _record(server: Server, destination: Path) -> None:
    shutil.copy(server.folder / "forebay.toml", destination)
    time.sleep(RETRY_SECONDS)
    start(server)
    server.settles("orphan", received=len(EVENTS) + 1)
    (destination / "expected.json").write_text(json.dumps(view(server), sort_keys=True, indent=1) + "\n")


def _leave_a_repair(server: Server) -> None:
    """A replay that stays under way, since its subscription is paused."""
    route = "/v1/subscriptions/replaying"
    server.ok("PUT", route, {"topics": ["replayed"]})
    ids = server.ok("POST", "/v1/topics/replayed/batch", {"events": [{"data": n} for n in range(3)]})["ids"]
    server.settles("replaying", lag=len(ids))
    events = server.ok("POST", f"{route}/pull", {"wait": "3s"})["events"]
    server.ok("POST", f"{route}/ack", {"receipts": [event["receipt"] for event in events]})
    server.ok("POST", f"{route}/pause")
    assert server.ok("POST", f"{route}/replay", {"ids": ids, "rate": 1000})["repair"]["selected"] == len(ids)


def _work(server: Server, subscription: str, redrive: str) -> None:
    route = f"/v1/subscriptions/{subscription}"
    while events := server.ok("POST", f"{route}/pull", {"wait": "3s"})["events"]:
        for event in events:
            receipts = {"receipts": [event["receipt"]]}
            if event["key"].startswith("acked"):
                server.ok("POST", f"{route}/ack", receipts)
            else:
                delay = f"{RETRY_SECONDS}s" if event["key"] == "retried" else "0s"
                server.ok("POST", f"{route}/nack", receipts | {"reason": f"no: {event['key']}", "delay": delay})
    server.ok("POST", f"{route}/dead-letters/redrive", {"ids": [redrive]})
