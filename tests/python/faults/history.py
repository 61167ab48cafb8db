"""What producers and consumers saw, and the rules that judge it. Nothing here does I/O."""

import random
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

Fate = Literal["confirmed", "refused", "unknown"]
Ledger = dict[str, int]
BACKLOG = ("lag", "pending", "delayed")
UNDELIVERED = ("filtered", "skipped", "discarded", "lost", "dead")


class Event(NamedTuple):
    """The `number`th event of its key. Its bytes follow from these two, so any delivery can be verified."""

    key: str
    number: int

    def body(self) -> bytes:
        label = f"{self.key} {self.number}\n"
        dice = random.Random(label)
        return label.encode() + dice.randbytes(dice.choice([0, 30, 200, 200, 200, 5000]))

    @staticmethod
    def read(body: bytes) -> "Event | None":
        """None, unless these are exactly some event's bytes."""
        try:
            key, number = body.split(b"\n")[0].decode().split(" ")
            event = Event(key, int(number))
        except ValueError:
            return None
        return event if event.body() == body else None


@dataclass
class Delivery:
    """`taken`: the consumer acknowledged it. `settled`: the server said that it accepted that."""

    event: Event | None
    id: str
    run: int = 0
    taken: bool = False
    settled: bool = False


class Violation(NamedTuple):
    rule: str
    detail: str


@dataclass
class History:
    """`exactly_settled` adds the embedded store's promises: an ack is final, and each event is counted once."""

    exactly_settled: bool
    fates: dict[Event, Fate] = field(default_factory=dict)
    ids: dict[Event, str] = field(default_factory=dict)
    deliveries: dict[str, list[Delivery]] = field(default_factory=lambda: {"push": [], "pull": []})
    ledgers: dict[str, list[Ledger]] = field(default_factory=lambda: {"push": [], "pull": []})
    last_ledgers: dict[str, Ledger] = field(default_factory=dict)

    def missing(self, consumer: str) -> set[Event]:
        taken = {delivery.event for delivery in self.deliveries[consumer] if delivery.taken}
        return {event for event, fate in self.fates.items() if fate == "confirmed" and event not in taken}

    def violations(self) -> list[Violation]:
        """For a history whose backlog has drained."""
        checks = (self._completeness, self._integrity, self.disorder, self._finality, self._accounts)
        return [
            Violation(rule, f"{consumer}: {detail}")
            for consumer in self.deliveries
            for check in checks
            for rule, detail in check(consumer)
        ]

    def counts(self) -> Counter[str]:
        counts = Counter[str](self.fates.values())
        for consumer, deliveries in self.deliveries.items():
            taken = [delivery.event for delivery in deliveries if delivery.taken]
            counts.update(deliveries=len(deliveries), duplicates=len(taken) - len(set(taken)))
            counts.update(ledgers=len(self.ledgers[consumer]))
        return counts

    def _completeness(self, consumer: str) -> Iterator[tuple[str, str]]:
        for event in sorted(self.missing(consumer)):
            yield "missing", f"{event} was confirmed as {self.ids[event]} and never taken"

    def _integrity(self, consumer: str) -> Iterator[tuple[str, str]]:
        for delivery in self.deliveries[consumer]:
            event = delivery.event
            if event is None:
                yield "altered", f"nobody published the bytes of {delivery.id}"
            elif self.fates.get(event, "refused") == "refused":
                yield "refused", f"{event} was refused, and arrived as {delivery.id}"
            elif self.ids.get(event, delivery.id) != delivery.id:
                yield "id", f"{event} was confirmed as {self.ids[event]}, and arrived as {delivery.id}"

    def disorder(self, consumer: str) -> Iterator[tuple[str, str]]:
        latest = defaultdict[str, int](int)
        # The target may read a killed server's last push after the next server's first.
        for delivery in sorted(self.deliveries[consumer], key=lambda delivery: delivery.run):
            # A publish that was never answered may be stored after its producer's next one.
            if (event := delivery.event) and self.fates.get(event) == "confirmed":
                if event.number < latest[event.key]:
                    yield "order", f"{event} arrived after number {latest[event.key]}"
                latest[event.key] = max(latest[event.key], event.number)

    def _finality(self, consumer: str) -> Iterator[tuple[str, str]]:
        settled = set[str]()
        for delivery in self.deliveries[consumer] if self.exactly_settled else []:
            if delivery.id in settled:
                yield "ack", f"{delivery.event} came back after its ack was accepted"
            if delivery.settled:
                settled.add(delivery.id)

    def _accounts(self, consumer: str) -> Iterator[tuple[str, str]]:
        for ledger in self.ledgers[consumer]:
            if ledger["received"] != sum(ledger[count] for count in ("acked", *BACKLOG, *UNDELIVERED)):
                yield "ledger", f"{ledger} does not balance"
        last = self.last_ledgers[consumer]
        taken = len({delivery.event for delivery in self.deliveries[consumer] if delivery.taken})
        if any(last[count] for count in (*BACKLOG, *UNDELIVERED)) or (self.exactly_settled and last["acked"] != taken):
            yield "ledger", f"{taken} events were taken, but the ledger ends as {last}"
