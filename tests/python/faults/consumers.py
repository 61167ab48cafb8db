"""Consumers that pull and that are pushed to. Each fails now and then."""

import json
import random
import socket
import threading
import time
from binascii import a2b_base64
from collections import Counter, deque
from typing import Any

from faults import wire
from faults.history import History
from faults.link import Link

PULL = {"max": 2000, "wait": "100ms", "encoding": "base64"}
REPLAYABLE_MAX = 20


def deliver(history: History, consumer: str, events: list[dict[str, Any]]) -> list[int | None]:
    bodies = [a2b_base64(event.get("base64", "")) for event in events]
    return history.deliver(consumer, bodies, [event["id"] for event in events], time.monotonic())


def known(numbers: list[int | None]) -> list[int]:
    return [number for number in numbers if number is not None]


class Puller:
    """`settled` has the numbers and ids of a few events whose acks were accepted lately."""

    def __init__(self, link: Link, consumer: str, failure_share: float) -> None:
        self.link, self._consumer, self._failure_share = link, consumer, failure_share
        self.settled = deque[tuple[int, str]](maxlen=REPLAYABLE_MAX)

    def step(self) -> None:
        link, history, route = self.link, self.link.history, self.link.route(self._consumer)
        events = (link.ask("POST", f"{route}/pull", PULL) or {}).get("events", [])
        pulled = list(zip(deliver(history, self._consumer, events), events, strict=True))
        failures = min(len(pulled), int(len(pulled) * self._failure_share + link.dice.random()))
        failed = [pulled.pop(link.dice.randrange(len(pulled))) for _ in range(failures)]
        if pulled:
            history.take(self._consumer, numbers := known([number for number, _ in pulled]))
            answer = link.ask("POST", f"{route}/ack", {"receipts": [event["receipt"] for _, event in pulled]})
            if answer is None:
                history.count("acks unanswered")
            elif answer["accepted"] == len(pulled):
                history.settle(self._consumer, numbers)
                last = pulled[-REPLAYABLE_MAX:]
                self.settled.extend((number, event["id"]) for number, event in last if number is not None)
        if failed:
            link.ask("POST", f"{route}/nack", {"receipts": [event["receipt"] for _, event in failed]})


class PushTarget:
    """Each consumer's pushes come to `url` and its name."""

    FAILURE_SHARE = 0.03

    def __init__(self, history: History, seed: float) -> None:
        self._history, self._dice, self._epochs = history, random.Random(seed), Counter[str]()
        self._locks = {consumer: threading.Lock() for consumer in history.accounts}
        self._listener = wire.serve(self._respond)
        self.url = wire.url(self._listener)

    def close(self) -> None:
        self._listener.close()

    def _respond(self, push: wire.Message, connection: socket.socket) -> int:
        consumer, epoch = push.first_line.split()[1][1:].decode(), int(push.headers.get("forebay-epoch", 0))
        events = None if "forebay-id" in push.headers else json.loads(push.body)["events"]
        with self._locks[consumer]:
            # A push from a server that has since died, or lost the subscription, can be read after its successor's.
            if epoch < self._epochs[consumer] or not wire.is_open(connection):
                return 409
            self._epochs[consumer] = epoch
            if events is None:
                numbers = self._history.deliver(consumer, [push.body], [push.headers["forebay-id"]], time.monotonic())
            else:
                numbers = deliver(self._history, consumer, events)
            if self._dice.random() < self.FAILURE_SHARE:
                return 500
            self._history.take(consumer, known(numbers))
        return 204
