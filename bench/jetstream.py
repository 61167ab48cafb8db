"""As much of a NATS client as it takes to load JetStream without being the bottleneck."""

import json
import re
import socket
import time

from .rig import BODY, HOST, Rig, free_port

ACK_SUBJECT = re.compile(rb" (\$JS\.ACK\.\S+) ")


class JetStream:
    def __init__(self, rig: Rig) -> None:
        port = free_port()
        self.process = rig.start(["nats-server", "-js", "-sd", "jetstream", "-a", HOST, "-p", str(port)], port)
        self.socket = rig.enter_context(socket.create_connection((HOST, port), timeout=60))
        self.socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.socket.sendall(b'CONNECT {"verbose":false}\r\nSUB in 1\r\n')
        self.ask("$JS.API.STREAM.CREATE.s", {"name": "s", "subjects": ["t"], "storage": "file"})

    def read(self, marker: bytes, count: int, ending: bytes = b"}\r\n") -> bytes:
        """Reads until `marker` has come `count` times and the last message is whole."""
        data, seen = bytearray(), 0
        while seen < count or not data.endswith((ending, b"PING\r\n")):
            start = max(0, len(data) - len(marker) + 1)
            data += self.socket.recv(1 << 20)
            seen += data.count(marker, start)
        if b"PING\r\n" in data:
            self.socket.sendall(b"PONG\r\n")
        if b'"error"' in data:
            raise RuntimeError(data[:1000])
        return bytes(data)

    def ask(self, subject: str, request: dict[str, object]) -> None:
        payload = json.dumps(request).encode()
        self.socket.sendall(b"PUB %s in %d\r\n%s\r\n" % (subject.encode(), len(payload), payload))
        self.read(b"MSG in ", 1)

    def publish(self, events: int) -> float:
        """Events a second, in thousands, with a second thousand always on its way."""
        thousand = b"PUB t in %d\r\n%s\r\n" % (len(BODY), BODY) * 1000
        began, confirmed = time.perf_counter(), 0
        for sent in range(1000, events + 1, 1000):
            self.socket.sendall(thousand)
            owed = sent - confirmed - (1000 if sent < events else 0)
            confirmed += self.read(b"MSG in ", owed).count(b"MSG in ") if owed > 0 else 0
        return events / (time.perf_counter() - began)

    def pull(self, events: int) -> float:
        """Events a second, a thousand at a time, each acknowledged."""
        consumer = {"durable_name": "c", "ack_policy": "explicit", "max_ack_pending": 100_000}
        self.ask("$JS.API.CONSUMER.DURABLE.CREATE.s.c", {"stream_name": "s", "config": consumer})
        began, acks = time.perf_counter(), b""
        for _ in range(events // 1000):
            self.socket.sendall(acks + b"PUB $JS.API.CONSUMER.MSG.NEXT.s.c in 4\r\n1000\r\n")
            acks = b"PUB " + b" 0\r\n\r\nPUB ".join(ACK_SUBJECT.findall(self.read(b"$JS.ACK.", 1000))) + b" 0\r\n\r\n"
        return events / (time.perf_counter() - began)
