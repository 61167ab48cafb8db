"""Starting Forebay and its peers on loopback, and stopping them again."""

import contextlib
import http.client
import json
import os
import re
import socket
import subprocess
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

HOST = "127.0.0.1"
LOAD_SECONDS = 3
RANDOM_HEADER = b"""
wrk.headers["%s"] = "@"
function init() before, after = wrk.format():match("(.*)@(.*)") end
function request() return before .. math.random(2^50) .. "-" .. math.random(2^50) .. after end
"""


def body_of(size: int) -> bytes:
    return b'{"pad":"' + b"x" * (size - 10) + b'"}'


BODY = body_of(256)


@dataclass
class Figure:
    work: str
    value: float
    unit: str
    peer: str = ""
    beside: float = 0.0


def free_port() -> int:
    with socket.create_server((HOST, 0)) as listener:
        return int(listener.getsockname()[1])


def until(condition: Callable[[], object], what: str, gap: float = 0.01, seconds: float = 300) -> None:
    deadline = time.monotonic() + seconds
    while not condition():
        if time.monotonic() > deadline:
            raise TimeoutError(f"waited {seconds} s for {what}")
        time.sleep(gap)


def listens(port: int) -> bool:
    with socket.socket() as probe:
        return probe.connect_ex((HOST, port)) == 0


def batch_of(count: int, keys: range | None = None, body: bytes = BODY, extra: str = "") -> bytes:
    fields = [f',"key":"k{keys[n % len(keys)]}"{extra}' if keys else extra for n in range(count)]
    return b'{"events":[' + b",".join(b'{"data":%s%s}' % (body, field.encode()) for field in fields) + b"]}"


