"""Webhooks coming in, signed by each provider's own library."""

import base64
import hmac
import json
import re
import subprocess
import time
import uuid
from datetime import UTC, datetime

import pytest
import stripe
from playwright.sync_api import expect
from standardwebhooks import Webhook

import forebay
from console_harness import region
from harness import HOST, PATIENCE, ROOT, Server, free_port, toml_table, until

SECRET, OTHER = ("whsec_" + base64.b64encode(word * 6).decode() for word in (b"hush", b"else"))
# Spacing, escapes and letters that a parser would not give back as they came.
BODY = '{"id": "evt_1",\r\n  "type": "invoice.paid", "data": {"object": {"id": 17, "name": "Zo\\u00eb é 🚀"}}}'
OCTOKIT = 'console.log(await (await import("@octokit/webhooks-methods")).sign(...process.argv.slice(1)))'


def by_stripe(body, secret=SECRET, age=0):
    return {"Stripe-Signature": stripe.WebhookSignature.generate_signature_header(body, secret, int(time.time()) - age)}


def by_github(body, secret=SECRET):
    command = ["node", "--input-type=module", "--eval", OCTOKIT, secret, body]
    signature = subprocess.check_output(command, cwd=ROOT / "clients/typescript", text=True, timeout=PATIENCE)
    return {"X-Hub-Signature-256": signature.strip(), "X-GitHub-Event": "invoice.paid", "X-GitHub-Delivery": "d-1"}


def by_standard(body, secret=SECRET, age=0, id_="msg_1"):
    at = int(time.time()) - age
    signature = Webhook(secret).sign(id_, datetime.fromtimestamp(at, UTC), body)
    return {"webhook-id": id_, "webhook-timestamp": str(at), "webhook-signature": signature}


SIGNERS = {"stripe": by_stripe, "github": by_github, "standard-webhooks": by_standard}
SUBSCRIPTION = toml_table("subscriptions.s", topics=["t"])


def source(verify, name="in", **keys):
    return toml_table(f"sources.{name}", **{"topic": "t", "verify": verify, "secrets": [SECRET]} | keys)


def send(server, body, headers, name="in"):
    body = body.encode() if isinstance(body, str) else body
    return server.http("POST", f"/in/{name}", body, {"Content-Type": "application/json"} | headers)


def stored(server):
    events = server.ok("POST", "/v1/subscriptions/s/pull", {"encoding": "base64"})["events"]
    return [event | {"body": base64.b64decode(event["base64"])} for event in events]


@pytest.mark.parametrize("provider", SIGNERS)
def test_a_providers_webhook_is_stored_once_and_byte_for_byte(server, provider):
    sign = SIGNERS[provider]
    server.start(source(provider), SUBSCRIPTION)
    headers = sign(BODY)
    forged = [(BODY, {}), (BODY, sign(BODY, OTHER)), (BODY + " ", headers), (json.dumps(json.loads(BODY)), headers)]
    assert [send(server, *webhook).status for webhook in forged] == [401] * 4
    first = send(server, BODY, headers)
    server.kill()
    repeat = send(server.start(), BODY, headers)
    assert (first.status, repeat.status, repeat.json()) == (200, 200, {"id": first.json()["id"], "duplicate": True})
    [event] = stored(server)
    assert (event["body"], event["content_type"]) == (BODY.encode(), "application/json")
    assert event["attributes"] == {"type": "invoice.paid"}


@pytest.mark.parametrize("provider", ["stripe", "standard-webhooks"])
def test_a_signed_time_must_be_within_the_tolerance_either_way(server, provider):
    sign = SIGNERS[provider]
    server.start(source(provider), source(provider, "lenient", tolerance="2h"), SUBSCRIPTION)
    for age in (400, -400):
        refusal = send(server, BODY, sign(BODY, age=age))
        assert refusal.status == 401 and "tolerance is 5m" in refusal.json()["detail"]
    assert stored(server) == []
    assert send(server, BODY, sign(BODY, age=200)).status == 200
    assert send(server, BODY, sign(BODY, age=3600), "lenient").status == 200
    # Each source has its own ids.
    assert len(stored(server)) == 2


