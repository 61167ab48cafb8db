"""What the last release left in each broker is taken up whole. `scripts/upgrade` runs this, with FOREBAY_OLD_BIN."""

import os
import shutil
import uuid
from contextlib import closing
from pathlib import Path

import pika
import pytest
import redis

from harness import BINARY, Server, toml_table, until

OLD_BINARY = Path(os.environ["FOREBAY_OLD_BIN"]).resolve()
BROKERS = {"redis": "REDIS_URL", "rabbitmq": "AMQP_URL", "kafka": "KAFKA_URL"}
EVENT_FIELDS = ("id", "topic", "key", "published_at", "content_type", "attributes", "data")
LETTER_FIELDS = (*EVENT_FIELDS, "attempts", "error", "failed_at")


@pytest.fixture
def name():
    return f"upgrade-{uuid.uuid4().hex[:8]}"


def on(broker):
    # A stop would otherwise wait long for the events that are left leased.
    server = toml_table("server", shutdown_grace="1s")
    return (
        server + toml_table("backends.b", url=os.environ[BROKERS[broker]]) + toml_table("defaults.topic", backend="b")
    )


def subscription(name, topic, **keys):
    return toml_table(f"subscriptions.{name}", topics=[topic], order_by="none", timeout="5m", **keys)


def act(server, name, action, **body):
    return server.ok("POST", f"/v1/subscriptions/{name}/{action}", body)


def await_state(server, name, state):
    def is_there():
        status = server.http("GET", f"/v1/subscriptions/{name}").json()
        return status.get("state") == state and status["ledger"]["exact"]

    until(is_there, f"{name} to be {state}")


def publish(server, topic, numbers):
    """Returns their ids, by number."""
    events = [{"data": {"n": n}, "key": f"k{n % 4}", "attributes": {"tenant": str(n)}} for n in numbers]
    return dict(zip(numbers, server.ok("POST", f"/v1/topics/{topic}/batch", {"events": events})["ids"], strict=True))


def take(server, name, count):
    """Leases exactly this many events, and returns them by number."""
    events = []

    def has_all():
        events.extend(act(server, name, "pull", max=count - len(events), wait="1s")["events"])
        return len(events) == count

    until(has_all, lambda: f"{count} events of {name}; {len(events)} came")
    assert len({event["id"] for event in events}) == count
    return {event["data"]["n"]: event for event in events}


def settle(server, name, action, events, **body):
    receipts = [event["receipt"] for event in events]
    assert act(server, name, action, receipts=receipts, **body) == {"accepted": len(receipts), "stale": 0}


def fields(event, names):
    return {name: event.get(name) for name in names}


def letters(server, name):
    listed = server.ok("GET", f"/v1/subscriptions/{name}/dead-letters")["events"]
    return [fields(letter, LETTER_FIELDS) for letter in listed]


def ids_of(events):
    return {number: event["id"] for number, event in events.items()}


def upgrade(server, keeps_disk=True):
    assert server.stop() == 0
    if not keeps_disk:
        shutil.rmtree(server.folder / "forebay-data")
    server.binary = BINARY
    server.start()


@pytest.mark.parametrize("keeps_disk", [True, False], ids=["same-disk", "new-disk"])
@pytest.mark.parametrize("broker", BROKERS)
def test_backlog_ids_attempts_letters_pauses_and_ledger_are_kept(server, broker, name, keeps_disk):
    work, paused = f"{name}-work", f"{name}-paused"
    server.binary = OLD_BINARY
    server.start(
        on(broker), subscription(work, name, max_attempts=2, filter="data.n != 39"), subscription(paused, name)
    )
    for each in (work, paused):
        await_state(server, each, "active")
    act(server, paused, "pause")

    # 0-9 are acknowledged, 10-13 die, 14-15 wait for a retry, 16-19 are leased, and 20-39 are never pulled.
    ids = publish(server, name, range(20))
    first = take(server, work, 20)
    settle(server, work, "ack", [first[n] for n in range(10)])
    settle(server, work, "nack", [first[n] for n in range(10, 14)], delay="0s")
    settle(server, work, "nack", take(server, work, 4).values(), reason="no good")
    server.settles(work, dead=4)
    settle(server, work, "nack", [first[14], first[15]], delay="2s")
    assert act(server, work, "dead-letters/redrive", ids=[ids[10]])["redriven"] == 1
    ids |= publish(server, name, range(20, 40))
    ledger = {"received": 40, "acked": 10, "filtered": 1, "skipped": 0, "discarded": 0, "lost": 0, "dead": 3}
    server.settles(work, **ledger)
    server.settles(paused, received=40, lag=40)
    old_letters = letters(server, work)

    upgrade(server, keeps_disk)
    await_state(server, work, "active")
    await_state(server, paused, "paused")
    server.settles(work, **ledger, exact=True)
    server.settles(paused, received=40, lag=40, exact=True)
    assert letters(server, work) == old_letters
    if broker != "rabbitmq":
        for number in (0, 11, 30):
            assert server.ok("GET", f"/v1/topics/{name}/events/{ids[number]}")["data"] == {"n": number}

    backlog = take(server, work, 26)
    assert ids_of(backlog) == {n: ids[n] for n in (10, *range(14, 39))}
    assert {n: event["attempt"] for n, event in backlog.items() if event["attempt"] != 1} == {14: 2, 15: 2}
    for number in range(14, 20):
        assert fields(backlog[number], EVENT_FIELDS) == fields(first[number], EVENT_FIELDS)
    settle(server, work, "ack", backlog.values())
    assert act(server, work, "dead-letters/redrive")["redriven"] == 3
    ids |= publish(server, name, range(40, 45))
    rest = take(server, work, 8)
    assert ids_of(rest) == {n: ids[n] for n in (11, 12, 13, *range(40, 45))}
    settle(server, work, "ack", rest.values())
    server.settles(work, received=45, acked=44, filtered=1, exact=True)

    act(server, paused, "resume")
    everything = take(server, paused, 45)
    assert ids_of(everything) == ids
    settle(server, paused, "ack", everything.values())
    server.settles(paused, received=45, acked=45, exact=True)


