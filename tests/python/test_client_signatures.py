"""The Python client's check of signed pushes, against the server and the official library."""

import base64
from datetime import UTC, datetime, timedelta

import pytest
from standardwebhooks import Webhook

from forebay import Client, SignatureError, verify_signature
from harness import toml_table, until

SECRET, OTHER = ("whsec_" + base64.b64encode(byte * 32).decode() for byte in (b"a", b"b"))
BODY = '{"name": "é"}'


def signed(secret=SECRET, age=timedelta()):
    at = datetime.now(UTC) - age
    signature = Webhook(secret).sign("id-1", at, BODY)
    return {"Webhook-Id": "id-1", "Webhook-Timestamp": str(int(at.timestamp())), "Webhook-Signature": signature}


def test_the_servers_signature_passes_here_and_in_the_official_library(server, target):
    server.start(toml_table("subscriptions.s", topics=["t"], target=target.url, signing_secret=SECRET))
    Client(server.url).publish_batch("t", [{"name": "é"}, b"\xff\xfe"])
    until(lambda: len(target.accepted()) == 2, "both pushes")
    text, binary = sorted(target.pushes, key=lambda push: push.body)
    assert Webhook(SECRET).verify(text.body, dict(text.headers)) == {"name": "é"}
    for push in (text, binary):
        verify_signature(SECRET, push.body, push.headers)
        with pytest.raises(SignatureError):
            verify_signature(SECRET, push.body + b" ", push.headers)


def test_any_of_several_secrets_and_signatures_will_do():
    headers = signed()
    headers["Webhook-Signature"] = f"v2,x {signed(OTHER)['Webhook-Signature']} {headers['Webhook-Signature']}"
    verify_signature(SECRET.removeprefix("whsec_"), BODY.encode(), headers)
    verify_signature([OTHER, SECRET], BODY.encode(), signed())
    with pytest.raises(SignatureError):
        verify_signature([], BODY.encode(), signed())


@pytest.mark.parametrize(
    ("headers", "cause"),
    [
        (lambda: signed(OTHER), "does not match"),
        (lambda: signed() | {"Webhook-Id": "id-2"}, "does not match"),
        (lambda: signed() | {"Webhook-Signature": "v1,é"}, "does not match"),
        (lambda: signed(age=timedelta(minutes=6)), "within 300 seconds"),
        (lambda: signed(age=timedelta(minutes=-6)), "within 300 seconds"),
        (lambda: signed() | {"Webhook-Timestamp": "nan"}, "within 300 seconds"),
        (lambda: signed() | {"Webhook-Timestamp": "9" * 5000}, "within 300 seconds"),
        (dict, "webhook-id header is missing"),
    ],
)
def test_a_wrong_or_old_signature_is_refused_with_its_cause(headers, cause):
    with pytest.raises(SignatureError, match=cause):
        verify_signature(SECRET, BODY.encode(), headers())


def test_an_empty_secret_verifies_nothing():
    with pytest.raises(ValueError, match="empty"):
        verify_signature("", BODY.encode(), signed())
