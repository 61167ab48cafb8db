"""A server process, a target that records pushes, and a relay that can lose an answer. All are on loopback."""

import contextlib
import http.client
import json
import os
import select
import signal
import socket
import socketserver
import subprocess
import threading
import time
from dataclasses import dataclass
from email.message import Message
from functools import partial
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

ROOT = Path(__file__).parents[2]
BINARY = Path(os.environ.get("FOREBAY_BIN", ROOT / "target/debug/forebay")).resolve()
HOST = "127.0.0.1"
PATIENCE = 60


def until(condition, what="the condition", seconds=PATIENCE):
    """Returns the condition's first true value. `what` may be a function, called at the time-out."""
    deadline = time.monotonic() + seconds
    while time.monotonic() < deadline:
        if value := condition():
            return value
        time.sleep(0.02)
    raise AssertionError(f"timed out waiting for {what() if callable(what) else what}")


def free_port():
    with socket.create_server((HOST, 0)) as listener:
        return listener.getsockname()[1]


def listens(port):
    with contextlib.suppress(ConnectionError), socket.create_connection((HOST, port)):
        return True


def toml_value(value):
    if isinstance(value, dict):
        return "{" + ", ".join(f"{json.dumps(key)} = {toml_value(each)}" for key, each in value.items()) + "}"
    return json.dumps(value)


def toml_table(name, /, **keys):
    """For example `toml_table("subscriptions.s", topics=["t"])`."""
    return f"[{name}]\n" + "".join(f"{key} = {toml_value(value)}\n" for key, value in keys.items())


@dataclass
class Exchange:
    """An answer of the server's, or a push with the status that the target gave it."""

    status: int
    headers: Message
    body: bytes

    def json(self):
        return json.loads(self.body)


class Server:
    """`forebay serve` in `folder`. `token`, if set, goes with every request; `env` and `flags` with every start."""

    def __init__(self, folder):
        self.folder, self.port = folder, free_port()
        self.url = f"http://{HOST}:{self.port}"
        self.process, self.token, self.env, self.flags = None, None, {}, []
        self.tls = None  # An SSL context that trusts the server, if it speaks HTTPS.
        self.wrapper = []  # A command that ends by executing the server, such as prlimit.
        self.binary = BINARY

    def start(self, *config):
        """Writes forebay.toml from the parts, if there are any, and returns once the server listens."""
        if config:
            (self.folder / "forebay.toml").write_text("\n".join(config))
        command = [*self.wrapper, self.binary, "serve", "--listen", f"{HOST}:{self.port}", *self.flags]
        with (self.folder / "server.log").open("ab") as log:
            self.process = subprocess.Popen(command, cwd=self.folder, env=os.environ | self.env, stdout=log, stderr=log)
        until(self._listens, "the server to listen")
        return self

    def _listens(self):
        assert self.process.poll() is None, f"the server exited:\n{self.log()}"
        return listens(self.port)

    def stop(self, how=signal.SIGTERM):
        """Returns the exit status."""
        self.process.send_signal(how)
        return self.process.wait(PATIENCE)

    def reload(self, *config):
        """Rewrites forebay.toml if there are parts, sends SIGHUP, and returns whether the server took it."""

        def outcomes():
            return [self.log().count(text) for text in ("reloaded the configuration", "the running one stays")]

        before = outcomes()
        if config:
            (self.folder / "forebay.toml").write_text("\n".join(config))
        self.process.send_signal(signal.SIGHUP)
        until(lambda: outcomes() != before, "the reload")
        return outcomes()[0] > before[0]

    def kill(self):
        self.stop(signal.SIGKILL)

    def close(self):
        if self.process:
            self.kill()

    def log(self):
        file = self.folder / "server.log"
        return file.read_text() if file.exists() else ""

    def cli(self, *arguments, **options):
        """Runs a command against this server, and returns the finished process."""
        env = os.environ | {"FOREBAY_URL": self.url, "FOREBAY_TOKEN": self.token or ""}
        options = {"capture_output": True, "text": True, "timeout": PATIENCE} | options
        return subprocess.run([BINARY, *map(str, arguments)], cwd=self.folder, env=env, **options)

    def http(self, method, path, body=None, headers=None):
        """A body other than bytes is sent as JSON."""
        headers = ({"Authorization": f"Bearer {self.token}"} if self.token else {}) | (headers or {})
        if not isinstance(body, bytes | None):
            body, headers = json.dumps(body), {"Content-Type": "application/json"} | headers
        connect = partial(http.client.HTTPSConnection, context=self.tls) if self.tls else http.client.HTTPConnection
        with contextlib.closing(connect(HOST, self.port, timeout=PATIENCE)) as connection:
            connection.request(method, path, body, headers)
            response = connection.getresponse()
            return Exchange(response.status, response.headers, response.read())

    def ok(self, method, path, body=None, headers=None):
        """The JSON answer of a request that must succeed."""
        answer = self.http(method, path, body, headers)
        assert 200 <= answer.status < 300, f"{method} {path}: {answer.status} {answer.body}"
        return answer.json() if answer.body else None

    def status(self, subscription):
        return self.ok("GET", f"/v1/subscriptions/{subscription}")

    def settles(self, subscription, **counts):
        """Waits until the subscription exists and its ledger shows these counts."""

        def ledger():
            return self.http("GET", f"/v1/subscriptions/{subscription}").json().get("ledger", {})

        until(lambda: counts.items() <= ledger().items(), lambda: f"{counts} in {ledger()}")


