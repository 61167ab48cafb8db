"""What producers and consumers saw, and the rules that judge it. Nothing here does I/O.

Each delivery is judged as it comes, so an event costs 14 bytes however often it is delivered."""

import threading
from array import array
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from faults.backends import Backend
from faults.events import CONSUMERS, DELAY_SECONDS, DELAYED_EVERY, DIGITS, KEYS, KINDS, SHAPES, TAILS, Consumer

Ledger = dict[str, int]
BACKLOG = ("lag", "pending", "delayed")
UNDELIVERED = ("skipped", "discarded", "lost", "dead")
VIOLATIONS_KEPT = 20

# The fate of a publish.
UNKNOWN, CONFIRMED, REFUSED = range(3)
# Where an event stands with a consumer. It is TAKEN once the consumer has acknowledged it, and SETTLED once the server
# has accepted that. It is ASKED_AGAIN while a replay of it is unanswered.
UNWANTED, WAITING, ASKED_AGAIN, TAKEN, SETTLED = range(5)


class Violation(NamedTuple):
    rule: str
    detail: str


def positions(values: bytearray, value: int) -> Iterator[int]:
    at = -1
    while (at := values.find(value, at + 1)) >= 0:
        yield at


class Account:
    """One consumer's part of the history."""

    def __init__(self, consumer: Consumer) -> None:
        self.is_ordered = consumer.is_ordered
        self.pattern = bytes(WAITING if consumer.wants(kind) else UNWANTED for kind in range(KINDS))
        self.states = bytearray()
        self.latest_by_key: dict[int, int] = {}
        self.takes = self.replays = 0
        self.last_ledger: Ledger = {}

    def finished(self) -> int:
        """How many acks its ledger must have counted."""
        return self.states.count(TAKEN) + self.states.count(SETTLED) + self.replays

    def replayed(self) -> int:
        """Those that were asked for again, less those for which that came to nothing."""
        return self.replays - self.states.count(ASKED_AGAIN)


