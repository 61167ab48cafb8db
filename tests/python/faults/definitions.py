"""A load's topic and subscriptions, which keep changing through the file and over HTTP, and choose the same events."""

import signal
import time
from contextlib import suppress
from http.client import HTTPException
from typing import Any

from faults.events import CONSUMERS
from faults.link import Link
from harness import Server, toml_table, until

IN_FILE, OVER_HTTP = ("all", "filtered"), ("matched", "repaired")
PATIENT = {"max_attempts": 1_000_000, "retry_delay": "10ms", "max_retry_delay": "50ms", "breaker_threshold": 0}
# Enough that what a replay has selected is still there when it gets to it.
EVENTS_KEPT = 200_000
INTERVAL = 0.1


class Definitions:
    """`broker` is a URL, or None for the servers' store. `overrides` are settings for every subscription."""

    def __init__(
        self, link: Link, servers: list[Server], broker: str | None, target: str, overrides: dict[str, Any]
    ) -> None:
        self.link, self._servers, self._broker, self._target, self._overrides = link, servers, broker, target, overrides
        self._revision = 0

    def write_file(self) -> None:
        topic = {"max_events": EVENTS_KEPT} if self.link.history.backend.trims else {}
        tables = [toml_table(f"topics.{self.link.topic}", **topic | ({"backend": "broker"} if self._broker else {}))]
        tables += [toml_table("backends.broker", url=self._broker)] if self._broker else []
        tables += [toml_table(f"subscriptions.{self.link.topic}-{name}", **self._settings(name)) for name in IN_FILE]
        for server in self._servers:
            (server.folder / "next.toml").write_text("\n".join(tables))
            (server.folder / "next.toml").replace(server.folder / "forebay.toml")

    def create(self) -> None:
        for name in OVER_HTTP:
            until(lambda name=name: self.link.ask("PUT", self.link.route(name), self._settings(name)), name)

    def step(self) -> None:
        self.link.dice.choices([self._reload, self._change, self._come_or_go], [3, 3, 1])[0]()
        time.sleep(INTERVAL)

    def _reload(self) -> None:
        self.write_file()
        for server in self._servers:
            # Only a process that has answered is sure to handle the signal.
            process = server.process
            with suppress(OSError, HTTPException):
                server.http("GET", "/livez")
                process.send_signal(signal.SIGHUP)

    def _change(self) -> None:
        # One of several servers may be 2 s behind.
        if len(self._servers) == 1:
            self.check_revision()
        self._revision += 1
        settings = self._settings("matched") | {"labels": {"revision": str(self._revision)}}
        if self.link.ask("PUT", self.link.route("matched"), settings):
            self.link.history.revision = self._revision
            self.link.history.count("changes of definition")

    def _come_or_go(self) -> None:
        """Creates or deletes a subscription that nobody consumes."""
        link, route = self.link, self.link.route("passing")
        if link.ask("DELETE", route) is not None:
            link.history.count("subscriptions deleted")
        elif link.ask("PUT", route, {"topics": [link.topic], "start": "latest", "match": {"kind": "5*"}}):
            link.history.count("subscriptions created")

    def shown_revision(self) -> int | None:
        status = self.link.status("matched")
        return int((status["settings"]["labels"] or {}).get("revision", 0)) if status else None

    def check_revision(self) -> None:
        if (shown := self.shown_revision()) is not None:
            self.link.history.see_revision(shown)

    def _settings(self, name: str) -> dict[str, Any]:
        consumer = CONSUMERS[name]
        mode = {"target": self._target + name, "timeout": "10m"} if consumer.is_pushed else {"timeout": "5s"}
        wording = self.link.dice.choice(consumer.wordings)
        return {"topics": [self.link.topic]} | PATIENT | mode | wording | self._overrides
