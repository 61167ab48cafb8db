"""Forebay beside a real Protean application, on a real Redis."""

import json
import os
import re
import subprocess
import sys
import uuid
from collections import defaultdict
from contextlib import closing
from pathlib import Path

import pytest
import redis
from protean import Domain
from protean.server.subscription.config_resolver import ConfigResolver

from harness import PATIENCE, toml_table, until

ORDERS, STEPS = 4, 10
GROUP = "__main__.Billing"
DOMAIN = """
event_processing = "async"

[brokers.default]
provider = "redis"
URI = "${REDIS_URL}"

[server]
default_subscription_type = "stream"
health = { enabled = false }

[server.subscriptions.Billing]
profile = "fast"
messages_per_tick = 100
"""


class Shop:
    """protean_shop.py, under a name of its own."""

    def __init__(self, folder, redis_url):
        self.folder, self.process = folder, None
        self.name = f"shop{uuid.uuid4().hex[:8]}"
        self.topic = f"{self.name}::order"
        self.redis = redis.Redis.from_url(redis_url, decode_responses=True)
        (folder / "domain.toml").write_text(DOMAIN)

    def start(self, **env):
        command = [sys.executable, Path(__file__).with_name("protean_shop.py"), self.name, str(ORDERS), str(STEPS)]
        with (self.folder / "shop.log").open("wb") as log:
            self.process = subprocess.Popen(command, cwd=self.folder, env=os.environ | env, stdout=log)

    def close(self):
        if self.process:
            self.process.kill()
            self.process.wait()
        self.redis.close()

    def handled(self):
        found = re.findall(r"handled (\w+) (\d+)", (self.folder / "shop.log").read_text())
        return {(order, int(step)) for order, step in found}

    def streams(self):
        keys = self.redis.smembers(f"{self.topic}:__partitions__")
        return [f"{self.topic}:{key}" for key in keys] or [self.topic]

    def bodies(self):
        return [entry["data"].encode() for stream in self.streams() for _, entry in self.redis.xrange(stream)]

    def pending(self):
        groups = [group for stream in self.streams() for group in self.redis.xinfo_groups(stream)]
        return sum(group["pending"] for group in groups if group["name"] == GROUP)


@pytest.fixture
def shop(server, redis_url):
    server.flags = ["--protean", "domain.toml"]
    with closing(Shop(server.folder, redis_url)) as shop:
        yield shop


def step_of(body):
    payload = json.loads(body)["data"]
    return payload["order_id"], payload["step"]


def by_order(bodies):
    orders = defaultdict(list)
    for body in bodies:
        orders[step_of(body)[0]].append(body)
    return orders


@pytest.mark.brokers
def test_per_key_streams_are_delivered_in_order_for_each_key_through_retries(server, target, shop):
    def fail_each_third_step_once(push):
        return 500 if step_of(push.body)[1] % 3 == 0 and push.headers["Forebay-Attempt"] == "1" else 204

    target.respond = fail_each_third_step_once
    server.start(toml_table("subscriptions.Billing", topics=[shop.topic], target=target.url))
    shop.start(SEQUENTIAL="1")
    server.settles("Billing", acked=ORDERS * STEPS, dead=0, lag=0)

    assert len(shop.streams()) == ORDERS
    assert by_order(push.body for push in target.accepted()) == by_order(shop.bodies())
    assert all(push.headers["Forebay-Key"] == step_of(push.body)[0] for push in target.pushes)
    until(lambda: len(shop.handled()) == ORDERS * STEPS, "Protean's own handler to get every event too")


@pytest.mark.brokers
@pytest.mark.parametrize("sequential", ["0", "1"])
def test_a_group_is_taken_over_where_it_stands_with_its_stranded_entries(server, target, shop, sequential):
    shop.start(SEQUENTIAL=sequential, DIE_AT="7")
    assert shop.process.wait(PATIENCE) == 9
    assert shop.pending() > 0
    unhandled = [body for body in shop.bodies() if step_of(body) not in shop.handled()]

    keys = {"topics": [shop.topic], "target": target.url, "group": GROUP, "order_by": "data.data.order_id"}
    server.start(toml_table("subscriptions.Billing", **keys))
    until(lambda: set(unhandled) <= {push.body for push in target.accepted()}, "what Protean left")
    until(lambda: shop.pending() == 0, "nothing to be pending")

    # Protean may have died between handling a key's latest event and acknowledging it.
    delivered = [push.body for push in target.accepted()]
    assert len(delivered) - len(unhandled) <= (ORDERS - 1 if sequential == "1" else 0)
    assert by_order(body for body in delivered if body in unhandled) == by_order(unhandled)


@pytest.mark.brokers
def test_retention_maxlen_trims_the_applications_stream_but_never_what_is_unacknowledged(server, shop):
    (server.folder / "domain.toml").write_text(DOMAIN + "retention_maxlen = 50\n")
    entries = [shop.redis.xadd(shop.topic, {"data": json.dumps({"n": n})}) for n in range(1000)]
    server.start(toml_table("subscriptions.Billing", topics=[shop.topic]))
    # An earlier test's server was killed, and owns the name until its lease lapses.
    until(lambda: server.http("GET", "/v1/subscriptions/Billing").json().get("state") == "active", "ownership")

    receipts = {}
    while len(receipts) < len(entries):
        pulled = server.ok("POST", "/v1/subscriptions/Billing/pull", {"wait": "30s"})["events"]
        assert pulled
        receipts |= {event["data"]["n"]: event["receipt"] for event in pulled}
    server.ok("POST", "/v1/subscriptions/Billing/ack", {"receipts": [receipts[n] for n in receipts if n != 500]})

    until(lambda: shop.redis.xlen(shop.topic) <= 600, "the acknowledged start of the stream to be trimmed")
    assert shop.redis.xrange(shop.topic, entries[500], entries[500])


@pytest.mark.parametrize(
    "tables",
    [
        'default_subscription_profile = "batch"',
        'subscription_profile = "debug"\nmessages_per_tick = 7',
        'stream_subscription = { max_retries = 9, enable_dlq = false }\nsubscriptions.Billing.profile = "fast"',
        'profiles.mine = { retention_maxlen = 50 }\nsubscriptions.Billing = { profile = "Mine", max_retries = 4 }',
        'default_subscription_profile = "debug"\nsubscriptions.Billing.subscription_profile = "batch"',
    ],
)
def test_check_reports_the_values_that_protean_really_resolves(server, tables):
    (server.folder / "domain.toml").write_text(f'[server]\ndefault_subscription_type = "stream"\n{tables}\n')
    (server.folder / "forebay.toml").write_text(toml_table("subscriptions.Billing", topics=["t"]))
    shown = server.cli("check", "--protean", "domain.toml", check=True).stdout

    def reported(key):
        line = re.search(rf"^  {key} +(\S+).*?(?:\(Protean would use (.*)\))?$", shown, re.MULTILINE)
        return (line[2] or line[1]).strip('"')

    domain = Domain(name="shop", root_path=str(server.folder))
    handler = domain.event_handler(stream_category="t")(type("Billing", (), {}))
    theirs = ConfigResolver(domain).resolve(handler)
    assert [reported(key) for key in ("batch_size", "max_attempts", "retry_delay", "dead_letter", "history")] == [
        str(theirs.messages_per_tick),
        str(theirs.max_retries),
        f"{theirs.retry_delay_seconds:g}s",
        "dlq" if theirs.enable_dlq else "discard",
        str(theirs.retention_maxlen or "none"),
    ]
