"""OpenTelemetry spans. They go to a real collector, Rotel, which passes on to the test what it has accepted."""

import gzip
import os
import subprocess
from contextlib import closing
from pathlib import Path
from typing import NamedTuple

import pytest
import rotel
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest
from opentelemetry.proto.trace.v1.trace_pb2 import Span, Status

from harness import BINARY, HOST, Target, free_port, listens, toml_table, until

TRACE, PRODUCER = "0af7651916cd43dd8448eb211c80319c", "b7ad6b7169203331"
SAMPLED = f"00-{TRACE}-{PRODUCER}-01"
PULLED = toml_table("subscriptions.s", topics=["t"], retry_delay="0s")


class Seen(NamedTuple):
    span: Span
    attributes: dict
    resource: dict

    @property
    def traceparent(self):
        return f"00-{self.span.trace_id.hex()}-{self.span.span_id.hex()}-01"


def plain(attributes):
    return {it.key: getattr(it.value, it.value.WhichOneof("value")) for it in attributes}


def decode(push):
    return ExportTraceServiceRequest.FromString(
        gzip.decompress(push.body) if push.headers["Content-Encoding"] else push.body
    )


def spans(sink, name=None):
    seen = [
        Seen(span, plain(span.attributes), plain(resource.resource.attributes))
        for push in sink.pushes
        for resource in decode(push).resource_spans
        for scope in resource.scope_spans
        for span in scope.spans
        if name in (None, span.name)
    ]
    return sorted(seen, key=lambda it: it.span.start_time_unix_nano)


def arrived(sink, name, count):
    until(lambda: len(spans(sink, name)) >= count, f"{count} of {name}")
    assert len(spans(sink, name)) == count
    return spans(sink, name)


@pytest.fixture
def sink():
    with closing(Target()) as sink:
        sink.respond = lambda _push: 200
        yield sink


@pytest.fixture
def traced(server, sink, stack):
    """The server, set to export to the collector."""
    port = free_port()
    options = {
        "otlp-http-endpoint": f"{HOST}:{port}",
        "otlp-grpc-endpoint": f"{HOST}:{free_port()}",
        "otlp-exporter-endpoint": f"http://{HOST}:{sink.port}",
        "otlp-exporter-protocol": "http",
        "batch-timeout": "20ms",
    }
    command = [Path(rotel.__file__).with_name("rotel-agent"), "start", *(f"--{k}={v}" for k, v in options.items())]
    stack.callback(stack.enter_context(subprocess.Popen(command)).kill)
    until(lambda: listens(port), "the collector to listen")
    server.env = {"OTEL_EXPORTER_OTLP_ENDPOINT": f"http://{HOST}:{port}", "OTEL_BSP_SCHEDULE_DELAY": "20"}
    return server


def publish(server, **headers):
    return server.ok("POST", "/v1/topics/t/events", b"private", {"Forebay-Key": "private"} | headers)["id"]


def pull(server, **options):
    return server.ok("POST", "/v1/subscriptions/s/pull", {"wait": "30s"} | options)["events"]


def test_a_publish_its_wait_and_each_push_join_the_producers_trace(traced, sink, target):
    target.respond = lambda _push: 500 if len(target.pushes) == 1 else 204
    traced.start(toml_table("subscriptions.s", topics=["t"], target=target.url, retry_delay="0s"))
    id_ = publish(traced, traceparent=SAMPLED, tracestate="shop=1")
    failed, delivered = arrived(sink, "process t", 2)
    [send], [wait] = arrived(sink, "send t", 1), arrived(sink, "wait t", 1)
    for it in (send, wait, failed, delivered):
        assert (it.span.trace_id.hex(), it.span.parent_span_id.hex()) == (TRACE, PRODUCER)
        common = {"messaging.system": "forebay", "messaging.destination.name": "t", "messaging.message.id": id_}
        assert common.items() <= it.attributes.items() and it.resource["service.name"] == "forebay"
        assert b"private" not in it.span.SerializeToString()
    assert (send.span.kind, delivered.span.kind) == (Span.SPAN_KIND_PRODUCER, Span.SPAN_KIND_CONSUMER)
    assert wait.span.end_time_unix_nano <= failed.span.start_time_unix_nano
    assert (failed.span.status.code, delivered.span.status.code) == (Status.STATUS_CODE_ERROR, Status.STATUS_CODE_UNSET)
    outcome = ("forebay.attempt", "http.response.status_code", "error.type", "messaging.destination.subscription.name")
    assert [[it.attributes.get(key) for key in outcome] for it in (failed, delivered)] == [
        [1, 500, "status", "s"],
        [2, 204, None, "s"],
    ]
    pushed = [(push.headers["traceparent"], push.headers["tracestate"]) for push in target.pushes]
    assert pushed == [(failed.traceparent, "shop=1"), (delivered.traceparent, "shop=1")]
    assert traced.ok("GET", f"/v1/topics/t/events/{id_}")["attributes"]["traceparent"] == SAMPLED


