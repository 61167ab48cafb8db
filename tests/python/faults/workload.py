"""Keyed producers, a push and a pull consumer and a reader of ledgers, which write down what one server tells them."""

import base64
import http.client
import itertools
import random
import threading
import time
from collections import Counter
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

from faults.history import BACKLOG, Delivery, Event, Fate, History
from harness import Exchange, Server, Target, toml_table, until

PRODUCERS = 2
KEYS_PER_PRODUCER = 6
AHEAD_MAX = 80
FAILURE_RATE = 0.05
REST = 0.03
DRAIN_PATIENCE = 180
# A broker's lag is measured from time to time, so it can read 0 with events still to come.
BROKER_LAG_DELAY = 30


class Workload:
    """`broker` is a URL, or None for the embedded store. `topic` and `subscription` are further settings."""

    def __init__(
        self,
        server: Server,
        seed: int,
        broker: str | None = None,
        topic: dict[str, Any] | None = None,
        subscription: dict[str, Any] | None = None,
    ) -> None:
        self.server, self.dice, self.broker = server, random.Random(seed), broker
        self.history = History(exactly_settled=broker is None)
        self.topic = f"faults-{seed}-{time.time_ns()}"
        self.taken = Counter[str]()
        self._runs, self._confirmed = 0, 0
        self._producing, self._consuming = threading.Event(), threading.Event()
        self._pool = ThreadPoolExecutor(PRODUCERS + 2)
        self._producers: list[Future[None]] = []
        self._consumers: list[Future[None]] = []
        self._target = Target()
        self._target.respond = self._receive_push
        self._config = self._tables(topic or {}, subscription or {})

    def _tables(self, topic: dict[str, Any], subscription: dict[str, Any]) -> list[str]:
        patient = {"max_attempts": 1_000_000, "retry_delay": "10ms", "max_retry_delay": "50ms", "breaker_threshold": 0}
        keys = {"topics": [self.topic]} | patient | subscription
        return [
            toml_table("backends.broker", url=self.broker) if self.broker else "",
            toml_table(f"topics.{self.topic}", backend="broker" if self.broker else "embedded", **topic),
            toml_table(f"subscriptions.{self.topic}-pull", timeout="5s", **keys),
            toml_table(f"subscriptions.{self.topic}-push", timeout="10m", target=self._target.url, **keys),
            toml_table(f"subscriptions.{self.topic}-push.headers", run="${RUN}"),
        ]

    def start_server(self) -> None:
        self._runs += 1
        self.server.env["RUN"] = str(self._runs)
        self.server.start(*self._config)

    def start(self) -> None:
        self.start_server()
        # RabbitMQ gives a subscription only what is published once its queue exists.
        for consumer in self.history.deliveries:
            until(lambda name=consumer: self._status(name).get("state") == "active", consumer, DRAIN_PATIENCE)
        self._producing.set()
        self._consuming.set()
        self._producers = [self._pool.submit(self._produce, number) for number in range(PRODUCERS)]
        self._consumers = [self._pool.submit(self._repeat, step) for step in (self._pull, self._read_ledgers)]

    def progress(self, events: int = 5) -> None:
        """Returns once that many more events have been confirmed, and taken by each consumer."""
        before, confirmed = self.taken.copy(), self._confirmed

        def reached() -> bool:
            for worker in self._producers + self._consumers:
                if worker.done():
                    worker.result()
            taken = min(self.taken[name] - before[name] for name in self.history.deliveries)
            return min(taken, self._confirmed - confirmed) >= events

        until(reached, lambda: f"progress from {confirmed} {before} to {self._confirmed} {self.taken}", DRAIN_PATIENCE)

    def drain(self) -> History:
        """Stops producing, and returns the history once the server says that nothing is left."""
        self._producing.clear()
        for producer in self._producers:
            producer.result()
        until(self._drained, lambda: f"the backlog to drain, with {self.taken} of {self._confirmed}", DRAIN_PATIENCE)
        deadline = time.monotonic() + (BROKER_LAG_DELAY if self.broker else 0)
        while time.monotonic() < deadline and any(map(self.history.missing, self.history.deliveries)):
            time.sleep(REST)
        until(self._drained, "the last ledgers", DRAIN_PATIENCE)
        self._consuming.clear()
        for consumer in self._consumers:
            consumer.result()
        return self.history

    def close(self) -> None:
        self._producing.clear()
        self._consuming.clear()
        self.server.close()
        self._pool.shutdown()
        self._target.close()

    def _drained(self) -> bool:
        published = 0 if self.broker else self.server.ok("GET", f"/v1/topics/{self.topic}")["published"]
        # Until it is attached, a subscription's ledger is empty.
        statuses = map(self._status, self.history.deliveries)
        ledgers = [status["ledger"] if status.get("state") == "active" else {} for status in statuses]
        self.history.last_ledgers = dict(zip(self.history.deliveries, ledgers, strict=True))
        return all(each and each["received"] >= published and not any(map(each.get, BACKLOG)) for each in ledgers)

    def _repeat(self, step: Callable[[], None]) -> None:
        while self._consuming.is_set():
            step()

    def _ask(self, method: str, path: str, body: object = None) -> dict[str, Any]:
        """The answer, or nothing after a rest."""
        try:
            answer = self.server.http(method, path, body)
            if answer.status == 200:
                return dict(answer.json())
        except (OSError, http.client.HTTPException):
            pass
        time.sleep(REST * (10 if self.broker else 1))
        return {}

    def _status(self, consumer: str) -> dict[str, Any]:
        status = self._ask("GET", f"/v1/subscriptions/{self.topic}-{consumer}")
        if status:
            self.history.ledgers[consumer].append(status["ledger"])
        return status

    def _read_ledgers(self) -> None:
        for consumer in self.history.deliveries:
            self._status(consumer)
        time.sleep(REST * 5)

    def _produce(self, producer: int) -> None:
        numbers = itertools.count(1)
        while self._producing.is_set():
            size = self.dice.choice([1, 1, 2, 8])
            keys = [f"k{producer}-{self.dice.randrange(KEYS_PER_PRODUCER)}" for _ in range(size)]
            events = [Event(key, next(numbers)) for key in keys]
            self.history.fates |= dict.fromkeys(events, "unknown")
            fate = self._publish(events, spoiled=self.dice.random() < FAILURE_RATE)
            # With idempotency keys, asking again must find the first copy and store no second.
            if fate == "unknown" and not self.broker and self.dice.random() < 0.5:
                while self._producing.is_set() and fate != "confirmed":
                    time.sleep(REST)
                    fate = "confirmed" if self._publish(events) == "confirmed" else "unknown"
            self.history.fates |= dict.fromkeys(events, fate)
            self._confirmed += size * (fate == "confirmed")
            # Far ahead of the consumers, it slows down so that the backlog stays small.
            behind = self._confirmed - min(self.taken[name] for name in self.history.deliveries)
            time.sleep(REST * (100 if behind > AHEAD_MAX else 3 if self.broker else 1))

    def _publish(self, events: list[Event], spoiled: bool = False) -> Fate:
        """A spoiled batch ends with an event that the server must refuse."""
        items = [{"key": event.key, "base64": base64.b64encode(event.body()).decode()} for event in events]
        for item, event in zip(items, [] if self.broker else events, strict=False):
            item["idempotency_key"] = str(event)
        items += [{"key": "k" * 1025, "text": ""}] * spoiled
        try:
            answer = self.server.http("POST", f"/v1/topics/{self.topic}/batch", {"events": items})
        except ConnectionRefusedError:
            return "refused"
        except (OSError, http.client.HTTPException):
            return "unknown"
        if answer.status != 201:
            return "refused" if answer.status < 500 or answer.status == 507 else "unknown"
        self.history.ids |= dict(zip(events, answer.json()["ids"], strict=True))
        return "confirmed"

    def _receive_push(self, push: Exchange) -> int:
        taken = self.dice.random() >= FAILURE_RATE
        delivery = Delivery(Event.read(push.body), push.headers["Forebay-Id"], int(push.headers["run"]), taken)
        self.history.deliveries["push"].append(delivery)
        self.taken["push"] += taken
        return 204 if taken else 500

    def _pull(self) -> None:
        route = f"/v1/subscriptions/{self.topic}-pull"
        acks, nacks = {}, []
        for item in self._ask("POST", f"{route}/pull", {"wait": "300ms", "encoding": "base64"}).get("events", []):
            event = Event.read(base64.b64decode(item["base64"]))
            delivery = Delivery(event, item["id"], taken=self.dice.random() >= FAILURE_RATE)
            self.history.deliveries["pull"].append(delivery)
            if delivery.taken:
                acks[item["receipt"]] = delivery
            else:
                nacks.append(item["receipt"])
        if acks:
            accepted = self._ask("POST", f"{route}/ack", {"receipts": list(acks)}).get("accepted")
            for delivery in acks.values():
                delivery.settled = accepted == len(acks)
            self.taken["pull"] += len(acks)
        if nacks:
            self._ask("POST", f"{route}/nack", {"receipts": nacks})