def test_one_good_signature_among_several_is_enough(server):
    server.start(source("stripe"), source("standard-webhooks", "standard"))
    time_, good = by_stripe(BODY)["Stripe-Signature"].split(",")
    assert send(server, BODY, {"Stripe-Signature": f"{time_},v1={'0' * 64},{good},v0=x"}).status == 200
    assert send(server, BODY, {"Stripe-Signature": f"{time_},{good.replace('v1', 'v0')}"}).status == 401
    headers = by_standard(BODY)
    several = f"v1a,AAAA v1,AAAA {headers['webhook-signature']}"
    assert send(server, BODY, headers | {"webhook-signature": several}, "standard").status == 200
    assert send(server, BODY, headers | {"webhook-id": "msg_2"}, "standard").status == 401


@pytest.mark.parametrize(
    ("keys", "written"),
    [
        ({}, bytes.hex),
        ({"algorithm": "sha1", "prefix": "sha1="}, lambda digest: f"sha1={digest.hex().upper()}"),
        ({"algorithm": "sha512", "encoding": "base64"}, lambda digest: base64.b64encode(digest).decode()),
    ],
)
def test_plain_hmac_takes_any_bytes(server, keys, written):
    server.start(source("hmac", header="X-Signature", **keys), SUBSCRIPTION)
    body = b"\xff\x00 not JSON"
    digest = hmac.digest(SECRET.encode(), body, keys.get("algorithm", "sha256"))
    for wrong in ("", written(digest[:-1]), written(digest[::-1]), "x" + written(digest)):
        assert send(server, body, {"X-Signature": wrong}).status == 401
    assert [send(server, body, {"X-Signature": written(digest)}).status for _ in range(2)] == [200, 200]
    assert [(event["body"], event["attributes"]) for event in stored(server)] == [(body, {})] * 2


def test_expressions_give_the_key_and_attributes_and_one_that_fails_loses_no_webhook(server):
    attributes = """attributes = { Shop = 'headers["X-Shop"]', type = "none", big = "data.id.size() > 9" }"""
    keys = {"key": "data.data.object.id", "idempotency_key": "data.id + '/' + data.type"}
    server.start(source("stripe", **keys) + attributes, SUBSCRIPTION)
    large = json.dumps({"id": "evt_1", "type": "other", "padding": "x" * 500_000})
    assert send(server, BODY, by_stripe(BODY) | {"X-Shop": "eu"}).status == 200
    assert send(server, large, by_stripe(large)).status == 200
    seen = [(event["key"], event["attributes"]) for event in stored(server)]
    assert seen == [("17", {"shop": "eu", "big": "false"}), (None, {"big": "false"})]
    assert "stored without its key: No such key: data" in server.log()


def test_refusals_store_nothing_and_raise_a_finding_on_the_topic(server):
    server.start(toml_table("server", max_event_size="1KiB", rate_window="5s"), source("stripe"), SUBSCRIPTION)

    def finding_after(body, headers, status, words):
        def is_raised():
            assert send(server, body, headers).status == status
            findings = server.ok("GET", "/v1/findings")["findings"]
            return any(
                (it["code"], it["subject"]) == ("publishes-refused", "t") and words in it["why"] for it in findings
            )

        until(is_raised, words)

    finding_after(BODY, by_stripe(BODY, OTHER), 401, "fail their source's verification")
    finding_after("x" * 2000, by_stripe("x" * 2000), 413, "max_event_size")
    assert send(server, BODY, by_stripe(BODY) | {"Content-Encoding": "gzip"}).status == 415
    unknown = send(server, BODY, by_stripe(BODY), "im")
    assert (unknown.status, unknown.json()["detail"]) == (404, "there is no such source")
    assert server.ok("GET", "/v1/topics/t")["published"] == 0


def test_what_came_in_is_counted_in_the_command_the_metrics_and_the_console(server, page):
    server.start(toml_table("server", max_event_size="1KiB"), source("stripe", key="data.data.object.id"))
    for body in (BODY, BODY, BODY, '{"id": "evt_2"}', "x" * 2000):
        send(server, body, by_stripe(body))
    for _ in range(2):
        send(server, BODY, {})
    assert re.search(r"/in/in +t +2 +1 +2 +3 +20", server.cli("sources").stdout)
    assert forebay.Client(server.url).sources()[0]["settings"]["secrets"] == ["***"]
    metrics = server.http("GET", "/metrics").body.decode()
    assert 'forebay_source_webhooks_total{source="in",outcome="refused"} 3' in metrics
    assert 'forebay_source_incomplete_total{source="in"} 1' in metrics
    page.goto("/#/topics/t")
    expect(region(page, "Sources").get_by_role("cell")).to_contain_text(["/in/in", "stripe", "2", "1", "2", "3", "ago"])


