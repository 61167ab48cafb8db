"""Bunny's consume route on several servers. The Rust suite has the rest of Bunny."""

import json
import socket
import uuid
from contextlib import ExitStack, closing

import pytest

from harness import HOST, PATIENCE, Server, free_port, toml_table, until


def start(server, store, queue):
    """Returns the port of Bunny's routes."""
    server.folder.mkdir()
    (server.folder / "config.yml").write_text(json.dumps({"consumers": [{"queueName": queue}]}))
    port = free_port()
    server.flags = ["--bunny", "config.yml", "--bunny-listen", f"{HOST}:{port}", "--bunny-metrics-listen", f"{HOST}:0"]
    server.start(toml_table("server", store=store, max_event_size="16MiB"))
    until(lambda: "Bunny's routes are at" in server.log(), "Bunny's port")
    return port


def hang_up_on_a_message(port, queue):
    with socket.create_connection((HOST, port), PATIENCE) as client:
        client.sendall(f"GET /consume/{queue} HTTP/1.1\r\nHost: bunny\r\n\r\n".encode())
        with client.makefile("rb") as answer:
            return b" 205 " in answer.readline()


@pytest.mark.brokers
def test_a_client_that_hangs_up_spends_no_attempt_whichever_server_it_asked(tmp_path, database):
    # More than a socket's buffers take.
    queue, body = uuid.uuid4().hex, bytes(12 * 1024 * 1024)
    with ExitStack() as stack:
        servers = [stack.enter_context(closing(Server(tmp_path / name))) for name in ("one", "other")]
        ports = [start(server, database, queue) for server in servers]
        until(lambda: servers[0].http("POST", f"/v1/topics/{queue}/events", body).status == 201, "a publish")
        for port in ports:
            until(lambda port=port: hang_up_on_a_message(port, queue), "the message")
        pull = f"/v1/subscriptions/{queue}/pull"
        [event] = until(
            lambda: servers[0].http("POST", pull, {"encoding": "base64"}).json().get("events"), "its return"
        )
        assert event["attempt"] == 1
