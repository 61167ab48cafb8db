"""Publishers of single events and of batches, which keep to a pace between them."""

import json
import math
import threading
import time
from binascii import b2a_base64

from faults import events
from faults.history import CONFIRMED, REFUSED, UNKNOWN
from faults.link import REST, Link

SIZES = (1, 1, 1, 1, 2, 8, 30, 100, 300)
SPOILED_SHARE, KEYED_SHARE, REPEATED_SHARE = 0.02, 0.5, 0.03
REPEATABLE_MAX = 500
# Deliveries that may be outstanding before the producers wait for the consumers.
OWED_MAX = 8000
CATCH_UP_SECONDS = 0.1
DELAY = f"{events.DELAY_SECONDS}s"
ITEM = b'{"base64":"%b","key":"k%d-%d","attributes":{"kind":"%02d"}%b%b}'
SPOILED_ITEM = b'{"text":"","key":"%b"}' % (b"k" * 1025)


class Pace:
    """`rate` is in events a second. Time in which the server was down is not made up for."""

    def __init__(self, rate: float = math.inf) -> None:
        self.rate, self._next, self._lock = rate, 0.0, threading.Lock()

    def wait(self, size: int) -> None:
        with self._lock:
            now = time.monotonic()
            turn = max(self._next, now - CATCH_UP_SECONDS)
            self._next = turn + size / self.rate
        if turn > now:
            time.sleep(turn - now)


class Producer:
    """It has keys of its own, and sends one request at a time, so that its events have an order."""

    def __init__(self, link: Link, number: int, pace: Pace) -> None:
        self.link, self.history, self.dice, self.number, self._pace = link, link.history, link.dice, number, pace
        self._unanswered: range | None = None
        self._repeatable: list[range] = []

    def step(self) -> None:
        if self.history.owed > OWED_MAX:
            # One event now and then, since what is owed may have been lost.
            time.sleep(REST)
            if self.dice.random() > 0.01:
                return
        if not self.connect():
            return
        if self._unanswered:
            # Asking again must find the first copy, if there is one, and store no second.
            if self.publish(self._unanswered, is_keyed=True) == CONFIRMED:
                self._unanswered = None
        elif self._repeatable and self.dice.random() < REPEATED_SHARE:
            fate = self.publish(self.dice.choice(self._repeatable), is_keyed=True)
            self.history.count("publishes repeated", fate == CONFIRMED)
        else:
            self._publish_new()

    def _publish_new(self) -> None:
        # At a slow pace a large batch would be followed by a long silence.
        size = int(min(self.dice.choice(SIZES), 1 + self._pace.rate / 20))
        self._pace.wait(size)
        if not self.connect():
            return
        numbers = self.history.begin(self.number, size, time.monotonic())
        is_spoiled = self.dice.random() < SPOILED_SHARE
        is_keyed = self.deduplicates() and not is_spoiled and self.dice.random() < KEYED_SHARE
        fate = self.publish(numbers, is_keyed, is_spoiled)
        if fate == REFUSED:
            self.history.refuse(numbers)
        elif is_keyed and fate == UNKNOWN:
            self._unanswered = numbers
        elif is_keyed:
            # Replacing by chance keeps some that are many restarts old.
            at = self.dice.randrange(REPEATABLE_MAX)
            self._repeatable[at : at + 1] = [numbers]

    def connect(self) -> bool:
        return self.link.connect()

    def deduplicates(self) -> bool:
        return self.history.backend.deduplicates

    def publish(self, numbers: range, is_keyed: bool, is_spoiled: bool = False) -> int:
        """Returns the fate. A spoiled batch ends with an event that the server must refuse."""
        is_single = len(numbers) == 1 and not is_spoiled
        request = self._single(numbers[0], is_keyed) if is_single else self._batch(numbers, is_keyed, is_spoiled)
        answer = self.link.client.send("POST", *request)
        if answer is None:
            self.history.count("publishes cut short")
            return UNKNOWN
        if answer.status >= 300:
            time.sleep(0 if is_spoiled else REST * 5)
            return REFUSED if answer.status < 500 or answer.status == 507 else UNKNOWN
        if is_spoiled:
            self.history.note("refused", f"events {numbers} were taken beside a key that is too long")
            return UNKNOWN
        published = json.loads(answer.body)
        self.history.confirm(numbers, [published["id"]] if is_single else published["ids"])
        self.history.count("publishes")
        return CONFIRMED

    def _single(self, number: int, is_keyed: bool) -> tuple[str, bytes, str]:
        headers = f"Forebay-Key: {events.key(self.number, number)}\r\nForebay-Attr-Kind: {events.kind(number)}\r\n"
        headers += f"Idempotency-Key: {number}\r\n" * is_keyed
        headers += f"Forebay-Delay: {DELAY}\r\n" * (number in self.history.due)
        return f"/v1/topics/{self.link.topic}/events", events.body(number), headers

    def _batch(self, numbers: range, is_keyed: bool, is_spoiled: bool) -> tuple[str, bytes, str]:
        due, delay = self.history.due, f',"delay":"{DELAY}"'.encode()
        items = [
            ITEM
            % (
                b2a_base64(events.body(number), newline=False),
                self.number,
                events.KEYS[number % events.SHAPES],
                number % events.KINDS,
                b',"idempotency_key":"%d"' % number if is_keyed else b"",
                delay if number in due else b"",
            )
            for number in numbers
        ]
        items += [SPOILED_ITEM] * is_spoiled
        return f"/v1/topics/{self.link.topic}/batch", b'{"events":[%b]}' % b",".join(items), ""
