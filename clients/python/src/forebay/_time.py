"""Durations as the server writes them, and the waits between tries."""

import random
import re
from collections.abc import Iterator
from datetime import datetime, timedelta

Duration = float | timedelta | str
"""Seconds, a timedelta, or text such as "250ms"."""

Time = datetime | Duration
"""A moment: a datetime, RFC 3339 text, or a duration that means so long ago."""

# By the first letters of a unit's name, of which the longer must come first.
_BELOW_A_SECOND = {"n": 1e-9, "u": 1e-6, "µ": 1e-6, "ms": 1e-3, "mil": 1e-3}
_UNIT_SECONDS = _BELOW_A_SECOND | {
    "y": 31_557_600,
    "mo": 2_630_016,
    "w": 604_800,
    "d": 86_400,
    "h": 3600,
    "m": 60,
    "s": 1,
}
_TERM = re.compile(rf"([\d.]+)({'|'.join(_UNIT_SECONDS)})")


def duration_text(duration: Duration) -> str:
    if isinstance(duration, str):
        return duration
    seconds = duration.total_seconds() if isinstance(duration, timedelta) else duration
    return f"{round(seconds * 1000)}ms"


def optional_duration_text(duration: Duration | None) -> str | None:
    return None if duration is None else duration_text(duration)


def time_text(time: Time) -> str:
    if not isinstance(time, datetime):
        return duration_text(time)
    if time.tzinfo is None:
        raise ValueError("a datetime needs a time zone, such as datetime.UTC")
    return time.isoformat()


def duration_seconds(text: str) -> float:
    """Reads a duration from a status, which spells it as its author did: "1m 30s", or "90 seconds"."""
    return sum(float(count) * _UNIT_SECONDS[unit] for count, unit in _TERM.findall("".join(text.split())))


def backoff() -> Iterator[float]:
    """Seconds to wait after each failure in a row. Jitter keeps clients from returning all at once."""
    ceiling = 0.1
    while True:
        yield random.uniform(ceiling / 2, ceiling)
        ceiling = min(ceiling * 2, 5)
