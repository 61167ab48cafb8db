"""How one of a load's threads talks to its servers."""

import json
import random
import time
from typing import Any

from faults.history import History
from faults.wire import Client

REST = 0.01
# What a server may answer while it, its store or a subscription's owner is coming back, or it has enough repairs.
PASSING_STATUSES = (404, 409, 503)
# In the 500 for a change after which the store went away.
UNAUDITED = b"its audit entry could not be stored"


class Link:
    """`topic` also begins the name of each subscription."""

    def __init__(self, ports: list[int], topic: str, history: History, seed: float) -> None:
        self.client, self.topic, self.history, self.dice = Client(ports), topic, history, random.Random(seed)

    def route(self, consumer: str) -> str:
        return f"/v1/subscriptions/{self.topic}-{consumer}"

    def connect(self) -> bool:
        """Whether a server is there. If none is, it has rested."""
        if not (is_connected := self.client.connect()):
            time.sleep(REST)
        return is_connected

    def ask(self, method: str, path: str, body: object = None) -> dict[str, Any] | None:
        """The answer, or None after a rest."""
        if not self.connect():
            return None
        answer = self.client.send(method, path, json.dumps(body).encode() if body else b"")
        if answer and answer.status < 300:
            return dict(json.loads(answer.body or "{}"))
        if answer and answer.status not in PASSING_STATUSES and UNAUDITED not in answer.body:
            self.history.note("answer", f"{method} {path} got {answer.status} {answer.body[:300]!r}")
        time.sleep(REST * 3)
        return None

    def status(self, consumer: str) -> dict[str, Any]:
        """Empty unless it is attached."""
        status = self.ask("GET", self.route(consumer)) or {}
        if status:
            self.history.see_ledger(consumer, status["ledger"])
        return status if status.get("state") == "active" else {}
