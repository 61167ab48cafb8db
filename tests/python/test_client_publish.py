"""The Python client as a producer."""

import os
import threading
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime, timedelta

import pytest
import trustme

from forebay import Client, ForebayError, NewEvent
from harness import toml_table, until

SUBSCRIPTION = toml_table("subscriptions.s", topics=["t"], order_by="none")


def published(server):
    return server.ok("GET", "/v1/topics/t")["published"]


@pytest.mark.parametrize(
    ("data", "body", "content_type"),
    [
        ({"é": [1, None]}, '{"é":[1,null]}'.encode(), "application/json"),
        (None, b"null", "application/json"),
        ("héllo\r\n", "héllo\r\n".encode(), "text/plain; charset=utf-8"),
        (b' {"a": 1.0}\n', b' {"a": 1.0}\n', "application/octet-stream"),
        (b"\xff\x00", b"\xff\x00", "application/octet-stream"),
        (b"", b"", "application/octet-stream"),
    ],
)
def test_a_body_comes_back_byte_for_byte(server, data, body, content_type):
    client = Client(server.start(SUBSCRIPTION).url)
    id_ = client.publish("t", data)
    [event] = client.pull("s", wait=30)
    assert (event.id, event.body, event.content_type) == (id_, body, content_type)


def test_every_option_reaches_the_consumer(server):
    client = Client(server.start(SUBSCRIPTION).url)
    client.publish("t", "later", delay=timedelta(hours=1))
    client.publish("t", "a,b", key="ké\ny", content_type="text/csv", attributes={"Region": "eü"})
    [event] = client.pull("s", wait=30)
    assert (event.topic, event.key, event.attempt, event.text) == ("t", "ké\ny", 1, "a,b")
    assert (event.content_type, event.attributes) == ("text/csv", {"region": "eü"})
    assert abs(datetime.now(UTC) - event.published_at) < timedelta(minutes=5)
    assert client.ack("s", [event.receipt, "not-a-receipt"]) == (1, 1)
    server.settles("s", acked=1, delayed=1)


def test_a_lone_receipt_is_not_taken_for_a_list_of_letters(server):
    client = Client(server.start().url)
    client.subscribe("s", "t")
    for call in (lambda: client.pull("s", ack="receipt"), lambda: client.ack("s", "receipt")):
        with pytest.raises(TypeError, match="list of receipts"):
            call()


def test_a_batch_keeps_its_order_and_a_repeated_key_gets_the_first_id(server):
    client = Client(server.start(SUBSCRIPTION).url)
    first = client.publish("t", 0, idempotency_key="once")
    ids = client.publish_batch("t", [1, NewEvent(9, idempotency_key="once"), 1, NewEvent(2, key="k")])
    assert ids[1] == first
    server.settles("s", received=4)
    assert [event["data"] for event in server.ok("GET", "/v1/topics/t/events")["events"]] == [0, 1, 1, 2]
    assert client.publish_batch("t", []) == []


def test_a_lost_answer_is_retried_and_stores_nothing_twice(server, relay):
    server.start()
    relay.answers_to_lose = 2
    assert len(set(Client(relay.url).publish_batch("t", [1, 2, 3]))) == 3
    assert (relay.sent.count(b"POST "), published(server)) == (3, 3)


def test_without_retries_a_lost_answer_is_reported_as_unknown(server, relay):
    server.start()
    relay.answers_to_lose = 1
    with pytest.raises(ForebayError) as raised:
        Client(relay.url, retry_for=0).publish("t", 1)
    assert (raised.value.outcome_unknown, raised.value.status, published(server)) == (True, None, 1)


@pytest.mark.brokers
def test_where_keys_are_refused_none_is_sent_and_an_unknown_outcome_is_not_retried(server, relay, amqp_url):
    topic = f"python-{os.urandom(6).hex()}"
    server.start(
        toml_table("backends.r", url=amqp_url),
        toml_table(f"topics.{topic}", backend="r"),
        toml_table(f"subscriptions.{topic}-s", topics=[topic]),
    )
    until(lambda: server.status(f"{topic}-s")["state"] == "active", "the queue")
    client = Client(relay.url)
    client.publish(topic, 1)
    relay.answers_to_lose = 1
    with pytest.raises(ForebayError) as raised:
        client.publish(topic, 2)
    assert raised.value.outcome_unknown
    with pytest.raises(ForebayError, match="idempotency"):
        client.publish(topic, 3, idempotency_key="mine")
    server.settles(f"{topic}-s", received=2)


