"""Events, going out and coming in."""

import base64
import json
from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass, field
from datetime import datetime
from functools import cached_property
from typing import Any

from ._time import Duration, optional_duration_text


def to_json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False, allow_nan=False, separators=(",", ":"))


@dataclass(frozen=True)
class NewEvent:
    """An event to publish. `bytes` go as they are, `str` as UTF-8 text, and anything else as JSON."""

    data: object
    _: KW_ONLY
    key: str | None = None
    idempotency_key: str | None = None
    delay: Duration | None = None
    content_type: str | None = None
    attributes: Mapping[str, str] | None = None


def to_wire(event: NewEvent) -> dict[str, object]:
    """One entry of a batch."""
    body: dict[str, object]
    if isinstance(event.data, bytes | bytearray | memoryview):
        body = {"base64": base64.b64encode(event.data).decode()}
    elif isinstance(event.data, str):
        body = {"text": event.data}
    else:
        body = {"text": to_json(event.data), "content_type": "application/json"}
    options = {
        "key": event.key,
        "idempotency_key": event.idempotency_key,
        "delay": optional_duration_text(event.delay),
        "content_type": event.content_type,
        "attributes": dict(event.attributes) if event.attributes else None,
    }
    return body | {name: value for name, value in options.items() if value is not None}


@dataclass
class Event:
    """One try of one event."""

    id: str
    """The same on every delivery."""
    topic: str
    partition: int
    key: str | None
    attempt: int
    """Starts at 1."""
    content_type: str | None
    attributes: dict[str, str]
    body: bytes
    """The exact bytes that were published."""
    receipt: str
    _published_at: str = field(repr=False)

    @cached_property
    def data(self) -> Any:
        """The body, parsed as JSON."""
        return json.loads(self.body)

    @property
    def text(self) -> str:
        """The body, read as UTF-8."""
        return self.body.decode()

    @property
    def published_at(self) -> datetime:
        return datetime.fromisoformat(self._published_at)


def from_wire(pulled: dict[str, Any]) -> Event:
    """One entry of a pull that asked for base64."""
    return Event(
        pulled["id"],
        pulled["topic"],
        pulled["partition"],
        pulled.get("key"),
        pulled["attempt"],
        pulled.get("content_type"),
        pulled.get("attributes") or {},
        base64.b64decode(pulled["base64"]),
        pulled["receipt"],
        pulled["published_at"],
    )
