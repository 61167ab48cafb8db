"""Three servers on one PostgreSQL with a synchronous standby. Some of the producers call forebay.publish."""

import itertools
import json
import time
from collections.abc import Iterator
from contextlib import ExitStack
from datetime import timedelta
from pathlib import Path

import psycopg

from faults import backends, events
from faults.history import CONFIRMED, REFUSED, UNKNOWN
from faults.kills import PAUSE_SECONDS_MAX, Killer
from faults.link import REST, Link
from faults.producers import Pace, Producer
from faults.workload import Workload
from harness import Server, until
from postgres_harness import Cluster, control, sql

SERVERS = 3
SQL_PRODUCERS = 2
PUBLISH = """
SELECT forebay.publish(%s, body, key => key, attributes => attributes::jsonb, delay => delay)
FROM unnest(%b::bytea[], %b::text[], %b::text[], %b::interval[]) AS event (body, key, attributes, delay)
"""


class Database:
    """`url` names both hosts. What was confirmed is on both, so a failover may lose none of it."""

    def __init__(self, stack: ExitStack) -> None:
        self.primary = Cluster.add(stack, "postgres")
        sql(self.primary.url, "ALTER SYSTEM SET synchronous_standby_names = 'standby'")
        self.standby = Cluster.add(stack, "standby", self.primary.name)
        sql(self.primary.url, "SELECT pg_reload_conf()")
        self._await_standby()
        hosts = ",".join(each.url.split("@")[1].split("/")[0] for each in (self.primary, self.standby))
        self.url = f"postgres://postgres@{hosts}/postgres?target_session_attrs=read-write"

    def _await_standby(self) -> None:
        in_step = "SELECT 1 FROM pg_stat_replication WHERE sync_state = 'sync' AND state = 'streaming'"
        until(lambda: sql(self.primary.url, in_step), "the standby to catch up")

    def crash(self) -> None:
        backends.crash(self.primary.name)
        self._await_standby()

    def fail_over(self) -> None:
        control("kill", self.primary.name)
        control("promote", self.standby.name)
        self.primary, self.standby = self.standby, self.primary
        control("follow", self.standby.name, self.primary.name)
        self._await_standby()


class CommitOrder:
    """Tells when a transaction commits after one that published later."""

    def __init__(self) -> None:
        self.turns: Iterator[int] = itertools.count()
        self._latest = 0

    def is_late(self, turn: int) -> bool:
        self._latest = max(turn, self._latest)
        return turn < self._latest


class SqlProducer(Producer):
    def __init__(self, link: Link, number: int, pace: Pace, url: str, order: CommitOrder) -> None:
        super().__init__(link, number, pace)
        self._url, self._order = url, order
        self.connection: psycopg.Connection | None = None

    def connect(self) -> bool:
        try:
            if self.connection is None or self.connection.closed:
                self.connection = psycopg.connect(self._url, connect_timeout=5)
        except psycopg.OperationalError:
            time.sleep(REST * 10)
            return False
        return True

    def deduplicates(self) -> bool:
        # The id that a repeat returns names no event.
        return False

    def publish(self, numbers: range, is_keyed: bool, is_spoiled: bool = False) -> int:
        """A spoiled transaction is rolled back. Some stay open for a while, so that later ones commit first."""
        assert self.connection
        delay, fate = timedelta(seconds=events.DELAY_SECONDS), REFUSED
        columns = [
            [events.body(number) for number in numbers],
            [events.key(self.number, number) for number in numbers],
            [json.dumps({"kind": events.kind(number)}) for number in numbers],
            [delay if number in self.history.due else None for number in numbers],
        ]
        try:
            ids = [id for (id,) in self.connection.execute(PUBLISH, [self.link.topic, *columns])]
            turn = next(self._order.turns)
            time.sleep(self.dice.choice([0, 0, 0, 0.05]))
            if is_spoiled:
                self.connection.rollback()
                self.history.count("rollbacks")
                return fate
            fate = UNKNOWN
            self.connection.commit()
        except psycopg.OperationalError:
            self.connection.close()
            return fate
        self.history.confirm(numbers, ids)
        self.history.count("commits in SQL")
        self.history.count("commits out of order", self._order.is_late(turn))
        return CONFIRMED


class SqlWorkload(Workload):
    def __init__(self, folder: Path, database: Database, seed: int, rate: float) -> None:
        servers = [Server(folder / f"server-{number}") for number in range(SERVERS)]
        for server in servers:
            server.folder.mkdir()
            server.flags = ["--store", database.url]
        super().__init__(servers, seed, rate, backend="postgres")
        self.database, self._order, self._in_sql = database, CommitOrder(), list[SqlProducer]()

    def producer(self, number: int) -> Producer:
        if number >= SQL_PRODUCERS:
            return super().producer(number)
        self._in_sql.append(SqlProducer(self.link(), number, self.pace, self.database.url, self._order))
        return self._in_sql[-1]

    def _drained(self) -> bool:
        return not sql(self.database.url, "SELECT * FROM forebay.staged()") and super()._drained()

    def close(self) -> None:
        super().close()
        for producer in self._in_sql:
            if producer.connection:
                producer.connection.close()


class DatabaseKiller(Killer):
    load: SqlWorkload

    def strike(self) -> None:
        """Now and then the database fails too, in each way by turns."""
        load, database = self.load, self.load.database
        if self.counts["kills"] % 25 == 10:
            load.progress()
            fault = ("failovers", "database kills", "database cuts")[self.counts["kills"] // 25 % 3]
            with self.outage(fault):
                if fault == "failovers":
                    database.fail_over()
                elif fault == "database kills":
                    database.crash()
                else:
                    with backends.cut_off(database.primary.name):
                        time.sleep(load.dice.uniform(1, PAUSE_SECONDS_MAX))
        super().strike()
