"""The Python client keeps a subscription for each customer."""

from datetime import timedelta

import pytest

import forebay
from harness import toml_table, until

PLATFORM = toml_table(
    "tokens.platform", secret="platform", publish=["events"], consume=["ep-*"], manage=["ep-*"], subscribe=["events"]
)


@pytest.fixture
def client(server, tmp_path, monkeypatch):
    (tmp_path / "token").write_text("platform\r\n", encoding="utf-8-sig")
    monkeypatch.setenv("FOREBAY_TOKEN_FILE", str(tmp_path / "token"))
    with forebay.Client(server.start(PLATFORM, toml_table("subscriptions.billing", topics=["events"])).url) as client:
        yield client


def test_endpoints_are_listed_across_pages_steered_and_deleted(client, monkeypatch):
    monkeypatch.setattr("forebay._operations.PAGE_SIZE", 2)
    for n in range(5):
        client.subscribe(f"ep-{n}", "events", match={"customer": str(n)}, labels={"plan": ["free", "paid"][n % 2]})

    def names(**query):
        return [status["name"] for status in client.subscriptions(**query)]

    assert names() == [f"ep-{n}" for n in range(5)]
    assert names(label="plan:free", topic="events") == ["ep-0", "ep-2", "ep-4"]
    assert client.pause("ep-3")["state"] == "paused"
    assert names(state="paused") == names(search="-3") == ["ep-3"]
    assert client.resume("ep-3")["state"] == "active"
    client.delete_subscription("ep-3")
    assert names(label="plan:paid") == ["ep-1"]


def test_an_endpoint_is_tested_disabled_resumed_and_given_a_new_secret(client, target):
    old, schedule = forebay.new_signing_secret(), [timedelta(milliseconds=10), "1h"]
    client.subscribe("ep-1", "events", target=target.url, signing_secret=old, retry_schedule=schedule, disable_on=[410])
    assert client.status("ep-1")["settings"]["retry_schedule"] == ["10ms", "1h"]
    target.respond = lambda _: 410
    assert client.test_delivery("ep-1")["status"] == 410
    client.publish("events", {"n": 1})
    until(lambda: client.status("ep-1")["state"] == "disabled")
    target.respond = lambda _: 204
    new = client.rotate_secret("ep-1", timedelta(hours=1))
    client.resume("ep-1")
    [push] = until(target.accepted)
    for secret in (old, new):
        forebay.verify_signature(secret, push.body, push.headers)


def test_an_issued_token_reaches_its_own_subscription_alone(client, server):
    for name in ("ep-1", "ep-2"):
        client.subscribe(name, "events")
    with forebay.Client(server.url, token=client.issue_token(60, consume=["ep-1"])["secret"]) as customer:
        assert customer.status("ep-1")["name"] == "ep-1"
        with pytest.raises(forebay.ForebayError, match="does not have"):
            customer.status("ep-2")
    with pytest.raises(forebay.ForebayError, match="more than the token platform has"):
        client.issue_token("1h", consume=["*"])