class History:
    """Events are numbered from 0. `owed` is how many deliveries of confirmed events have yet to be taken."""

    def __init__(self, backend: Backend) -> None:
        self.backend, self.lock = backend, threading.RLock()
        self.accounts = {name: Account(consumer) for name, consumer in CONSUMERS.items()}
        self.fates, self.producers, self.id_hashes = bytearray(), bytearray(), array("q")
        self.due: dict[int, float] = {}
        self.confirmed = self.owed = self.revision = 0
        self._counts, self._broken = Counter[str](), Counter[str]()
        self.noted: list[Violation] = []

    def count(self, name: str, more: int = 1) -> None:
        with self.lock:
            self._counts[name] += more

    def note(self, rule: str, detail: str) -> None:
        with self.lock:
            self._broken[rule] += 1
            if self._broken[rule] <= VIOLATIONS_KEPT:
                self.noted.append(Violation(rule, detail))

    def begin(self, producer: int, size: int, now: float) -> range:
        """Numbers the events of a publish that is about to be sent. A producer sends one at a time."""
        with self.lock:
            events = range(len(self.fates), len(self.fates) + size)
            self.fates += bytes([UNKNOWN]) * size
            self.producers += bytes([producer]) * size
            self.id_hashes.frombytes(bytes(8 * size))
            for account in self.accounts.values():
                account.states += (account.pattern * (size // KINDS + 2))[events.start % KINDS :][:size]
            if self.backend.delays:
                self.due |= dict.fromkeys(events[-events.start % DELAYED_EVERY :: DELAYED_EVERY], now + DELAY_SECONDS)
        return events

    def refuse(self, events: range) -> None:
        with self.lock:
            self.fates[events.start : events.stop] = bytes([REFUSED]) * len(events)

    def confirm(self, events: range, ids: list[str]) -> None:
        """Also for the answer to a repeat, which must have the same ids."""
        span = slice(events.start, events.stop)
        with self.lock:
            for number, id in zip(events, ids, strict=True):
                if self.id_hashes[number] not in (0, hash(id)):
                    self.note("id", f"event {number} was confirmed as {id}, and had another id before")
                self.id_hashes[number] = hash(id)
            if self.fates[events.start] != CONFIRMED:
                self.fates[span] = bytes([CONFIRMED]) * len(events)
                self.confirmed += len(events)
                self.owed += sum(account.states[span].count(WAITING) for account in self.accounts.values())

    def deliver(self, consumer: str, bodies: Iterable[bytes], ids: list[str], now: float) -> list[int | None]:
        """Returns the events' numbers, with None for bytes that nobody published."""
        account, numbers = self.accounts[consumer], list[int | None]()
        states, latest, hashes, due = account.states, account.latest_by_key, self.id_hashes, self.due
        with self.lock:
            self._counts["deliveries"] += len(ids)
            for body, id in zip(bodies, ids, strict=True):
                number = int(body[:DIGITS]) if body[:DIGITS].isdigit() else len(states)
                if number >= len(states) or body[DIGITS:] != TAILS[number % SHAPES]:
                    self.note("altered", f"{consumer}: nobody published the bytes of {id}")
                    numbers.append(None)
                    continue
                numbers.append(number)
                if hashes[number] != hash(id):
                    if hashes[number]:
                        self.note("id", f"{consumer}: event {number} arrived as {id}, and had another id before")
                    hashes[number] = hash(id)
                if states[number] == UNWANTED:
                    self.note("unwanted", f"{consumer}: its match or filter rejects event {number}, {id}")
                elif states[number] == SETTLED and self.backend.is_exact:
                    self.note("ack", f"{consumer}: event {number}, {id}, came back after its ack was accepted")
                if number in due:
                    if now < due[number]:
                        self.note("early", f"{consumer}: event {number}, {id}, came {due[number] - now:.4f} s early")
                elif account.is_ordered:
                    key = KEYS[number % SHAPES] << 8 | self.producers[number]
                    if number >= latest.get(key, 0):
                        latest[key] = number
                    # A publish that was never answered may be stored after its producer's next one. And where an ack
                    # is not final, any event that was taken may be repeated.
                    elif self.fates[number] == CONFIRMED and (self.backend.is_exact or states[number] < TAKEN):
                        self.note("order", f"{consumer}: event {number}, {id}, arrived after {latest[key]} of its key")
        return numbers

    def take(self, consumer: str, numbers: list[int]) -> None:
        account = self.accounts[consumer]
        with self.lock:
            account.takes += len(numbers)
            for number in numbers:
                if (state := account.states[number]) >= TAKEN:
                    self._counts["repeats"] += 1
                elif state != UNWANTED:
                    account.states[number] = TAKEN
                    self.owed -= state == WAITING and self.fates[number] == CONFIRMED

    def settle(self, consumer: str, numbers: list[int]) -> None:
        states = self.accounts[consumer].states
        with self.lock:
            for number in numbers:
                if states[number] == TAKEN:
                    states[number] = SETTLED

    def ask_replay(self, consumer: str, numbers: list[int]) -> None:
        """Of settled events, which may now come again."""
        account = self.accounts[consumer]
        with self.lock:
            account.replays += len(numbers)
            for number in numbers:
                account.states[number] = ASKED_AGAIN

    def confirm_replay(self, consumer: str, numbers: list[int], replayed: int) -> None:
        """Now they must."""
        states = self.accounts[consumer].states
        with self.lock:
            if replayed != len(numbers):
                self.note("replay", f"{consumer}: {replayed} were replayed of the finished events {numbers}")
            for number in numbers:
                if states[number] == ASKED_AGAIN:
                    states[number] = WAITING
                    self.owed += self.fates[number] == CONFIRMED

    def see_ledger(self, consumer: str, ledger: Ledger) -> None:
        self.count("ledgers")
        if ledger["received"] != sum(ledger[count] for count in ("acked", "filtered", *BACKLOG, *UNDELIVERED)):
            self.note("ledger", f"{consumer}: {ledger} does not balance")

    def see_revision(self, shown: int) -> None:
        """`revision` is that of the last change of definition that was confirmed."""
        if shown < self.revision:
            self.note("definition", f"revision {self.revision} was confirmed, and then the server had {shown}")

    def missing(self, consumer: str) -> list[int]:
        """Where the ledger is exact, an unanswered event that reached one consumer is owed to the others too."""
        seen = self.id_hashes if self.backend.is_exact else bytes(len(self.fates))
        waiting = positions(self.accounts[consumer].states, WAITING)
        return [number for number in waiting if self.fates[number] == CONFIRMED or seen[number]]

    def violations(self) -> list[Violation]:
        """For a history whose backlog has drained. It gives only the first few of each rule."""
        arrived = [number for number in positions(self.fates, REFUSED) if self.id_hashes[number]]
        found = [
            Violation("refused", f"event {number} was refused, and arrived") for number in arrived[:VIOLATIONS_KEPT]
        ]
        for name, account in self.accounts.items():
            if missing := self.missing(name):
                found.append(Violation("missing", f"{name}: {len(missing)} never taken: {missing[:VIOLATIONS_KEPT]}"))
            expected = dict.fromkeys((*BACKLOG, *UNDELIVERED), 0)
            if self.backend.is_exact:
                expected |= {
                    "acked": account.finished(),
                    "received": self.accounts["all"].finished() + account.replayed(),
                }
            if not expected.items() <= account.last_ledger.items():
                found.append(Violation("ledger", f"{name}: it ends as {account.last_ledger}, not with {expected}"))
        return self.noted + found

    def counts(self) -> Counter[str]:
        stored = sum(1 for number in positions(self.fates, UNKNOWN) if self.id_hashes[number])
        return self._counts + Counter(
            {
                "events confirmed": self.confirmed,
                "events refused": self.fates.count(REFUSED),
                "events stored without an answer": stored,
                "events delayed": sum(self.fates[number] == CONFIRMED for number in self.due),
            }
        )
