"""Makes a small data directory with one of everything that the store keeps, and a record of what it must show."""

import json
import shutil
import time
from pathlib import Path
from typing import Any

from harness import Server, toml_table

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
STATUS_FIELDS = ("state", "mode", "topics", "ledger", "losses")


def view(server: Server) -> dict[str, Any]:
    """All that the server shows of its store, consuming nothing."""
    topics, subscriptions = {}, {}
    for topic in server.ok("GET", "/v1/topics")["topics"]:
        route = f"/v1/topics/{topic['name']}/events"
        if topic["name"] != "forebay.findings":
            ids = [event["id"] for event in server.ok("GET", route)["events"]]
            topics[topic["name"]] = {field: topic[field] for field in ("partitions", "published", "events", "bytes")}
            topics[topic["name"]]["traces"] = [server.ok("GET", f"{route}/{id}?encoding=base64") for id in ids]
    for status in server.ok("GET", "/v1/subscriptions")["subscriptions"]:
        letters = server.ok("GET", f"/v1/subscriptions/{status['name']}/dead-letters?encoding=base64")["events"]
        subscriptions[status["name"]] = {field: status[field] for field in STATUS_FIELDS} | {"letters": letters}
    return {"topics": topics, "subscriptions": subscriptions}


def make(server: Server, destination: Path) -> None:
    destination.mkdir(parents=True)
    server.start(*CONFIG, ORPHAN)
    server.ok("PUT", "/v1/topics/audit", {"partitions": 2, "schema": {"required": ["who"]}})
    server.ok("PUT", "/v1/subscriptions/paused", {"topics": ["orders", "audit"], "filter": "key != 'dead'"})
    server.ok("POST", "/v1/subscriptions/paused/pause")
    for name, origin in (("routed", "till"), ("sleeping", "none")):
        keys = {"match": {"origin": origin}, "labels": {"plan": "paid"}, "retry_schedule": ["5s", "5m"]}
        server.ok("PUT", f"/v1/subscriptions/{name}", {"topics": ["orders"], "monitored": False} | keys)
    ids = server.ok("POST", "/v1/topics/orders/batch", {"events": EVENTS})["ids"]
    _work(server, "worker", redrive=ids[2])
    server.stop()

    server.start(*CONFIG)
    server.ok("POST", "/v1/topics/audit/events", {"who": "Zoë"})
    server.ok("POST", "/v1/topics/orders/events", b"from a second run" + b"." * 9000)
    server.settles("paused", received=len(EVENTS) + 2)
    server.settles("bounded", received=len(EVENTS) + 1)
    server.stop()
    shutil.copy(server.folder / "forebay.toml", destination)
    for file in ("forebay.db", "history.db"):
        shutil.copy(server.folder / "forebay-data" / file, destination)

    time.sleep(RETRY_SECONDS)
    server.start().settles("orphan", received=len(EVENTS) + 1)
    (destination / "expected.json").write_text(json.dumps(view(server), sort_keys=True, indent=1) + "\n")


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
