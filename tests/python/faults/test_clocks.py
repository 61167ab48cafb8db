"""The server's wall clock is stepped, in either direction, while it runs and while it is stopped. See clock.c."""

import struct
import subprocess
import time
import uuid
from datetime import datetime
from pathlib import Path
from typing import Any

import pytest

from faults import backends
from harness import Exchange, Server, Target, toml_table, until

TEN_MINUTES, TWO_DAYS = 600, 172_800
# A time on a slow machine is well within this of the test's own, and a stepped one well outside.
SLACK = 120
WAIT = 3
SECRET = "whsec_" + "c2VjcmV0" * 4
either_way = pytest.mark.parametrize("step", [TWO_DAYS, -TWO_DAYS])


class Clock:
    """Takes effect from the server's next start."""

    def __init__(self, server: Server) -> None:
        self._file, shim = server.folder / "clock-step", server.folder / "clock.so"
        self._file.write_bytes(bytes(8))
        subprocess.run(["cc", "-shared", "-fPIC", "-o", shim, Path(__file__).with_name("clock.c")], check=True)
        server.env |= {"LD_PRELOAD": str(shim), "CLOCK_STEP": str(self._file)}

    def set_ahead(self, seconds: int) -> None:
        with self._file.open("r+b") as file:
            file.write(struct.pack("q", seconds))


@pytest.fixture
def clock(server: Server) -> Clock:
    return Clock(server)


def is_now(stamp: str, ahead: int = 0) -> bool:
    return abs(datetime.fromisoformat(stamp).timestamp() - time.time() - ahead) < SLACK


def publish(server: Server, body: str, delay: str | None = None, topic: str = "t") -> str:
    headers = {"Forebay-Delay": delay} if delay else {}
    return str(server.ok("POST", f"/v1/topics/{topic}/events", body.encode(), headers)["id"])


def pull(server: Server, name: str = "s", **options: object) -> list[dict[str, Any]]:
    return list(server.ok("POST", f"/v1/subscriptions/{name}/pull", {"wait": "50s"} | options)["events"])


def ack(server: Server, events: list[dict[str, Any]], name: str = "s") -> None:
    server.ok("POST", f"/v1/subscriptions/{name}/ack", {"receipts": [event["receipt"] for event in events]})


def subscription(**keys: object) -> str:
    return toml_table("subscriptions.s", topics=["t"], **keys)


@either_way
def test_retries_keep_their_pace(server: Server, target: Target, clock: Clock, step: int) -> None:
    times: list[float] = []

    def fail(_push: Exchange) -> int:
        times.append(time.monotonic())
        return 500

    target.respond = fail
    server.start(subscription(target=target.url, backoff="constant", retry_delay=f"{WAIT}s", max_attempts=3))
    publish(server, "a")
    until(lambda: server.status("s")["last_error"], "the first failure")
    clock.set_ahead(step)
    publish(server, "wakes the worker", delay="1h")
    server.settles("s", dead=1, delayed=1)
    assert min(times[1] - times[0], times[2] - times[1]) >= WAIT
    status = server.status("s")
    (letter,) = server.ok("GET", "/v1/subscriptions/s/dead-letters")["events"]
    assert all(is_now(stamp, step) for stamp in (letter["failed_at"], status["as_of"], status["last_finished_at"]))


@either_way
def test_a_lease_and_a_delay_last_as_long_as_they_were_to(server: Server, clock: Clock, step: int) -> None:
    server.start(subscription(expire_after="1h", retry_delay="0s"))
    publish(server, "long lease")
    leased = pull(server, lease="1h")
    started = time.monotonic()
    publish(server, "short lease")
    pull(server, lease=f"{WAIT}s")
    publish(server, "in an hour", delay="1h")
    publish(server, "soon", delay=f"{WAIT}s")
    clock.set_ahead(step)
    for _ in range(2):
        ack(server, pull(server, max=1))
        assert time.monotonic() - started >= WAIT
    ack(server, leased)
    server.settles("s", acked=3, delayed=1, lost=0)
    assert server.status("s")["state"] == "active"


