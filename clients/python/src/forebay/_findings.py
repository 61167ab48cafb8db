"""What the server says is wrong."""

from typing import Literal, TypedDict


class FindingRef(TypedDict):
    code: str
    subject: str


class Finding(FindingRef):
    """Times are RFC 3339. `until` is `None` while it is raised, and `command` is the fix to paste, if there is one."""

    severity: Literal["info", "warning", "critical"]
    subject_kind: Literal["subscription", "topic", "backend", "server"] | None
    what: str
    why: str
    fix: str
    command: str | None
    caused_by: FindingRef | None
    monitored: bool
    since: str
    until: str | None