def test_sources_listen_serves_sources_alone_under_any_name_and_without_a_token(server):
    public = Server(server.folder)
    listen = toml_table("server", sources_listen=f"{HOST}:{public.port}")
    server.start(listen, source("stripe"), SUBSCRIPTION)
    assert send(public, BODY, by_stripe(BODY) | {"Host": "hooks.shop.test"}).status == 200
    for path in ("/", "/v1/topics", "/v1/sources", "/metrics", "/livez", "/openapi.json"):
        assert public.http("GET", path).status == 404
    assert public.http("POST", "/v1/topics/t/events", b"x").status == 404
    server.stop()
    server.start(listen, source("stripe"), toml_table("tokens.a", secret=uuid.uuid4().hex, admin=True))
    assert [send(port, BODY, by_stripe(BODY)).status for port in (public, server)] == [200, 200]


def test_a_reload_adds_a_source_rotates_its_secret_and_removes_it(server):
    server.flags = ["--log-level", "trace"]
    server.start(SUBSCRIPTION)

    def statuses():
        return [send(server, BODY, by_stripe(BODY, secret)).status for secret in (SECRET, OTHER)]

    assert server.reload(source("stripe")) and statuses() == [200, 401]
    assert not server.reload(source("stripe", secrets=[OTHER], key="data.")) and statuses() == [200, 401]
    assert server.reload(source("stripe", secrets=[SECRET, OTHER])) and statuses() == [200, 200]
    shown = [server.cli(*command).stdout for command in (["check"], ["check", "--json"], ["convert"], ["audit"])]
    assert json.loads(shown[1])["sources"]["in"]["secrets"] == ["***", "***"]
    assert not any(secret[6:] in text for text in [*shown, server.log()] for secret in (SECRET, OTHER))
    assert server.reload(SUBSCRIPTION) and statuses() == [404, 404]


KAFKA = toml_table("backends.k", url=f"kafka://{HOST}:{free_port()}") + toml_table("topics.t", backend="k")
WRONG = [
    (source("strype"), 'verify: unknown value "strype"; did you mean "stripe"?'),
    (source("stripe", secrets=[]), "secrets: expected 1 to 8"),
    (source("stripe", secrets=[" "]), "secrets: expected 1 to 4096 bytes"),
    (source("stripe", secrets=["***"]), "secrets: "),
    (source("standard-webhooks", secrets=["whsec_hush!"]), "secrets: expected"),
    (source("stripe", secret="hush"), 'secret: unknown key "secret"; did you mean "secrets"?'),
    (toml_table("sources.in", topic="t", secrets=["hush"]), "verify: a source needs"),
    (source("stripe", topic="a b"), "topic: "),
    (source("hmac"), "header: "),
    (source("hmac", header="X Signature"), "header: "),
    (source("hmac", header="X", algorithm="md5"), "algorithm: "),
    (source("github", tolerance="1m"), 'tolerance: has no meaning with verify = "github"'),
    (source("stripe", prefix="v1="), "prefix: has no meaning"),
    (source("stripe", key="attributes.a"), 'key: at line 1, column 1 of the expression: unknown variable "attributes"'),
    (source("stripe") + 'attributes = { type = "data." }', "attributes: type: at line 1"),
    (source("stripe") + toml_table("server", create_topics="declared"), "topic: create_topics is"),
    (source("stripe", idempotency_key="data.id") + KAFKA, "idempotency_key: "),
]


@pytest.mark.parametrize(("config", "words"), WRONG, ids=[words for _, words in WRONG])
def test_a_wrong_setting_is_refused_with_its_line_and_field(server, config, words):
    (server.folder / "forebay.toml").write_text(config)
    done = server.cli("check")
    assert done.returncode == 2 and f"sources.in.{words}" in done.stderr and "forebay.toml:" in done.stderr
    assert "hush" not in done.stderr and SECRET not in done.stderr


@pytest.mark.brokers
def test_on_a_back_end_without_idempotency_keys_the_default_gives_way_with_a_warning(server, amqp_url):
    topic = uuid.uuid4().hex
    tables = [toml_table("backends.b", url=amqp_url), toml_table(f"topics.{topic}", backend="b")]
    server.start(*tables, source("stripe", topic=topic), toml_table(f"subscriptions.{topic}", topics=[topic]))
    assert "a repeat is stored again" in server.log()
    until(lambda: server.status(topic)["state"] == "active", "the subscription to attach")
    assert [send(server, BODY, by_stripe(BODY)).status for _ in range(2)] == [200, 200]
    server.settles(topic, received=2)