@pytest.mark.parametrize("is_queue", [True, False], ids=["queue", "exchange"])
def test_rabbitmq_keeps_the_ids_and_attempts_of_messages_that_have_no_id(server, name, is_queue):
    server.binary = OLD_BINARY
    server.start(on("rabbitmq"), toml_table(f"topics.{name}", queue=is_queue), subscription(name, name))
    await_state(server, name, "active")
    with pika.BlockingConnection(pika.URLParameters(os.environ["AMQP_URL"])) as connection:
        channel = connection.channel()
        channel.confirm_delivery()
        for number in range(5):
            channel.basic_publish(*(("", name) if is_queue else (name, "")), f'{{"n": {number}}}'.encode())
    first = take(server, name, 5)
    settle(server, name, "nack", [first[2]], delay="2s")
    for _ in range(2):
        upgrade(server)
        again = take(server, name, 5)
        assert (ids_of(again), again[2]["attempt"]) == (ids_of(first), 2)


def test_redis_keeps_idempotency_keys_and_the_ids_of_other_producers_entries(server, name):
    def publish_once():
        answer = server.http("POST", f"/v1/topics/{name}/events", {"n": 0}, {"Idempotency-Key": "once"})
        return answer.status, answer.json()["id"]

    client = redis.Redis.from_url(os.environ["REDIS_URL"], decode_responses=True)
    server.binary = OLD_BINARY
    server.start(on("redis"), toml_table(f"topics.{name}", key_index=f"{name}:keys"), subscription(name, name))
    await_state(server, name, "active")
    status, first = publish_once()
    assert status == 201
    client.xadd(name, {"data": '{"n": 1}'})
    client.xadd(f"{name}:a", {"data": '{"n": 2}'})
    client.sadd(f"{name}:keys", "a")
    ids = ids_of(take(server, name, 3))

    upgrade(server)
    await_state(server, name, "active")
    assert publish_once() == (200, first)
    assert ids_of(take(server, name, 3)) == ids


def test_redis_ids_agree_while_both_releases_run(server, name, tmp_path_factory):
    config = on("redis"), subscription(name, name)
    server.binary = OLD_BINARY
    server.start(*config)
    await_state(server, name, "active")
    with closing(Server(tmp_path_factory.mktemp("new"))) as new:
        new.start(*config)
        ids = publish(new, name, range(5)) | publish(server, name, range(5, 10))
        assert ids_of(take(server, name, 10)) == ids
        assert server.stop() == 0
        await_state(new, name, "active")
        assert ids_of(take(new, name, 10)) == ids


def test_a_subscription_on_two_redis_databases_goes_on_beside_the_earlier_release(
    server, target, name, tmp_path_factory
):
    topics = [f"{name}-{database}" for database in (1, 2)]
    config = [toml_table(f"subscriptions.{name}", topics=topics, target=target.url)]
    for topic in topics:
        config += [toml_table(f"backends.{topic}", url=f"{os.environ['REDIS_URL']}/{topic[-1]}")]
        config += [toml_table(f"topics.{topic}", backend=topic)]
    server.binary = OLD_BINARY
    server.start(*config)
    await_state(server, name, "active")
    with closing(Server(tmp_path_factory.mktemp("new"))) as new:
        new.start(*config)
        for topic in topics:
            publish(new, topic, range(5))
        new.settles(name, received=10, acked=10, exact=True)
        # Draining makes the earlier release hand over.
        server.ok("POST", "/drainz")
        for topic in topics:
            publish(new, topic, range(5, 10))
        for each in (new, server):
            each.settles(name, received=20, acked=20, exact=True)
