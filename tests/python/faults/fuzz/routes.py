"""Good requests for each route. No server here can be made to connect to what they name: either it allows no target,
or the subscription's topic never has an event."""

import base64
import hmac
import itertools
import json
import random
import time
import tomllib
import uuid
from contextlib import ExitStack, closing

from faults import wire
from faults.fuzz.commands import SAMPLES
from faults.fuzz.mutation import Trial, mutate, mutate_text, mutate_value
from faults.fuzz.requests import Request, exchange, send, send_mutated
from harness import Server, toml_table, until

# After so many requests there are dead letters and leased events afresh.
RENEW_EVERY = 250
TRACEPARENT = "00-0af7651916cd43dd8448eb211c80319c-b7ad6b7169203331-01"
TARGETS = ["http://127.0.0.1:9/a?b=c#d", "https://u:p%40@[::ffff:127.0.0.1]:9/", "http://0x7f.1:9", "http://é.test./"]
SECRET = b"0123456789abcdef0123456789abcdef"
SOURCE_SECRET = b"whsec_" + base64.b64encode(SECRET)


def start(server: Server, *tables: str, **keys: object) -> None:
    """The file already names the back end."""
    backend = (server.folder / "forebay.toml").read_text()
    server.start(backend, toml_table("server", **{"allowed_targets": [], "shutdown_grace": "100ms"} | keys), *tables)
    until(lambda: server.http("GET", "/readyz").status == 200, "readiness")


def create(server: Server, name: str, topic: str) -> None:
    server.ok("PUT", f"/v1/subscriptions/{name}", {"topics": [topic], "max_attempts": 1, "breaker_threshold": 0})
    until(lambda: server.status(name)["state"] == "active", f"{name} to attach")


def event_requests(server: Server, name: str) -> list[Request]:
    topic, subscription = f"/v1/topics/{name}", f"/v1/subscriptions/{name}"
    create(server, name, name)
    server.ok("POST", f"{topic}/batch", {"events": [{"data": {"a": n}, "key": f"k{n}"} for n in range(8)]})
    pulled, pull = [], {"lease": "1h", "wait": "1s"}
    until(lambda: pulled.extend(server.ok("POST", f"{subscription}/pull", pull)["events"]) or len(pulled) == 8)
    acked, held, *dead = pulled
    server.ok("POST", f"{subscription}/ack", {"receipts": [acked["receipt"]]})
    server.ok("POST", f"{subscription}/nack", {"receipts": [each["receipt"] for each in dead], "reason": "no order 7"})
    server.settles(name, dead=len(dead))
    letters, receipts = f"{subscription}/dead-letters", {"receipts": [held["receipt"]]}
    period = {"since": "1h", "until": "2100-02-28T12:00:00.5+01:00"}
    events = {"key": dead[0]["key"], "filter": "data.a > 1 || key.matches('^k')"} | period
    selection = events | {"error": "order <n>", "cause": "nack"}
    selection["group"] = server.ok("GET", f"{letters}/summary")["groups"][0]["group"]
    ids = [each["id"] for each in dead[:2]]

    def listing(route: str, **query: str) -> Request:
        after = server.http("GET", f"{route}?limit=1").json().get("next") or "1-1"
        return Request("GET", route, query=query | {"limit": "10", "after": after})

    event = {"key": "k", "attributes": {"a": "1", "traceparent": TRACEPARENT}, "content_type": "a/b"}
    headers = {"Forebay-Key": "k", "Forebay-Attr-A": "1", "ce-type": "a%20%C3%A9", "Content-Type": "a/b; c=d"}
    bodies = {
        f"{subscription}/pull": {"max": 1, "lease": "10s", "ack": [held["receipt"]], "encoding": "base64"},
        f"{subscription}/ack": receipts,
        f"{subscription}/nack": receipts | {"delay": "250ms", "reason": "no"},
        f"{subscription}/extend": receipts | {"lease": "30s"},
        f"{subscription}/release": receipts,
        f"{subscription}/park": {"id": held["id"]},
        f"{subscription}/replay": period | {"filter": "data.a >= 0", "rate": 1000.5, "at_most": 100},
        f"{letters}/redrive": selection | {"ids": ids, "rate": 0.5, "dry_run": True},
        f"{topic}/batch": {"events": [{"data": {"a": [1.0, "é"]}} | event, {"base64": "AP8="}, {"text": ""}]},
    }
    return [
        *(Request("POST", route, body) for route, body in bodies.items()),
        Request("POST", f"{topic}/batch", {"events": [{"data": 1, "idempotency_key": "i1", "delay": "1.5s"}]}),
        Request(
            "POST", f"{topic}/events", b"1", headers=headers | {"traceparent": TRACEPARENT, "tracestate": "a=1,b=2"}
        ),
        Request("POST", f"{topic}/events", b"1", headers={"Idempotency-Key": "i1", "Forebay-Delay": "1m 30s"}),
        Request("POST", f"{subscription}/seek", {"to": "2020-02-29T12:00:00.5+01:00"}),
        Request("POST", f"{subscription}/seek", {"id": held["id"]}),
        Request("POST", f"{subscription}/replay", {"ids": [acked["id"]]}),
        Request("POST", f"{letters}/redrive", {"ids": ids[1:], "data": {"a": 1}, "content_type": "a/b"}),
        Request("DELETE", letters, selection | {"status": 500, "at_most": 1}),
        Request("DELETE", f"{subscription}/repairs/{{}}", name="5f3a9c01d2e7"),
        Request("GET", f"{topic}/events/{{}}", name=held["id"]),
        Request("GET", f"{letters}/{{}}", name=ids[0]),
        Request("GET", f"{letters}/summary", query=selection | {"ids": ",".join(ids), "status": "500"}),
        Request("GET", f"{subscription}/timeline", query=period),
        Request("GET", "/v1/findings", query={"since": "12h", "subscription": name, "per_code": "5"}),
        listing(f"{topic}/events", last="false", **events),
        listing(letters, ids=",".join(ids), **selection),
        listing(f"{subscription}/attempts", event=ids[0], key="k2", outcome="failed", cause="nack", **period),
        listing("/v1/audit", subject=name, action="change", actor="anonymous", **period),
        listing("/v1/subscriptions", topic=name, state="active", label="plan:paid", search="É"),
    ]