@pytest.mark.parametrize("error", [TEN_MINUTES, -TEN_MINUTES])
def test_once_put_right_it_stamps_and_signs_right(server: Server, target: Target, clock: Clock, error: int) -> None:
    clock.set_ahead(error)
    server.start(subscription(target=target.url, signing_secret=SECRET, max_backlog_age="5m"))
    wrong = publish(server, "wrong")
    server.settles("s", acked=1)
    clock.set_ahead(0)
    started = time.monotonic()
    right = publish(server, "right")
    delayed = publish(server, "delayed", delay=f"{WAIT}s")
    server.settles("s", acked=3, lost=0)
    assert time.monotonic() - started >= WAIT
    for push, ahead in zip(target.pushes, [error, 0, 0], strict=True):
        assert is_now(push.headers["forebay-published-at"], ahead)
        assert abs(int(push.headers["webhook-timestamp"]) - time.time() - ahead) < SLACK
    assert is_now(server.ok("GET", "/v1/topics/t")["last_published_at"])

    # A seek goes by the stamps, to the first event that has one at or after its time.
    server.ok("POST", "/v1/subscriptions/s/seek", {"to": target.pushes[1].headers["forebay-published-at"]})
    replayed = {right, delayed} | ({wrong} if error > 0 else set())
    server.settles("s", acked=3 + len(replayed), lag=0, pending=0)
    assert {push.headers["forebay-id"] for push in target.pushes[3:]} == replayed


@either_way
def test_no_event_gets_older_by_a_step_or_by_a_restart_after_one(server: Server, clock: Clock, step: int) -> None:
    topics = [toml_table(f"topics.{name}", retention="1h") for name in ("t", "unread")]
    server.start(*topics, subscription(max_backlog_age="30m", stall_after="30m"))
    for ahead in (0, step):
        clock.set_ahead(ahead)
        publish(server, "due")
        publish(server, "not due", delay="20m")
        publish(server, "no one's", topic="unread")

    def is_young() -> None:
        server.settles("s", lag=2, delayed=2, lost=0)
        started = time.monotonic()
        # By then the monitor and the trimming have had several turns.
        until(lambda: server.status("s")["lag_seconds"] > 0 and time.monotonic() - started > 2, "time to pass")
        status = server.status("s")
        assert (status["lag_seconds"] < SLACK, status["ledger"]["lost"]) == (True, 0)
        assert server.ok("GET", "/v1/topics/unread")["events"] == 2
        assert server.http("GET", "/livez").status == 200

    is_young()
    server.kill()
    server.start()
    is_young()
    # It is put right while the server is stopped.
    server.kill()
    clock.set_ahead(0)
    server.start()
    is_young()
    assert [is_now(event["published_at"]) for event in pull(server)] == [True, False]


def test_waits_go_on_after_the_clock_is_set_back_between_runs(server: Server, target: Target, clock: Clock) -> None:
    clock.set_ahead(TWO_DAYS)
    target.respond = lambda _push: 500
    server.start(subscription(target=target.url, backoff="constant", retry_delay=f"{WAIT}s", max_attempts=100))
    publish(server, "retried")
    until(lambda: server.status("s")["last_error"], "the first failure")
    publish(server, "delayed", delay=f"{WAIT}s")
    server.stop()
    clock.set_ahead(0)
    target.respond = lambda _push: 204
    server.start()
    publish(server, "new")
    server.settles("s", acked=3)
    assert [is_now(push.headers["forebay-published-at"]) for push in target.pushes if push.body == b"new"] == [True]


@pytest.mark.brokers
@pytest.mark.parametrize("broker", backends.BROKERS)
def test_a_broker_loses_nothing_and_stalls_nothing(server: Server, target: Target, clock: Clock, broker: str) -> None:
    name = f"clock-{uuid.uuid4().hex}"
    retries = {"backoff": "constant", "retry_delay": "1s", "max_attempts": 1000, "breaker_threshold": 0}
    target.respond = lambda _push: 500
    server.start(
        toml_table("backends.broker", url=backends.BROKERS[broker].url()),
        toml_table(f"topics.{name}", backend="broker", retention="1h"),
        toml_table(f"subscriptions.{name}", topics=[name], target=target.url, max_backlog_age="5m", **retries),
    )
    until(lambda: server.status(name)["state"] == "active", "the subscription to attach")
    for count, ahead in enumerate([0, TEN_MINUTES, 0, -TEN_MINUTES], 1):
        clock.set_ahead(ahead)
        publish(server, "a", topic=name)
        server.settles(name, pending=count, lost=0)
        assert server.status(name)["lag_seconds"] < 2 * SLACK
    target.respond = lambda _push: 204
    server.settles(name, acked=4, lost=0)
