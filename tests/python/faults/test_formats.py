"""Every version opens every released format whole. A directory under tests/fixtures is never made again."""

import json
import shutil
import sqlite3
from contextlib import closing

import pytest

from faults.format_fixture import start, view
from harness import ROOT, until
from postgres_harness import new_database, run_script


def trimmed(shown, expected):
    """`shown` without the fields that later versions have added."""
    if isinstance(shown, dict) and isinstance(expected, dict):
        return {key: trimmed(value, expected[key]) for key, value in shown.items() if key in expected}
    if isinstance(shown, list) and isinstance(expected, list) and len(shown) == len(expected):
        return list(map(trimmed, shown, expected))
    return shown


FIXTURES = ROOT / "tests/fixtures"
# Each has a data directory's files, or a dump.
NAMES = sorted(str(file.parent.relative_to(FIXTURES)) for file in FIXTURES.rglob("expected.json"))


def marked(names):
    return [pytest.param(name, marks=[pytest.mark.brokers] * ("postgres" in name)) for name in names]


@pytest.fixture(params=marked(NAMES))
def expected(request, server, stack):
    """Starts the server on a copy of the fixture."""
    fixture = FIXTURES / request.param
    if (fixture / "forebay.sql").exists():
        server.flags = ["--store", url := new_database(stack)]
        run_script(url, (fixture / "forebay.sql").read_text())
    else:
        ignored = shutil.ignore_patterns("*.json", "*.toml", "postgres")
        shutil.copytree(fixture, server.folder / "forebay-data", ignore=ignored)
    start(server, (fixture / "forebay.toml").read_text())
    return json.loads((fixture / "expected.json").read_text())


def test_an_old_directory_shows_all_that_it_held(server, expected):
    for name, subscription in expected["subscriptions"].items():
        server.settles(name, **subscription["ledger"])
    assert trimmed(view(server), expected) == expected


def test_an_old_directory_goes_on_from_where_it_stood(server, expected):
    ids = [trace["id"] for trace in expected["topics"]["orders"]["traces"]]
    again = server.http("POST", "/v1/topics/orders/events", b"again", {"Idempotency-Key": "first"})
    assert (again.status, again.json()["id"]) == (200, ids[0])
    assert server.http("POST", "/v1/topics/audit/events", {}).status == 422
    new = server.ok("POST", "/v1/topics/orders/events", b"new")["id"]
    assert new not in ids
    server.ok("POST", "/v1/subscriptions/worker/dead-letters/redrive")

    taken = []
    while len(taken) < 6:
        events = server.ok("POST", "/v1/subscriptions/worker/pull", {"wait": "50s"})["events"]
        assert events
        server.ok("POST", "/v1/subscriptions/worker/ack", {"receipts": [event["receipt"] for event in events]})
        taken += [(event["id"], event["attempt"]) for event in events]
    assert sorted(taken) == sorted([(ids[3], 2)] + [(id, 1) for id in (ids[1], ids[2], ids[4], ids[7], new)])
    server.settles("worker", received=9, acked=8, dead=0, pending=0, delayed=1, lag=0)


@pytest.mark.parametrize(
    "expected", marked(name for name in NAMES if name not in ("format-1", "format-2")), indirect=True
)
def test_an_old_store_finishes_its_repair_and_knows_the_keys_of_each_run(server, expected):
    again = server.http("POST", "/v1/topics/audit/events", {"who": "else"}, {"Idempotency-Key": "second"})
    assert (again.status, again.json()["id"]) == (200, expected["topics"]["audit"]["traces"][0]["id"])
    server.ok("POST", "/v1/subscriptions/replaying/resume")
    route, replayed = "/v1/subscriptions/replaying/pull", []
    until(lambda: replayed.extend(server.ok("POST", route, {"wait": "1s"})["events"]) or len(replayed) >= 3)
    assert sorted(event["data"] for event in replayed) == [0, 1, 2]


@pytest.mark.parametrize("expected", marked(name for name in NAMES if "postgres" in name), indirect=True)
def test_an_event_that_was_staged_in_an_old_dump_reaches_its_topic(server, expected):
    [event] = until(lambda: server.http("GET", "/v1/topics/staged/events").json().get("events"), "the event")
    assert (event["data"], event["key"], event["attributes"]) == ({"n": 1}, "k", {"a": "1"})


@pytest.mark.parametrize("expected", ["format-2"], indirect=True)
def test_the_directory_of_format_2_shows_its_audit(server, expected):
    with closing(sqlite3.connect(f"file:{FIXTURES}/format-2/forebay.db?immutable=1", uri=True)) as db:
        stored = [action for (action,) in db.execute("SELECT action FROM audit ORDER BY id DESC")]
    assert [entry["action"] for entry in server.ok("GET", "/v1/audit")["entries"]] == stored != []


@pytest.mark.parametrize(
    ("error", "cause", "status"), [("HTTP 422 Unprocessable Entity: no", "status", 422), ("no: dead", None, None)]
)
def test_a_letter_of_format_1_has_the_cause_that_its_text_shows(server, error, cause, status):
    fixture, data = ROOT / "tests/fixtures/format-1", server.folder / "forebay-data"
    data.mkdir()
    shutil.copy(fixture / "forebay.db", data)
    with closing(sqlite3.connect(data / "forebay.db")) as db, db:
        db.execute("UPDATE letters SET error = ?", (error,))
    server.start((fixture / "forebay.toml").read_text())
    until(lambda: server.http("GET", "/readyz").status == 200, "readiness")
    letter = server.ok("GET", "/v1/subscriptions/worker/dead-letters")["events"][0]
    assert (letter["error"], letter["cause"], letter["status"]) == (error, cause, status)


@pytest.mark.parametrize("expected", ["format-1"], indirect=True)
def test_an_old_directory_gains_an_audit_and_a_timeline_that_start_from_now(server, expected):
    server.ok("POST", "/v1/subscriptions/worker/pause")
    server.ok("POST", "/v1/topics/orders/events", b"new")
    server.settles("worker", received=9)
    assert [entry["action"] for entry in server.ok("GET", "/v1/audit")["entries"]] == ["pause"]
    points = server.ok("GET", "/v1/subscriptions/worker/timeline")["points"]
    assert sum(point["received"] for point in points) == 1