def events_trial(server: Server, stack: ExitStack) -> Trial:
    """Publishing, settling, selections, searches, lists and their cursors."""

    def trial(dice: random.Random) -> str:
        if next(sent) % RENEW_EVERY == 0:
            choices[:] = event_requests(server, f"t{uuid.uuid4().hex[:8]}")
        return send_mutated(server, dice, dice.choice(choices))

    # Without a collector, a trace's context is not read.
    server.env |= {"OTEL_EXPORTER_OTLP_ENDPOINT": wire.url(stack.enter_context(closing(wire.serve(lambda *_: 200))))}
    start(server)
    sent, choices = itertools.count(), list[Request]()
    return trial


def definitions_trial(server: Server, _stack: ExitStack) -> Trial:
    """What is taken is also used: it gets an event, which fails."""

    def trial(dice: random.Random) -> str:
        outcome = send_mutated(server, dice, dice.choice(choices))
        if outcome == "taken" and send(server, "POST", f"/v1/topics/{name}/batch", {"events": [event]}) == "taken":
            pulled = exchange(server, "POST", f"{route}/pull", {"max": 2}).json().get("events", [])
            send(server, "POST", f"{route}/nack", {"receipts": [each["receipt"] for each in pulled]})
            send(server, "GET", route)
        return outcome

    start(server)
    create(server, name := f"t{uuid.uuid4().hex[:8]}", name)
    route, event = (
        f"/v1/subscriptions/{name}",
        {"data": {"a": [2]}, "attributes": {"customer": "42", "type": "order.é"}},
    )
    choosing = {"match": {"customer": 42, "type": ["order.*", "é"]}, "filter": "data.a[0] > 1 && !key.matches('^k+$')"}
    bounds = {"timeout": "1m 30s", "max_backlog": 100, "overflow": "drop-oldest", "rate_limit": 1000.5}
    failing = {"retry_schedule": ["1ms", "5ms"], "disable_after": "5d", "record_attempts": "all", "order_by": "data.a"}
    choices = [
        Request("PUT", route, {"topics": [name], "labels": {"plan": "paid"}} | choosing),
        Request("PUT", route, {"topics": name} | bounds),
        Request("PUT", route, {"topics": [name]} | failing),
        Request("PATCH", route, {"labels": {"plan": None, "é": "1"}, "retry_schedule": "1ms,2ms", "monitored": False}),
        Request("PUT", f"/v1/topics/{name}", {"retention": "7d", "schema": {"items": {"minimum": 1}}}),
        Request("PATCH", f"/v1/topics/{name}", {"dedup_window": "1h", "max_bytes": "10KB", "expect_every": "1h"}),
    ]
    return trial


def targets_trial(server: Server, _stack: ExitStack) -> Trial:
    def trial(dice: random.Random) -> str:
        if dice.random() < 0.2:
            return send_mutated(server, dice, Request("POST", f"{route}/rotate-secret", {"overlap": "24h"}))
        keys = {"target": mutate_text(dice, dice.choice(TARGETS))} if dice.random() < 0.5 else mutate_value(dice, good)
        return send(server, "PUT", route, keys | {"topics": ["never-published"]})

    start(server, allowed_targets=["*", "!*.internal:80"], target_networks=["127.0.0.1", "public"])
    route, good = (
        "/v1/subscriptions/s",
        tomllib.loads((SAMPLES / "customers.toml").read_text())["subscriptions"]["acme"],
    )
    return trial


