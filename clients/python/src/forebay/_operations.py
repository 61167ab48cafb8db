"""What an operator asks and does: search, history and repair. Answers are the server's JSON."""

import base64
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, TypedDict, Unpack
from urllib.parse import quote, urlencode

from ._events import NewEvent, to_wire
from ._findings import Finding
from ._http import Transport
from ._time import Time, time_text

Json = dict[str, Any]
PAGE_SIZE = 1000
# A purge reads every selected dead letter before it answers.
REPAIR_WAIT_SECONDS = 600


class Period(TypedDict, total=False):
    """A time is a `datetime`, RFC 3339 text, or a duration that means so long ago."""

    since: Time
    until: Time


class Search(Period, total=False):
    key: str
    filter: str


class EventSelection(Search, total=False):
    ids: Sequence[str]


class Selection(EventSelection, total=False):
    """Every field that is given must hold. An empty `ids` selects nothing."""

    error: str
    cause: str
    status: int
    group: str


class Operations:
    _transport: Transport

    def search(self, topic: str, **search: Unpack[Search]) -> Iterator[Json]:
        """The topic's matching events, oldest first, each with its exact bytes as `body`. Nothing is consumed."""
        return map(_with_body, self._pages(f"{topic_path(topic)}/events", "events", {**search, "encoding": "base64"}))

    def trace(self, topic: str, event_id: str) -> Json:
        """One event, and where it stands and what it went through in each subscription."""
        return _with_body(self._get(f"{topic_path(topic)}/events/{quote(event_id, '')}", {"encoding": "base64"}))

    def attempts(
        self,
        subscription: str,
        *,
        event: str | None = None,
        key: str | None = None,
        outcome: str | None = None,
        cause: str | None = None,
        **period: Unpack[Period],
    ) -> Iterator[Json]:
        """The recorded tries, newest first."""
        query = {**given(event=event, key=key, outcome=outcome, cause=cause), **period}
        return self._pages(f"{subscription_path(subscription)}/attempts", "attempts", query)

    def timeline(self, subscription: str, **period: Unpack[Period]) -> Json:
        """Its counts over time as `points`, with `notes` and `gaps`."""
        return self._get(f"{subscription_path(subscription)}/timeline", period)

    def findings(self, *, since: Time | None = None) -> list[Finding]:
        """What is wrong: each cause, then its symptoms. With `since`, also what has cleared since then."""
        return list(self._get("/v1/findings", given(since=since))["findings"])

    def sources(self) -> list[Json]:
        """The sources of webhooks, with what has come in since the server started."""
        return list(self._get("/v1/sources", {})["sources"])

    def audit(
        self,
        *,
        subject: str | None = None,
        action: str | None = None,
        actor: str | None = None,
        **period: Unpack[Period],
    ) -> Iterator[Json]:
        """Who changed what, newest first."""
        return self._pages("/v1/audit", "entries", {**given(subject=subject, action=action, actor=actor), **period})

    def dead_letters(self, subscription: str, **selection: Unpack[Selection]) -> Iterator[Json]:
        """The selected dead letters, oldest first, each with its exact bytes as `body`."""
        return map(_with_body, self._pages(_letters(subscription), "events", {**selection, "encoding": "base64"}))

    def dead_letter_summary(self, subscription: str, **selection: Unpack[Selection]) -> list[Json]:
        """The selected dead letters in groups by cause and error, largest first."""
        return list(self._get(f"{_letters(subscription)}/summary", selection)["groups"])

    def redrive(
        self,
        subscription: str,
        *,
        rate: float | None = None,
        data: object = None,
        dry_run: bool = False,
        at_most: int | None = None,
        **selection: Unpack[Selection],
    ) -> Json:
        """Returns the selected dead letters to the backlog. With exactly one id, `data` replaces that event's body."""
        body = {} if data is None else to_wire(NewEvent(data))
        options = given(rate=rate, dry_run=dry_run, at_most=at_most)
        return self._act("POST", f"{_letters(subscription)}/redrive", selection, options | body)

    def purge(
        self, subscription: str, *, dry_run: bool = False, at_most: int | None = None, **selection: Unpack[Selection]
    ) -> Json:
        """Deletes the selected dead letters."""
        return self._act("DELETE", _letters(subscription), selection, given(dry_run=dry_run, at_most=at_most))

    def replay(
        self,
        subscription: str,
        *,
        rate: float | None = None,
        dry_run: bool = False,
        at_most: int | None = None,
        **selection: Unpack[EventSelection],
    ) -> Json:
        """Delivers the selected finished events again. It needs `since` or `ids`."""
        options = given(rate=rate, dry_run=dry_run, at_most=at_most)
        return self._act("POST", f"{subscription_path(subscription)}/replay", selection, options)

    def stop_repair(self, subscription: str, repair_id: str) -> Json:
        """Stops a redrive or a replay that is listed under `repairs` in the status."""
        path = f"{subscription_path(subscription)}/repairs/{quote(repair_id, '')}"
        return dict(self._transport.request("DELETE", path))

    def _act(self, method: str, path: str, selection: Mapping[str, object], options: dict[str, object]) -> Json:
        return dict(self._transport.request(method, path, _fields(selection) | options, REPAIR_WAIT_SECONDS))

    def _get(self, path: str, query: Mapping[str, object]) -> Json:
        texts = {name: ",".join(value) if isinstance(value, list) else value for name, value in _fields(query).items()}
        return dict(self._transport.request("GET", f"{path}?{urlencode(texts)}"))

    def _pages(self, path: str, field: str, query: Mapping[str, object]) -> Iterator[Json]:
        after = None
        while True:
            page = self._get(path, {**query, **given(limit=PAGE_SIZE, after=after)})
            yield from page[field]
            if (after := page["next"]) is None:
                return


def subscription_path(subscription: str) -> str:
    return f"/v1/subscriptions/{quote(subscription, '')}"


def topic_path(topic: str) -> str:
    return f"/v1/topics/{quote(topic, '')}"


def given(**fields: object) -> dict[str, object]:
    return {name: value for name, value in fields.items() if value is not None}


def _letters(subscription: str) -> str:
    return f"{subscription_path(subscription)}/dead-letters"


def _fields(fields: Mapping[str, Any]) -> dict[str, Any]:
    """`None` is refused, since leaving a field out would widen a selection."""
    written: dict[str, Any] = {}
    for name, value in fields.items():
        if value is None:
            raise TypeError(f"{name} cannot be None; leave it out to select any")
        if name == "ids" and isinstance(value, str):
            raise TypeError("ids must be a list of ids, not one")
        if name in ("since", "until"):
            written[name] = time_text(value)
        else:
            written[name] = list(value) if name == "ids" else value
    return written


def _with_body(event: Json) -> Json:
    event["body"] = base64.b64decode(event.pop("base64"))
    return event