def test_each_way_that_a_pulled_try_ends_ends_its_span(traced, sink):
    publish(traced.start(PULLED))
    events = pull(traced, lease="50ms")
    for action in ("nack", "release", "ack"):
        events += pull(traced)
        traced.ok("POST", f"/v1/subscriptions/s/{action}", {"receipts": [events[-1]["receipt"]]})
    tries, [send] = arrived(sink, "process t", 4), arrived(sink, "send t", 1)
    ends = [(it.attributes.get("error.type"), it.attributes.get("forebay.then")) for it in tries]
    assert ends == [("lease", "retry"), ("nack", "retry"), (None, "abandoned"), (None, None)]
    # The producer had no trace, so the publish began one.
    assert {it.span.parent_span_id for it in tries} == {send.span.span_id}
    assert [event["attributes"]["traceparent"] for event in events] == [it.traceparent for it in tries]


def test_a_handlers_tries_have_spans(traced, sink, stack):
    """The demo's consumers are handlers, and its producer calls the library."""
    demo = [BINARY, "demo", "--listen", f"{HOST}:0"]
    stack.callback(stack.enter_context(subprocess.Popen(demo, env=os.environ | traced.env)).terminate)

    def failures():
        seen = spans(sink)
        sends = {it.span.span_id for it in seen if it.span.kind == Span.SPAN_KIND_PRODUCER}
        return [it for it in seen if it.attributes.get("error.type") == "handler" and it.span.parent_span_id in sends]

    assert until(failures, "a handler's failure")[0].span.kind == Span.SPAN_KIND_CONSUMER


def test_a_batch_is_one_span_and_tracing_gets_no_event_refused(traced, sink):
    traced.start(PULLED)
    full = {"data": 1, "attributes": {f"a{n}": "" for n in range(64)}}
    traced.ok("POST", "/v1/topics/t/batch", {"events": [{"data": 1}, {"data": 2}]}, {"traceparent": SAMPLED})
    traced.ok("POST", "/v1/topics/t/batch", {"events": [full, {"data": 2, "attributes": {"traceparent": SAMPLED}}]})
    assert traced.http("POST", "/v1/topics/t/events", b"", {"Forebay-Delay": "99d"}).status == 422
    joined, linked, refused = arrived(sink, "send t", 3)
    assert (joined.span.trace_id.hex(), joined.attributes["messaging.batch.message_count"]) == (TRACE, 2)
    assert [link.span_id.hex() for link in linked.span.links] == [PRODUCER]
    assert refused.attributes["error.type"] == "refused"


def test_the_standard_variables_hold_and_a_stop_sends_the_last_spans(server, sink):
    server.env = {
        "OTEL_EXPORTER_OTLP_TRACES_ENDPOINT": sink.url,
        "OTEL_EXPORTER_OTLP_HEADERS": "x-api-key=hush",
        "OTEL_EXPORTER_OTLP_COMPRESSION": "gzip",
        "OTEL_SERVICE_NAME": "events",
        "OTEL_RESOURCE_ATTRIBUTES": "deployment.environment.name=test",
        "OTEL_TRACES_SAMPLER": "parentbased_always_off",
        "OTEL_BSP_SCHEDULE_DELAY": "3600000",
    }
    server.flags = ["--log-level", "trace"]
    server.start()
    for headers in ({}, {"traceparent": SAMPLED[:-1] + "0"}, {"traceparent": "nonsense"}, {"traceparent": SAMPLED}):
        publish(server, **headers)
    assert server.stop() == 0
    [push], [send] = sink.pushes, spans(sink)
    assert (push.headers["x-api-key"], push.headers["Content-Encoding"]) == ("hush", "gzip")
    assert {"service.name": "events", "deployment.environment.name": "test"}.items() <= send.resource.items()
    assert "hush" not in server.log()


@pytest.mark.parametrize(
    ("variables", "warns"),
    [
        ({"OTEL_EXPORTER_OTLP_ENDPOINT": ""}, False),
        ({"OTEL_SDK_DISABLED": "true"}, False),
        ({"OTEL_TRACES_EXPORTER": "none"}, False),
        ({"OTEL_EXPORTER_OTLP_PROTOCOL": "grpc"}, True),
        ({"OTEL_EXPORTER_OTLP_ENDPOINT": "no URL"}, True),
        ({"OTEL_BSP_MAX_QUEUE_SIZE": str(2**64 - 1)}, True),
    ],
)
def test_while_spans_are_off_nothing_is_sent_or_added(server, sink, variables, warns):
    server.env = {"OTEL_EXPORTER_OTLP_ENDPOINT": sink.url} | variables
    publish(server.start(PULLED))
    assert pull(server, lease="1ms")[0]["attributes"] == {}
    assert (server.stop(), sink.pushes, "no spans are exported" in server.log()) == (0, [], warns)


def test_a_collector_that_is_down_holds_nothing_up(server):
    server.env = {"OTEL_EXPORTER_OTLP_ENDPOINT": f"http://{HOST}:{free_port()}", "OTEL_BSP_SCHEDULE_DELAY": "20"}
    publish(server.start(PULLED))
    assert len(pull(server, lease="1ms")) == 1
    until(lambda: "ExportError" in server.log(), "the failure in the log")
    assert server.stop() == 0
