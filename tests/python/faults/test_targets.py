"""Targets that hang, drip, reset or answer without end cost their own subscription an attempt, and nothing more."""

import contextlib
import socket
import socketserver
import struct
import threading
from contextlib import closing

import pytest

from faults.soak import memory_kib
from harness import HOST, PATIENCE, Listener, toml_table

EVENTS = 16
GROWTH_MAX_KIB = 64 * 1024


def hang(connection, done):
    done.wait(PATIENCE)


def reset(connection, _done):
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
    connection.close()


def sends(opening, then, pause=0):
    def behave(connection, done):
        connection.sendall(opening)
        while not done.wait(pause):
            connection.sendall(then)

    return behave


CHUNKED = b"Transfer-Encoding: chunked\r\n\r\n"
CHUNK = b"10000\r\n" + b"x" * 0x10000 + b"\r\n"
FAILING = {
    "hangs": hang,
    "resets": reset,
    "drips its head": sends(b"HTTP/1.1 200 OK\r\nX: ", b"x", pause=0.05),
    "drips its error": sends(b"HTTP/1.1 500 No\r\nContent-Length: 100000\r\n\r\n", b"x", pause=0.05),
    "endless head": sends(b"HTTP/1.1 200 OK\r\nX: ", CHUNK[7:-2]),
    "endless error": sends(b"HTTP/1.1 500 No\r\n" + CHUNKED, CHUNK),
    "endless continues": sends(b"", b"HTTP/1.1 100 Continue\r\n\r\n" * 100, pause=0.01),
    "not HTTP": sends(b"", b"\x00\xff" * 1000),
}
SUCCEEDING = {
    "endless success": sends(b"HTTP/1.1 200 OK\r\n" + CHUNKED, CHUNK),
    "huge success": sends(b"HTTP/1.1 200 OK\r\nContent-Length: 9000000000000\r\n\r\n", CHUNK),
}


@pytest.fixture
def unruly():
    """The URL of a target that behaves as the number in its path says."""
    behaviours, done = list((FAILING | SUCCEEDING).values()), threading.Event()

    class Handler(socketserver.StreamRequestHandler):
        def handle(self):
            with contextlib.suppress(OSError):
                if line := self.rfile.readline():
                    behaviours[int(line.split()[1][1:])](self.connection, done)

    with closing(Listener(0, Handler)) as listener:
        yield f"http://{HOST}:{listener.server_port}"
        done.set()


def test_unruly_targets_leave_memory_bounded_and_another_subscription_served(server, target, unruly):
    tables, names = [toml_table("subscriptions.good", topics=["t"], target=target.url)], {}
    for number, name in enumerate(FAILING | SUCCEEDING):
        names[name] = name.replace(" ", "-")
        keys = {"target": f"{unruly}/{number}", "breaker_threshold": 0, "retry_delay": "10ms", "max_attempts": 2}
        timeout = "1s" if name in FAILING else "50s"
        tables.append(toml_table(f"subscriptions.{names[name]}", topics=["t"], timeout=timeout, **keys))
    before = memory_kib(server.start(*tables), "VmHWM")
    server.ok("POST", "/v1/topics/t/batch", {"events": [{"data": number} for number in range(EVENTS)]})

    server.settles("good", acked=EVENTS)
    for name in FAILING:
        server.settles(names[name], dead=EVENTS)
        letters = server.ok("GET", f"/v1/subscriptions/{names[name]}/dead-letters")["events"]
        assert all(0 < len(letter["error"]) <= 1000 for letter in letters)
    for name in SUCCEEDING:
        server.settles(names[name], acked=EVENTS)
    assert memory_kib(server, "VmHWM") - before < GROWTH_MAX_KIB