def tokens_trial(server: Server, _stack: ExitStack) -> Trial:
    """Issuing one, showing one, and what a pinned one may set."""

    def trial(dice: random.Random) -> str:
        if (roll := dice.random()) < 0.75:
            return send_mutated(server, dice, dice.choice(choices))
        if roll < 0.9:
            forged = base64.urlsafe_b64encode(json.dumps(mutate_value(dice, claims)).encode()).decode().rstrip("=")
            return send(server, "GET", route, headers={"Authorization": f"Bearer {prefix}.{forged}.{signature}"})
        body = mutate_value(dice, {"topics": ["t"], "match": {"customer": "42", "type": ["a*"]}, "filter": "true"})
        return send(server, "PUT", route, body, bearer)

    scopes = {"manage": ["ep-*", "!ep-ours"], "consume": ["ep-*"], "subscribe": ["t*"], "publish": ["{a,b}?[0-9]*"]}
    server.token, route = SECRET.decode(), "/v1/subscriptions/ep-42"
    start(server, toml_table("tokens.maker", secret=server.token, **scopes))
    asked = {"manage": ["ep-4[0-9]*", "!ep-44"], "subscribe": "t", "publish": "a{1,22}3*", "expires_in": "12h"}
    asked |= {"match": {"customer": ["42", "7*"]}, "consume": ["ep-42"]}
    secret = server.ok("POST", "/v1/tokens", asked)["secret"]
    bearer, (prefix, stated, signature) = {"Authorization": f"Bearer {secret}"}, secret.split(".")
    claims = json.loads(base64.urlsafe_b64decode(stated + "=="))
    choices = [Request("POST", "/v1/tokens", asked), Request("GET", "/v1/subscriptions", headers=bearer)]
    return trial


def signatures(body: bytes) -> dict[str, dict[str, str]]:
    """For each kind of source, the headers of a webhook with this body."""
    now = str(int(time.time()))
    stripe = hmac.digest(SOURCE_SECRET, f"{now}.".encode() + body, "sha256").hex()
    standard = base64.b64encode(hmac.digest(SECRET, f"msg_1.{now}.".encode() + body, "sha256")).decode()
    github = {"X-GitHub-Event": "push", "X-GitHub-Delivery": uuid.uuid4().hex}
    return {
        "stripe": {"Stripe-Signature": f"t={now},v0=00,v1={stripe}"},
        "github": {"X-Hub-Signature-256": f"sha256={hmac.digest(SOURCE_SECRET, body, 'sha256').hex()}"} | github,
        "standard-webhooks": {
            "webhook-id": "msg_1",
            "webhook-timestamp": now,
            "webhook-signature": f"v2,a v1,{standard}",
        },
        "hmac": {"X-Signature": base64.b64encode(hmac.digest(SOURCE_SECRET, body, "sha256")).decode(), "X-Hook": "7"},
    }


def sources_trial(server: Server, _stack: ExitStack) -> Trial:
    """Either the headers are mutated, or the body is, before it is signed."""

    def trial(dice: random.Random) -> str:
        kind, body = dice.choice(kinds), json.dumps(good).encode()
        if dice.random() < 0.6:
            return send_mutated(server, dice, Request("POST", f"/in/{kind}", body, headers=signatures(body)[kind]))
        body = dice.choice([mutate(dice, body), json.dumps(mutate_value(dice, good)).encode()])
        return send(server, "POST", f"/in/{kind}", body, signatures(body)[kind])

    good, kinds = {"id": "evt_1", "type": "invoice.paid", "object": {"id": 17}}, list(signatures(b""))
    keys = {"topic": "t", "secrets": [SOURCE_SECRET.decode()], "key": "data.object.id"}
    own = {"hmac": {"header": "X-Signature", "encoding": "base64", "attributes": {"hook": "headers['X-Hook']"}}}
    start(server, *(toml_table(f"sources.{kind}", verify=kind, **keys | own.get(kind, {})) for kind in kinds))
    return trial


def proposal_trial(server: Server, _stack: ExitStack) -> Trial:
    """Every table of the file, by the route that only compares it with what runs."""

    def trial(dice: random.Random) -> str:
        answer = exchange(server, "POST", "/v1/diff", {"config": mutate_value(dice, dice.choice(files))})
        return "taken" if answer.status == 200 and not answer.json()["refusals"] else "refused"

    start(server, toml_table("subscriptions.acme", topics=["events"]))
    files = [tomllib.loads((SAMPLES / name).read_text()) for name in ("customers.toml", "postgres.toml")]
    return trial
