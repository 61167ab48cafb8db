"""Just enough HTTP for a load: http.client and http.server cost more for each request than Forebay does."""

import contextlib
import random
import socket
import socketserver
from collections.abc import Callable
from typing import BinaryIO, NamedTuple

from harness import HOST, PATIENCE, Listener


class Message(NamedTuple):
    first_line: bytes
    headers: dict[str, str]
    body: bytes

    @property
    def status(self) -> int:
        return int(self.first_line[9:12])


def read_message(stream: BinaryIO) -> Message:
    first_line, headers = stream.readline(), {}
    while (line := stream.readline()).endswith(b"\r\n") and line != b"\r\n":
        name, _, value = line.decode("latin-1").partition(":")
        headers[name.lower()] = value.strip()
    assert "transfer-encoding" not in headers, "only bodies with a Content-Length can be read"
    body = stream.read(length := int(headers.get("content-length", 0)))
    if line != b"\r\n" or len(body) < length:
        raise ConnectionError("the message was cut short")
    return Message(first_line, headers, body)


def is_open(connection: socket.socket) -> bool:
    """For a blocking connection on which nothing is expected."""
    try:
        return bool(connection.recv(1, socket.MSG_PEEK | socket.MSG_DONTWAIT))
    except OSError as error:
        return isinstance(error, BlockingIOError)


class Client:
    """One kept connection, to any of the ports. It is for one thread, and waits for as long as the server lives."""

    def __init__(self, ports: list[int]) -> None:
        self._ports = ports
        self._open: tuple[socket.socket, BinaryIO] | None = None

    def connect(self) -> bool:
        """Whether a server is there."""
        if not (self._open and is_open(self._open[0])):
            self.close()
            with contextlib.suppress(OSError):
                connection = socket.create_connection((HOST, random.choice(self._ports)), PATIENCE)
                connection.settimeout(None)
                self._open = connection, connection.makefile("rb")
        return self._open is not None

    def send(self, method: str, path: str, body: bytes = b"", headers: str = "") -> Message | None:
        """Follows `connect`. Returns the answer, if one came."""
        assert self._open
        head = f"{method} {path} HTTP/1.1\r\nHost: {HOST}\r\nContent-Length: {len(body)}\r\n{headers}\r\n"
        try:
            self._open[0].sendall(head.encode() + body)
            return read_message(self._open[1])
        except OSError:
            self.close()
            return None

    def close(self) -> None:
        for part in self._open or ():
            part.close()
        self._open = None


def serve(respond: Callable[[Message, socket.socket], int]) -> Listener:
    """A target, which answers each request with the status that `respond` gives."""

    class Handler(socketserver.StreamRequestHandler):
        def handle(self) -> None:
            with contextlib.suppress(ConnectionError):
                while True:
                    status = respond(read_message(self.rfile), self.connection)
                    self.connection.sendall(b"HTTP/1.1 %d \r\nContent-Length: 0\r\n\r\n" % status)

    return Listener(0, Handler)


def url(listener: Listener) -> str:
    return f"http://{HOST}:{listener.server_port}/"