def test_a_schema_error_about_idempotency_does_not_turn_the_keys_off(server, relay):
    server.start().ok("PUT", "/v1/topics/t", {"schema": {"required": ["idempotency"]}})
    client = Client(relay.url)
    with pytest.raises(ForebayError) as raised:
        client.publish("t", {})
    assert (raised.value.status, raised.value.outcome_unknown) == (422, False)
    relay.answers_to_lose = 1
    client.publish("t", {"idempotency": True})
    assert published(server) == 1


def test_a_publish_waits_for_a_server_that_starts_later_or_restarts(server):
    client = Client(server.url, retry_for=60)
    with ThreadPoolExecutor() as pool:
        early = pool.submit(client.publish, "t", 1)
        server.start()
        early.result()
    server.kill()
    server.start()
    client.publish("t", 2)
    assert published(server) == 2


def test_no_server_is_an_error_whose_outcome_is_known(server):
    with pytest.raises(ForebayError, match=f"cannot connect to {server.url}") as raised:
        Client(server.url, retry_for=0.2).publish("t", 1)
    assert not raised.value.outcome_unknown


def test_a_blocked_publish_honours_retry_after(server, relay):
    server.start(toml_table("server", publish_timeout="10ms"), SUBSCRIPTION + "max_backlog = 1")
    direct = Client(server.url, retry_for=0.5)
    direct.publish("t", 1)
    with pytest.raises(ForebayError) as raised:
        Client(relay.url, retry_for=0.5).publish("t", 2)
    assert (raised.value.status, relay.sent.count(b"POST ")) == (429, 1)
    assert raised.value.retry_after >= 1

    blocked = threading.Thread(target=Client(relay.url, retry_for=60).publish, args=("t", 2))
    blocked.start()
    until(lambda: relay.sent.count(b"POST ") >= 3, "a second try")
    direct.ack("s", [event.receipt for event in direct.pull("s", wait=30)])
    blocked.join()
    assert published(server) == 2


def test_an_oversized_event_gets_the_servers_reason(server):
    client = Client(server.start().url)
    with pytest.raises(ForebayError, match="max_event_size") as raised:
        client.publish("t", b"x" * 2_000_000)
    assert raised.value.status == 413


def test_the_token_and_the_url_may_come_from_the_environment(server, monkeypatch):
    server.start(toml_table("tokens.shop", secret="shop-secret-0123456789", publish=["t"]))
    monkeypatch.setenv("FOREBAY_URL", server.url)
    with pytest.raises(ForebayError) as raised:
        Client().publish("t", 1)
    assert raised.value.status == 401
    monkeypatch.setenv("FOREBAY_TOKEN", "shop-secret-0123456789\n")
    assert Client().publish("t", 1)


def test_https_needs_a_trusted_authority(server):
    authority = trustme.CA()
    authority.cert_pem.write_to_path(server.folder / "ca.pem")
    certificate = authority.issue_cert("127.0.0.1")
    certificate.cert_chain_pems[0].write_to_path(server.folder / "cert.pem")
    certificate.private_key_pem.write_to_path(server.folder / "key.pem")
    server.start(toml_table("server", tls_cert="cert.pem", tls_key="key.pem"))
    url = server.url.replace("http:", "https:")

    with pytest.raises(ForebayError, match="certificate") as raised:
        Client(url).publish("t", 1)
    assert not raised.value.transient
    client = Client(url, ca_file=server.folder / "ca.pem")
    assert client.publish("t", 1) != client.publish("t", 2)
    assert "--ca-file" in server.cli("topics", "list", "--url", url).stderr
    assert server.cli("wait", "t", "--url", url, "--ca-file", "ca.pem").returncode == 0


@pytest.mark.parametrize("options", [{"url": "localhost:4710"}, {"url": "http://a:secret@b"}, {"token": "secret\nx"}])
def test_a_wrong_url_or_token_is_refused_without_being_repeated(options):
    with pytest.raises(ValueError) as raised:
        Client(**options)
    assert "secret" not in str(raised.value)
