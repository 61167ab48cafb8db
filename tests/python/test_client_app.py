"""The Python client's handlers."""

import asyncio
import contextlib
import os
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from forebay import App, Client, ForebayError, RetryLater, Unavailable
from harness import PATIENCE, ROOT, toml_table, until


@contextlib.contextmanager
def running(app):
    with ThreadPoolExecutor() as pool:
        run = pool.submit(app.run)
        try:
            yield
        finally:
            app.stop()
            run.result(PATIENCE)


@pytest.fixture(params=["plain", "async", "hidden async"])
def styled(request):
    """Turns a plain function into each kind of handler."""

    def style(function):
        async def asynchronous(event):
            await asyncio.to_thread(function, event)

        return {"plain": function, "async": asynchronous, "hidden async": lambda e: asynchronous(e)}[request.param]

    return style


def dead_letters(server):
    return server.ok("GET", "/v1/subscriptions/s/dead-letters")["events"]


def test_each_orders_events_are_handled_in_order_through_failures(server, styled):
    app, done = App(server.start().url), []

    @app.handler("t", name="s", sequential_by="order_id", profile="fast", concurrency=4, breaker_threshold=0)
    @styled
    def bill(event):
        if event.data["n"] % 7 == 0 and event.attempt == 1:
            raise KeyError("the first try fails")
        done.append((event.data["order_id"], event.data["n"]))

    app.client.publish_batch("t", [{"order_id": f"o{n % 5}", "n": n} for n in range(100)])
    with running(app):
        server.settles("s", acked=100)
    assert sorted(done, key=lambda pair: pair[0]) == sorted((f"o{n % 5}", n) for n in range(100))
    settings = server.status("s")["settings"]
    assert (settings["order_by"], settings["profile"], settings["concurrency"]) == ("data.order_id", "fast", 4)


@pytest.mark.parametrize("option", ["concurrency", "workers"])
def test_as_many_calls_run_at_once_as_asked_and_no_more(server, styled, option):
    app, together, inside, sizes = App(server.start().url), threading.Barrier(3), set(), []

    @app.handler("t", name="s", **{option: 3})
    @styled
    def meet(event):
        inside.add(event.id)
        sizes.append(len(inside))
        together.wait(PATIENCE)
        inside.remove(event.id)

    app.client.publish_batch("t", range(30))
    with running(app):
        server.settles("s", acked=30)
    assert max(sizes) == 3


def test_acks_ride_on_the_next_pull(server, relay):
    Client(server.start().url).publish_batch("t", range(3000))
    app = App(relay.url)
    app.handler("t", name="s")(lambda _: None)
    with running(app):
        server.settles("s", acked=3000)
    assert relay.sent.count(b"/ack ") < relay.sent.count(b'"ack":["')


def test_an_exception_is_a_nack_that_ends_as_a_dead_letter_with_its_reason(server, styled):
    app = App(server.start().url)

    @app.handler("t", name="s", max_attempts=2, retry_delay="0s")
    @styled
    def fail(event):
        raise ValueError(f"no \udcff on try {event.attempt}")

    app.client.publish("t", 1)
    with running(app):
        server.settles("s", dead=1)
    assert dead_letters(server)[0]["error"].endswith("ValueError: no \\udcff on try 2")


def test_failures_between_successes_do_not_open_the_breaker(server):
    app = App(server.start().url)

    @app.handler("t", name="s", max_attempts=1, breaker_threshold=5, breaker_reset="1h")
    def every_other(event):
        assert event.data % 2

    app.client.publish_batch("t", range(200))
    with running(app):
        server.settles("s", acked=100, dead=100)


def test_unavailable_spends_no_attempt_and_retry_later_replaces_the_backoff(server):
    app, attempts = App(server.start().url), []

    @app.handler("t", name="s", retry_delay="1h", max_retry_delay="1h")
    def flaky(event):
        attempts.append(event.attempt)
        if len(attempts) < 3:
            raise Unavailable("the database is down", delay=0)
        if len(attempts) == 3:
            raise RetryLater(0.05)

    app.client.publish("t", 1)
    with running(app):
        server.settles("s", acked=1)
    assert attempts == [1, 1, 1, 2]


@pytest.mark.parametrize("failure", [lambda: RetryLater(OSError()), lambda: Unavailable(delay=float("inf"))])
def test_a_delay_that_is_no_duration_fails_just_that_event(server, failure):
    app = App(server.start().url)

    @app.handler("t", name="s", max_attempts=1)
    def slips(event):
        if event.data == 1:
            raise failure()

    app.client.publish_batch("t", [1, 2])
    with running(app):
        server.settles("s", acked=1, dead=1)


@pytest.mark.parametrize("timeout", ["90 Seconds", "1min 30sec", "90000millis", "90000000us"])
def test_the_lease_is_the_timeout_however_that_is_spelt(server, relay, timeout):
    app = App(relay.url)
    server.start()
    app.handler("t", name="s", timeout=timeout)(lambda _: app.stop())
    app.client.publish("t", 1)
    app.run()
    assert b'"lease":"90000ms"' in relay.sent


def test_a_lease_lasts_as_long_as_its_handler(server, relay):
    app, attempts = App(relay.url), []
    server.start()

    @app.handler("t", name="s", timeout="2s", max_attempts=1)
    def slow(event):
        attempts.append(event.attempt)
        until(lambda: relay.sent.count(b"/extend ") >= 5, "more than a lease to pass")

    app.client.publish("t", 1)
    with running(app):
        server.settles("s", acked=1, dead=0)
    assert attempts == [1]