class Forebay:
    def __init__(self, rig: "Rig", config: str, flags: tuple[str, ...]) -> None:
        self.rig, self.port, self.flags = rig, free_port(), flags
        self.url, self.called_at = f"http://{HOST}:{self.port}", time.monotonic()
        self.folder = rig.folder / f"forebay-{self.port}"
        self.folder.mkdir()
        (self.folder / "forebay.toml").write_text(config)
        self.start()

    def start(self) -> None:
        command = [str(self.rig.binaries / "forebay"), "serve", "--listen", f"{HOST}:{self.port}", *self.flags]
        self.process = self.rig.start(command, self.port, self.folder)
        self.connection = http.client.HTTPConnection(HOST, self.port, timeout=60)

    def kill(self) -> None:
        self.process.kill()
        self.process.wait()

    def call(self, method: str, path: str, body: bytes = b"") -> bytes:
        # The server closes a connection that has been idle for a minute.
        if time.monotonic() - self.called_at > 30:
            self.connection.close()
        self.called_at = time.monotonic()
        self.connection.request(method, path, body)
        response = self.connection.getresponse()
        answer = response.read()
        if response.status >= 300:
            raise RuntimeError(f"{method} {path}: {response.status} {answer!r}")
        return answer

    def subscribe(self, name: str, topic: str, paused: bool = False, **settings: object) -> None:
        self.call("PUT", f"/v1/subscriptions/{name}", json.dumps({"topics": [topic]} | settings).encode())
        if paused:
            self.call("POST", f"/v1/subscriptions/{name}/pause")

    def status(self, name: str) -> Any:
        return json.loads(self.call("GET", f"/v1/subscriptions/{name}"))

    def reaches(self, name: str, count: str, events: int) -> None:
        until(lambda: self.status(name)["ledger"][count] >= events, f"{events} {count} in {name}", gap=0.02)

    def fill(self, topic: str, events: int, keys: int = 0, body: bytes = BODY, extra: str = "") -> None:
        """Publishes in thousands; with `keys`, over that many in turn."""
        spans = [range(at, min(at + 1000, keys)) for at in range(0, keys, 1000)] or [range(0)]
        batches = [batch_of(1000, span, body, extra) for span in spans]
        for index in range(events // 1000):
            self.call("POST", f"/v1/topics/{topic}/batch", batches[index % len(batches)])

    def release(self, name: str, events: int) -> float:
        """Resumes a paused subscription, and returns how many events a second it finishes."""
        began = time.perf_counter()
        self.call("POST", f"/v1/subscriptions/{name}/resume")
        self.reaches(name, "acked", events)
        return events / (time.perf_counter() - began)

    def peak_megabytes(self) -> float:
        status = Path(f"/proc/{self.process.pid}/status").read_text()
        return int(status.split("VmHWM:")[1].split()[0]) * 1024 / 1e6

    def cpu_seconds(self) -> float:
        """Also of the threads that have ended."""
        user, system = Path(f"/proc/{self.process.pid}/stat").read_text().rpartition(")")[2].split()[11:13]
        return (int(user) + int(system)) / os.sysconf("SC_CLK_TCK")

    def written_bytes(self) -> int:
        return int(Path(f"/proc/{self.process.pid}/io").read_text().split("\nwrite_bytes:")[1].split()[0])

    def disk_megabytes(self) -> float:
        return sum(file.stat().st_size for file in self.folder.glob("forebay-data/forebay.db*")) / 1e6


class Rig(contextlib.ExitStack):
    """Everything that it starts ends with it."""

    def __init__(self, binaries: Path, folder: Path, scale: float = 1) -> None:
        super().__init__()
        self.binaries, self.folder, self.scale = binaries, folder, scale

    def start(self, command: list[str], port: int, folder: Path | None = None) -> subprocess.Popen[bytes]:
        path = os.environ["PATH"] + os.pathsep + "/usr/sbin"
        with (self.folder / f"{port}.log").open("ab") as log:
            environment = os.environ | {"PATH": path}
            process = subprocess.Popen(command, cwd=folder or self.folder, env=environment, stdout=log, stderr=log)
        self.callback(process.wait)
        self.callback(process.kill)
        until(lambda: listens(port) or process.poll() is not None, command[0], gap=0.002)
        if process.poll() is not None:
            raise RuntimeError(f"{command[0]} exited: {(self.folder / f'{port}.log').read_text()}")
        return process

    def forebay(self, config: str = "", *flags: str) -> Forebay:
        return Forebay(self, config, flags)

    def nginx(self) -> str:
        """A target that answers 204 to everything, in one process."""
        port = free_port()
        paths = "".join(f"{kind}_temp_path {kind};" for kind in ("client_body", "proxy", "fastcgi", "uwsgi", "scgi"))
        (self.folder / "nginx.conf").write_text(
            "daemon off; master_process off; pid nginx.pid; events { worker_connections 8192; }"
            f"http {{ access_log off; keepalive_requests 1000000000; client_max_body_size 0; {paths}"
            f"server {{ listen {HOST}:{port} backlog=4096; return 204; }} }}"
        )
        self.start(["nginx", "-p", str(self.folder), "-c", "nginx.conf", "-e", "stderr"], port)
        return f"http://{HOST}:{port}/hook"

    def wrk(
        self, url: str, body: bytes, connections: int, seconds: int = LOAD_SECONDS, random_header: str = ""
    ) -> float:
        """POSTs a second. `random_header` names a header that has a new value in each."""
        script = self.folder / "post.lua"
        lines = b'wrk.method = "POST"\nwrk.headers["Content-Type"] = "application/json"\nwrk.body = [==[%s]==]\n'
        script.write_bytes(lines % body + (RANDOM_HEADER % random_header.encode() if random_header else b""))
        report = output("wrk", "-t1", f"-c{connections}", f"-d{seconds}s", "--timeout=30s", "-s", str(script), url)
        if "Non-2xx" in report or "Socket errors" in report:
            raise RuntimeError(report)
        return float(re.findall(r"Requests/sec:\s+([\d.]+)", report)[0])


def output(*command: str) -> str:
    return subprocess.run(command, check=True, capture_output=True, text=True, timeout=600).stdout
