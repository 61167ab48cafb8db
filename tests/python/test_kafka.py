"""What other programs do on Kafka, as an operator sees it."""

import os
import subprocess
import time
import uuid
from pathlib import Path

import pytest
from confluent_kafka import Producer
from confluent_kafka.admin import AdminClient, NewTopic
from playwright.sync_api import Page, expect

from console_harness import cell
from harness import PATIENCE, Server, Target, toml_table, until

DAY_MILLIS = 86_400_000


def client_options() -> dict[str, str]:
    url = os.environ.get("KAFKA_URL") or pytest.fail("KAFKA_URL is not set: run under scripts/with-brokers")
    return {"bootstrap.servers": url.removeprefix("kafka://")}


def new_topic(config: dict[str, str] | None = None) -> str:
    name, admin = f"t{uuid.uuid4().hex[:12]}", AdminClient(client_options())
    admin.create_topics([NewTopic(name, 1, config=config or {})])[name].result(PATIENCE)
    return name


def send(producer: Producer, topic: str, body: bytes, days_old: int = 0) -> None:
    producer.produce(topic, body, timestamp=int(time.time() * 1000) - days_old * DAY_MILLIS)
    assert producer.flush(PATIENCE) == 0


def subscribe(server: Server, name: str, **keys: object) -> None:
    login = {'"security.protocol"': "sasl_plaintext", '"sasl.username"': "least", '"sasl.password"': "forebay-secret"}
    server.start(
        toml_table("server", rate_window="2s"),
        toml_table("backends.b", url=os.environ["KAFKA_SASL_URL"], **login),
        toml_table("defaults.topic", backend="b"),
        toml_table(f"subscriptions.{name}", topics=[name], **keys),
    )
    until(lambda: server.status(name)["state"] == "active", "it to attach")


def finding(server: Server, code: str) -> dict[str, object] | None:
    return next((found for found in server.ok("GET", "/v1/findings")["findings"] if found["code"] == code), None)


def test_a_backfill_is_delivered_whatever_its_timestamps(server: Server, target: Target) -> None:
    name, producer = new_topic(), Producer(client_options())
    send(producer, name, b"past retention", days_old=30)
    subscribe(server, name, target=target.url, max_backlog_age="1h")
    for days_old in (30, 1, 0):
        send(producer, name, b"later", days_old)
    server.settles(name, acked=4, lost=0, received=4)


def test_retention_bytes_is_forecast(server: Server) -> None:
    name, producer = new_topic({"retention.bytes": "1000000", "retention.ms": "-1"}), Producer(client_options())
    subscribe(server, name)
    warning = until(lambda: send(producer, name, b"x" * 5000) or finding(server, "loss-imminent"), "the warning")
    assert "retention.bytes" in warning["what"]
    assert server.status(name)["seconds_until_loss"] > 0


def test_an_open_transaction_is_lag_and_a_finding(server: Server, target: Target) -> None:
    name = new_topic()
    producer = Producer(client_options() | {"transactional.id": name})
    subscribe(server, name, target=target.url)
    producer.init_transactions(PATIENCE)
    producer.begin_transaction()
    send(producer, name, b"held")
    until(lambda: finding(server, "transaction-open"), "the finding")
    server.settles(name, lag=1, exact=False)
    assert server.status(name)["lag_seconds"] > 1
    producer.commit_transaction(PATIENCE)
    server.settles(name, acked=1, received=1, exact=True)
    until(lambda: not finding(server, "transaction-open"), "the finding to clear")


def test_a_damaged_batch_is_the_cause_of_its_loss(server: Server, target: Target) -> None:
    name, producer = new_topic(), Producer(client_options())
    for body in (b"first", b"second", b"third"):
        send(producer, name, body)
    with next(Path(os.environ["KAFKA_DATA"], f"{name}-0").glob("*.log")).open("r+b") as log:
        log.seek(log.read().index(b"second"))
        log.write(b"S")
    subscribe(server, name, target=target.url, concurrency=1)
    server.settles(name, acked=2, lost=1, received=3)
    assert [push.body for push in target.pushes] == [b"first", b"third"]
    cause = until(lambda: (finding(server, "events-lost") or {}).get("caused_by"), "the loss to be explained")
    assert cause == {"code": "records-damaged", "subject": name}


def test_the_console_does_not_say_never_of_a_retention_that_is_hidden(server: Server, page: Page) -> None:
    name = new_topic()
    subprocess.run([os.environ["BROKER_CONTROL"], "deny", "least", "topic", name, "DescribeConfigs"], check=True)
    subscribe(server, name)
    page.goto("/")
    expect(cell(page, name, "Until loss")).to_have_text("unknown")