def test_a_handler_outlives_a_late_start_a_crash_and_a_deleted_subscription(server):
    app, seen = App(server.url), set()
    app.handler("t", name="s")(lambda event: seen.add(event.data))
    with running(app):
        for number, upset in enumerate([server.start, lambda: (server.kill(), server.start())], 1):
            upset()
            app.client.publish("t", number)
            server.settles("s", acked=number)
        server.ok("DELETE", "/v1/subscriptions/s")
        app.client.publish("t", 3)
        server.settles("s", acked=3)
    assert seen == {1, 2, 3}


def test_an_event_is_not_run_twice_at_once_when_the_server_restarts_under_it(server):
    app, calls, finish = App(server.start().url), [], threading.Event()

    @app.handler("t", name="s", workers=2, order_by="none")
    def slow(event):
        calls.append(event.data)
        if event.data == "slow":
            finish.wait(PATIENCE)

    app.client.publish("t", b'"slow"')
    with running(app):
        until(lambda: calls)
        server.kill()
        server.start()
        app.client.publish("t", b'"quick"')
        server.settles("s", acked=1, pending=1)
        finish.set()
        server.settles("s", acked=2)
    assert calls == ["slow", "quick"]


@pytest.mark.parametrize("token", ["admin-secret-0123456789", "worker-secret-0123456789"])
def test_a_handler_joins_what_the_file_declares_and_follows_its_concurrency(server, token):
    server.token = "admin-secret-0123456789"
    server.start(
        toml_table("tokens.admin", secret=server.token, admin=True),
        toml_table("tokens.worker", secret="worker-secret-0123456789", consume=["s"]),
        toml_table("subscriptions.s", topics=["t"], concurrency=2),
    )
    Client(server.url, token=server.token).publish_batch("t", [1, 2])
    app, together = App(server.url, token=token), threading.Barrier(2)
    app.handler("t", name="s", max_attempts=1)(lambda _: together.wait(PATIENCE))
    with running(app):
        server.settles("s", acked=2)
    assert server.status("s")["settings"]["max_attempts"] == 6


def test_a_wrong_setting_stops_the_whole_app_with_the_servers_words(server):
    app = App(server.start().url)
    app.handler("t", name="good")(print)
    app.handler("t", name="bad", max_atempts=3)(print)
    with pytest.raises(ForebayError, match="max_attempts"):
        app.run()


def test_a_handler_for_a_push_subscription_is_an_error(server, target):
    app = App(server.start(toml_table("subscriptions.s", topics=["t"], target=target.url)).url)
    app.handler("t", name="s")(print)
    with pytest.raises(ForebayError) as raised:
        app.run()
    assert raised.value.status == 409


def test_cancelling_serve_lets_the_running_handler_finish(server):
    async def main():
        app, entered = App(server.start().url), asyncio.Event()

        @app.handler("t", name="s")
        async def handle(_):
            entered.set()
            while not serving.cancelling():
                await asyncio.sleep(0.01)

        app.client.publish("t", 1)
        serving = asyncio.create_task(app.serve())
        await entered.wait()
        serving.cancel()
        with pytest.raises(asyncio.CancelledError):
            await serving

    asyncio.run(main())
    assert server.status("s")["ledger"]["acked"] == 1


@pytest.mark.parametrize("kind", ["plain", "async"])
def test_a_stop_gives_up_on_a_hung_handler_after_the_grace(server, kind):
    app, never = App(server.start().url, shutdown_grace=0.1), threading.Event()

    def hang(_):
        app.stop()
        never.wait()

    async def hang_async(_):
        app.stop()
        await asyncio.Event().wait()

    app.handler("t", name="s")(hang if kind == "plain" else hang_async)
    app.client.publish("t", 1)
    app.run()
    server.settles("s", acked=0, pending=1)
    never.set()


WORKER = """
import sys, forebay
app = forebay.App(sys.argv[1])

@app.handler("t", name="s", timeout="1h", order_by="none")
def handle(event):
    # Stays in the first event past 500 that has others waiting behind it in this process.
    if event.data > 500 and app.client.status("s")["ledger"]["lag"] < 999 - event.data:
        print(event.data + 1, flush=True)
        input()

app.run()
"""


@pytest.mark.parametrize("how", [signal.SIGTERM, signal.SIGINT])
def test_a_signal_finishes_the_running_event_and_releases_the_unstarted(server, relay, how):
    client = Client(server.start().url)
    client.publish_batch("t", range(1000))
    env = os.environ | {"PYTHONPATH": str(ROOT / "clients/python/src")}
    command = [sys.executable, "-c", WORKER, relay.url]
    with subprocess.Popen(command, env=env, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as worker:
        try:
            started = int(worker.stdout.readline())
            worker.send_signal(how)
            until(lambda: b"/release " in relay.sent, "the release")
            worker.communicate(b"\n", PATIENCE)
        finally:
            worker.kill()
    assert worker.returncode == 0
    assert server.status("s")["ledger"]["acked"] == started
    rest = []
    while len(rest) < 1000 - started:
        rest += until(lambda: client.pull("s", max=1000, wait=1))
    assert sorted((event.data, event.attempt) for event in rest) == [(n, 1) for n in range(started, 1000)]
