"""CloudEvents and trace context pass through a publish and a push, as the official SDK writes and reads them."""

from datetime import UTC, datetime

import pytest
from cloudevents.core.bindings.http import HTTPMessage, from_http_event, to_binary_event, to_structured_event
from cloudevents.core.v1.event import CloudEvent

import forebay
from harness import toml_table, until

TRACE = {"traceparent": "00-0123456789abcdef0123456789abcdef-0123456789abcdef-01", "tracestate": "shop=1,edge=2"}
ATTRIBUTES = {
    "id": "order-1",
    "source": "/shop/eu?a=b",
    "type": "shop.order.placed",
    "specversion": "1.0",
    "subject": 'Füße "100%" 🦶',
    "time": datetime(2026, 1, 31, 9, tzinfo=UTC),
    "region": "eu",
}


def publish(server, message):
    server.ok("POST", "/v1/topics/orders/events", message.body, message.headers | TRACE)


@pytest.mark.parametrize("mode", [to_binary_event, to_structured_event])
@pytest.mark.parametrize(
    ("content_type", "data"), [("application/json", {"total": 12.5}), ("application/octet-stream", b"\x00\xff\xfe")]
)
def test_a_pushed_event_reads_as_the_one_published(server, target, mode, content_type, data):
    server.start(toml_table("subscriptions.s", topics=["orders"], target=target.url))
    attributes = ATTRIBUTES | {"datacontenttype": content_type}
    message = mode(CloudEvent(dict(attributes), data))
    publish(server, message)

    [push] = until(target.accepted, "the push")
    received = from_http_event(HTTPMessage(dict(push.headers), push.body))
    assert (received.get_attributes(), received.get_data()) == (attributes, data)
    assert push.body == message.body
    assert {name: push.headers[name] for name in TRACE} == TRACE


def test_a_filter_and_a_pull_see_the_attributes_of_binary_mode(server):
    server.start(toml_table("subscriptions.s", topics=["orders"], filter="attributes['ce-region'] == 'us'"))
    for region in ("eu", "us"):
        publish(server, to_binary_event(CloudEvent(ATTRIBUTES | {"region": region}, {"in": region})))

    [event] = forebay.Client(server.url).pull("s", wait=30)
    assert event.data == {"in": "us"}
    assert event.attributes.items() >= (TRACE | {"ce-type": "shop.order.placed"}).items()
    server.settles("s", filtered=1)
