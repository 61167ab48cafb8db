"""Input at and past each limit, under a cap on memory and time, and input that nobody thought of."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

from faults import fuzz
from faults.soak import memory_kib
from harness import toml_table, until

MIB = 2**20
MEMORY_MAX_KIB = 600 * 1024
EVENTS, BATCH, SUBSCRIPTION = "/v1/topics/t/events", "/v1/topics/t/batch", "/v1/subscriptions/s"


@pytest.fixture
def capped(server):
    """The kernel stops a runaway. The harness allows each request a minute. Nothing can be made to push."""
    server.wrapper = ["prlimit", f"--data={8192 * MIB}"]
    yield server.start(toml_table("server", allowed_targets=[]), toml_table("subscriptions.s", topics=["t"]))
    assert memory_kib(server, "VmHWM") < MEMORY_MAX_KIB
    assert server.http("GET", "/readyz").status == 200
    assert "panicked" not in server.log()


def nested(depth, opening="[", closing="]", core="1"):
    return opening * depth + core + closing * depth


def padded(body, size):
    return json.dumps(body).encode().ljust(size)


def batch_of(data):
    return f'{{"events": [{{"data": {data}}}]}}'.encode()


def subscription(**keys):
    return "PUT", "/v1/subscriptions/other", {"topics": ["other"]} | keys


def topic(schema):
    return "PUT", "/v1/topics/other", {"schema": schema}


def chain(length, link):
    """A schema whose every definition is `link` of a reference to the next."""
    definitions = {str(number): link({"$ref": f"#/$defs/{number + 1}"}) for number in range(length)}
    return {"$ref": "#/$defs/0", "$defs": definitions | {str(length): {"type": "integer"}}}


# A request of a given size, the greatest size, and the status past it.
LIMITS = {
    "subscription name": (lambda size: ("PUT", "/v1/subscriptions/" + "n" * size, {"topics": ["t"]}), 200, 400),
    "event": (lambda size: ("POST", EVENTS, b"x" * size), MIB, 413),
    "key": (lambda size: ("POST", BATCH, {"events": [{"data": 1, "key": "é" * size}]}), 512, 413),
    "batch events": (lambda size: ("POST", BATCH, {"events": [{"data": 1}] * size}), 10_000, 413),
    "batch bytes": (lambda size: ("POST", BATCH, padded({"events": [{"text": "x" * MIB}] * 63}, size)), 64 * MIB, 413),
    "other body": (lambda size: ("POST", f"{SUBSCRIPTION}/pull", padded({}, size)), 2 * MIB, 413),
    "data nesting": (lambda size: ("POST", BATCH, batch_of(nested(size))), 100, 400),
    "body nesting": (lambda size: topic(json.loads(nested(size - 1, '{"not":', "}", "true"))), 127, 400),
    "pull max": (lambda size: ("POST", f"{SUBSCRIPTION}/pull", {"max": size}), 10_000, 400),
    "page": (lambda size: ("GET", f"{EVENTS}?limit={size}"), 10_000, 400),
    "receipts": (lambda size: ("POST", f"{SUBSCRIPTION}/ack", {"receipts": ["r"] * size}), 10_000, 413),
    "filter bytes": (lambda size: subscription(filter="true".ljust(size)), 4096, 422),
    "partitions": (lambda size: ("PUT", "/v1/topics/other", {"partitions": size}), 10_000, 422),
}


@pytest.mark.parametrize("name", LIMITS)
def test_input_at_a_limit_is_taken_and_one_past_it_is_refused(capped, name):
    request, limit, status = LIMITS[name]
    refusal = capped.http(*request(limit + 1))
    assert (refusal.status, bool(refusal.json()["detail"])) == (status, True)
    capped.ok(*request(limit))


def test_filters_and_schemas_that_nest_too_deep_are_refused(capped):
    filters = [nested(2000, "(", ")"), nested(2000), "!" * 4000 + "(" * 40 + "true" + ")" * 40, nested(800, "{1:", "}")]
    for request in [*(subscription(filter=each) for each in filters), topic(chain(20_000, lambda link: link))]:
        assert capped.http(*request).status == 422
    capped.ok(*subscription(filter=nested(15, "(", ")", "true")))
    capped.ok(*topic(chain(200, lambda link: link)))


def test_an_event_that_fails_a_schema_of_nested_choices_is_refused_in_good_time(capped):
    operations = [{"type": "object", "properties": {"op": {"const": op}, "of": {"$ref": "#"}}} for op in "+-"]
    expression = {"anyOf": [{"type": "integer"}, *operations]}
    for schema, wrong in [
        (expression, nested(60, '{"op": "+", "of": ', "}", "null")),
        (chain(60, lambda link: {"anyOf": [link, link]}), "null"),
    ]:
        capped.ok(*topic(schema))
        assert capped.http("POST", "/v1/topics/other/events", wrong.encode()).status == 422
        capped.ok("POST", "/v1/topics/other/events", wrong.replace("null", "1").encode())

    capped.ok(
        *topic({"properties": {"total": {"anyOf": [{"type": "integer"}, {"$ref": "#/properties/total/anyOf/0"}]}}})
    )
    assert "/total" in capped.http("POST", "/v1/topics/other/events", {"total": "ten"}).json()["detail"]


def test_a_filter_that_would_run_for_ever_fails_on_that_event_alone(capped):
    capped.ok(*subscription(filter="data.all(a, data.all(b, data.all(c, data.all(d, true))))"))
    capped.ok("POST", "/v1/topics/other/batch", {"events": [{"data": [0] * 1000}, {"data": [0]}]})
    capped.settles("other", filtered=1, lag=1)


def test_an_event_nested_too_deep_to_parse_is_still_delivered_whole(capped):
    body = nested(MIB // 2 - 1)
    capped.ok(*subscription(topics=["t"], filter="size(data) > 0", order_by="data.id"))
    capped.ok(*topic({"items": {"$ref": "#"}}))
    assert capped.http("POST", "/v1/topics/other/events", body.encode()).status == 422
    capped.ok("POST", EVENTS, body.encode(), {"Content-Type": "application/json"})
    [event] = until(lambda: capped.ok("POST", f"{SUBSCRIPTION}/pull", {"wait": "1s"})["events"])
    assert event["text"] == body
    # The filter reads only the outermost level, and accepts it.
    [event] = until(lambda: capped.ok("POST", "/v1/subscriptions/other/pull", {"wait": "1s"})["events"])
    assert event["text"] == body


# Each input to a command starts a process.
FUZZED = (
    dict.fromkeys(fuzz.COMMANDS, 12) | {"otel": 18} | dict.fromkeys(fuzz.ROUTES, 40) | {"events": 300, "outbox": 60}
)


@pytest.mark.parametrize(
    "parser", [pytest.param(name, marks=[pytest.mark.brokers] * (name == "outbox")) for name in fuzz.PARSERS]
)
def test_mutated_input_is_taken_or_refused_and_nothing_else(server, parser):
    backend = "postgres" if parser == "outbox" else "embedded"
    outcomes, violations = fuzz.run(server, parser, seed=0, count=FUZZED[parser], backend=backend)
    assert violations == []
    assert outcomes["taken"] and outcomes["refused"]


def test_requests_generated_from_the_description_get_answers_that_it_describes(capped):
    capped.ok("PUT", "/v1/subscriptions/generated", {"topics": ["generated"]})
    checks = "not_a_server_error,status_code_conformance,content_type_conformance,response_schema_conformance"
    command = [sys.executable, "-m", "schemathesis.cli", "--config-file", Path(__file__).with_name("schemathesis.toml")]
    command += ["run", f"{capped.url}/openapi.json", "--checks", checks]
    done = subprocess.run(command, cwd=capped.folder, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