class Listener(ThreadingHTTPServer):
    request_queue_size = 256

    def __init__(self, port, handler):
        super().__init__((HOST, port), handler)
        threading.Thread(target=self.serve_forever, kwargs={"poll_interval": 0.02}, daemon=True).start()

    def close(self):
        self.shutdown()
        self.server_close()


class Target:
    """Records each push in `pushes`, and answers with the status `respond(push)`. Between `close` and `open` it
    refuses new connections."""

    def __init__(self):
        self.port = free_port()
        self.url = f"http://{HOST}:{self.port}/hook"
        self.pushes = []
        self.respond = lambda _push: 204
        self.open()

    def open(self):
        target = self

        class Hook(BaseHTTPRequestHandler):
            protocol_version = "HTTP/1.1"

            def handle(self):
                with contextlib.suppress(ConnectionError):
                    super().handle()

            def do_POST(self):
                length = int(self.headers.get("Content-Length", 0))
                push = Exchange(0, self.headers, self.rfile.read(length))
                if len(push.body) < length:
                    raise ConnectionError("the server was killed in the middle of a push")
                target.pushes.append(push)
                push.status = target.respond(push)
                self.send_response_only(push.status)
                self.send_header("Content-Length", "0")
                self.end_headers()

        self._listener = Listener(self.port, Hook)

    def close(self):
        self._listener.close()

    def accepted(self):
        return [push for push in self.pushes if 200 <= push.status < 300]


class Relay:
    """Passes bytes to and from a port, keeping those of requests in `sent`. It hangs up in place of each of the next
    `answers_to_lose` answers."""

    def __init__(self, port):
        self.answers_to_lose, self.sent = 0, bytearray()
        relay = self

        class Pipe(socketserver.BaseRequestHandler):
            def handle(self):
                with contextlib.suppress(ConnectionError), socket.create_connection((HOST, port)) as upstream:
                    while relay._forward(self.request, upstream):
                        pass

        self._listener = Listener(0, Pipe)
        self.url = f"http://{HOST}:{self._listener.server_port}"

    def _forward(self, client, upstream):
        source = select.select([client, upstream], [], [])[0][0]
        data = source.recv(65536)
        if source is client:
            self.sent += data
            upstream.sendall(data)
        elif data and self.answers_to_lose:
            self.answers_to_lose -= 1
            return False
        else:
            client.sendall(data)
        return bool(data)

    def close(self):
        self._listener.close()
