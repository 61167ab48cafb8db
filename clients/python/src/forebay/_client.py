"""The HTTP API, a method for each route that a producer or consumer needs."""

import logging
import os
import time
import uuid
from collections.abc import Iterable, Mapping, Sequence
from datetime import timedelta
from pathlib import Path
from typing import Any, NamedTuple

from ._endpoints import Endpoints
from ._errors import ForebayError
from ._events import Event, NewEvent, from_wire, to_wire
from ._http import Transport
from ._operations import given, subscription_path, topic_path
from ._time import Duration, backoff, duration_text, optional_duration_text

DEFAULT_URL = "http://127.0.0.1:4710"
RECEIPTS_MAX = 10_000


class Settled(NamedTuple):
    """How many of a call's receipts were good. One is stale once its lease ran out, and after a seek or a restart."""

    accepted: int
    stale: int


class Client(Endpoints):
    """A connection to one server. Safe to share between threads.

    `url`, `token` and `ca_file` default to FOREBAY_URL, FOREBAY_TOKEN (or the file FOREBAY_TOKEN_FILE) and
    FOREBAY_CA_FILE. `timeout` limits one request, and `retry_for` all the tries of one publish; both are seconds.
    """

    def __init__(
        self,
        url: str | None = None,
        *,
        token: str | None = None,
        ca_file: str | os.PathLike[str] | None = None,
        timeout: float = 30,
        retry_for: float = 30,
    ) -> None:
        self._transport = Transport(
            url or os.environ.get("FOREBAY_URL") or DEFAULT_URL,
            (token or _token_of_environment()).strip(),
            os.fspath(ca_file) if ca_file else os.environ.get("FOREBAY_CA_FILE"),
            timeout,
        )
        self._retry_for = retry_for
        self._topics_without_dedup: set[str] = set()

    def __enter__(self) -> "Client":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Closes idle connections."""
        self._transport.close()

    def publish(
        self,
        topic: str,
        data: object,
        *,
        key: str | None = None,
        idempotency_key: str | None = None,
        delay: Duration | None = None,
        content_type: str | None = None,
        attributes: Mapping[str, str] | None = None,
    ) -> str:
        """Stores one event and returns its id. `bytes` go as they are, `str` as text, and anything else as JSON."""
        event = NewEvent(
            data,
            key=key,
            idempotency_key=idempotency_key,
            delay=delay,
            content_type=content_type,
            attributes=attributes,
        )
        return self.publish_batch(topic, [event])[0]

    def publish_batch(self, topic: str, events: Iterable[object]) -> list[str]:
        """Stores up to 10,000 events in one request and returns their ids. Each is a `NewEvent`, or just its data."""
        entries = [to_wire(event if isinstance(event, NewEvent) else NewEvent(event)) for event in events]
        if not entries:
            return []
        if not self._retry_for or topic in self._topics_without_dedup:
            return self._store(topic, entries)
        batch = uuid.uuid4().hex
        keyed = [{"idempotency_key": f"{batch}-{index}"} | entry for index, entry in enumerate(entries)]
        try:
            return self._store(topic, keyed)
        except ForebayError as error:
            if error.status != 422 or "idempotency" not in error.detail:
                raise
        # Some brokers keep no idempotency keys. Only success proves that they were the cause of the refusal.
        ids = self._store(topic, entries)
        self._topics_without_dedup.add(topic)
        return ids

    def _store(self, topic: str, entries: list[dict[str, object]]) -> list[str]:
        repeatable = all("idempotency_key" in entry for entry in entries)
        deadline, waits, maybe_stored = time.monotonic() + self._retry_for, backoff(), False
        while True:
            try:
                answer = self._transport.request("POST", f"{topic_path(topic)}/batch", {"events": entries})
                return list(answer["ids"])
            except ForebayError as error:
                maybe_stored = error.outcome_unknown = maybe_stored or error.outcome_unknown
                wait = error.retry_after or next(waits)
                if not error.transient or (maybe_stored and not repeatable) or time.monotonic() + wait > deadline:
                    raise
            time.sleep(wait)

    def subscribe(self, subscription: str, topics: str | Sequence[str], **settings: object) -> None:
        """Creates the subscription, or changes just these settings of it. `None` removes one."""
        _log_warnings(self._transport.request("PATCH", subscription_path(subscription), _table(topics, settings)))

    def replace_subscription(self, subscription: str, topics: str | Sequence[str], **settings: object) -> None:
        """Creates the subscription, or replaces all its settings and keeps its place."""
        _log_warnings(self._transport.request("PUT", subscription_path(subscription), _table(topics, settings)))

    def status(self, subscription: str) -> dict[str, Any]:
        """The subscription's status: its state, ledger, lag in seconds and settings."""
        return dict(self._transport.request("GET", subscription_path(subscription)))

    def pull(
        self,
        subscription: str,
        *,
        max: int | None = None,
        wait: float = 0,
        lease: Duration | None = None,
        ack: Sequence[str] = (),
    ) -> list[Event]:
        """Acknowledges the receipts in `ack`, then leases events, waiting up to `wait` seconds for a first one."""
        lease = optional_duration_text(lease)
        options = given(max=max, wait=duration_text(wait), lease=lease, ack=_listed(ack), encoding="base64")
        answer = self._transport.request("POST", f"{subscription_path(subscription)}/pull", options, wait)
        return [from_wire(event) for event in answer["events"]]

    def ack(self, subscription: str, receipts: Sequence[str]) -> Settled:
        """Finishes events, durably."""
        return self._settle(subscription, "ack", receipts)

    def nack(
        self,
        subscription: str,
        receipts: Sequence[str],
        *,
        reason: str | None = None,
        delay: Duration | None = None,
        unavailable: bool = False,
    ) -> Settled:
        """Fails events. `delay` replaces the backoff; `unavailable` blames the consumer and not the event."""
        delay = optional_duration_text(delay)
        return self._settle(subscription, "nack", receipts, reason=reason, delay=delay, unavailable=unavailable)

    def extend(self, subscription: str, receipts: Sequence[str], lease: Duration | None = None) -> Settled:
        """Starts the events' leases afresh."""
        return self._settle(subscription, "extend", receipts, lease=optional_duration_text(lease))

    def release(self, subscription: str, receipts: Sequence[str]) -> Settled:
        """Gives events back untried: they keep their places and spend no attempt."""
        return self._settle(subscription, "release", receipts)

    def _settle(self, subscription: str, action: str, receipts: Sequence[str], **options: object) -> Settled:
        receipts = _listed(receipts)
        accepted = stale = 0
        for start in range(0, len(receipts), RECEIPTS_MAX):
            body = given(receipts=receipts[start : start + RECEIPTS_MAX], **options)
            answer = self._transport.request("POST", f"{subscription_path(subscription)}/{action}", body)
            accepted, stale = accepted + answer["accepted"], stale + answer["stale"]
        return Settled(accepted, stale)


def _table(topics: str | Sequence[str], settings: Mapping[str, object]) -> dict[str, object]:
    table = {name: _setting(value) for name, value in settings.items()}
    return table | {"topics": [topics] if isinstance(topics, str) else list(topics)}


def _setting(value: object) -> object:
    if isinstance(value, list | tuple):
        return [_setting(item) for item in value]
    return duration_text(value) if isinstance(value, timedelta) else value


def _token_of_environment() -> str:
    file = os.environ.get("FOREBAY_TOKEN_FILE")
    return os.environ.get("FOREBAY_TOKEN") or (Path(file).read_text("utf-8-sig") if file else "")


def _listed(receipts: Sequence[str]) -> list[str]:
    if isinstance(receipts, str):
        raise TypeError("receipts must be a list of receipts, not one")
    return list(receipts)


def _log_warnings(status: Mapping[str, Any]) -> None:
    for warning in status.get("warnings", ()):
        logging.getLogger("forebay").warning("%s", warning)
