"""`forebay diff`."""

import json

import pytest

from harness import toml_table, until
from postgres_harness import start_on
from test_docs import shows

SUBSCRIPTION = toml_table("subscriptions.s", topics=["t"])


def diff(server, *config, flags=()):
    (server.folder / "new.toml").write_text("\n".join(config))
    return server.cli("diff", "--config", "new.toml", *flags)


def test_it_shows_each_change_without_secrets_and_makes_none(server, target):
    def tables(word, **more):
        return [
            toml_table("tokens.a", secret=f"hush-{word}", admin=True),
            toml_table("sources.in", topic="t", verify="github", secrets=["hush-kept", f"hush-{word}"]),
            toml_table("subscriptions.push", topics=["t"], target=f"{target.url}?hush-{word}", **more),
        ]

    server.token = "hush-old"
    server.start(*tables("old"), toml_table("tokens.b", secret="hush-b", monitor=True))
    server.ok("PUT", "/v1/subscriptions/made", {"topics": ["t"]})
    assert server.cli("diff").stdout == "A reload would change nothing.\n"

    (server.folder / "schema.json").write_text('{"type": "object"}')
    new = [
        *tables("new", max_attempts=3),
        toml_table("server", publish_timeout="9s", advertise="http://one.test"),
        toml_table("defaults.subscription", timeout="5s"),
        toml_table("topics.u", schema="schema.json"),
    ]
    done = diff(server, *new, flags=["--strict"])
    printed = """~ server
        advertise: none -> "http://one.test"
        publish_timeout: "5s" -> "9s"
        ~ token a
        secret is replaced
        - token b
        ~ source in
        secrets is replaced
        + topic u
        schema = {"type":"object"}
        ~ subscription made
        timeout: "30s" -> "5s"
        ~ subscription push
        max_attempts: 6 -> 3
        target is replaced
        note: advertise takes effect only after a restart
        A reload would make 7 changes, with 0 warnings."""
    assert done.returncode == 0 and shows(done.stdout, printed), done.stdout + done.stderr
    as_json = diff(server, *new, flags=["--json"]).stdout
    assert len(json.loads(as_json)["differences"]) == 7 and "hush" not in as_json + done.stdout
    assert server.status("push")["settings"]["max_attempts"] == 6 and server.http("GET", "/v1/topics/u").status == 404

    assert server.reload(*new)
    server.token = "hush-new"
    assert server.cli("diff", "new.toml").stdout == "A reload would change nothing.\n"


def test_a_warning_comes_true(server):
    server.start(SUBSCRIPTION)
    server.ok("POST", "/v1/topics/t/batch", {"events": [{"data": n} for n in range(30)]})
    bounded = SUBSCRIPTION + 'max_backlog = 10\noverflow = "drop-oldest"'
    assert "events beyond a backlog of 10 events are lost; it has 30 events now" in diff(server, bounded).stdout
    assert [diff(server, bounded, flags=flags).returncode for flags in ([], ["--strict"])] == [0, 1]
    orphaned = diff(server, "").stdout
    assert "- subscription s becomes an orphan" in orphaned and "its backlog of 30 events" in orphaned
    brief = [SUBSCRIPTION, toml_table("topics.t", retention="50ms")]
    until(lambda: "events that old are waiting for s now" in diff(server, *brief).stdout, "the backlog to age")
    assert server.status("s")["ledger"]["lost"] == 0
    assert server.reload(bounded)
    server.settles("s", lost=20)


@pytest.mark.parametrize(
    ("config", "words"),
    [
        (toml_table("topics.t", partitions=2), "new.toml:2: topics.t.partitions: the topic has 6 partitions"),
        (toml_table("topics.t", retension="1d"), 'new.toml:2: topics.t.retension: unknown key "retension"'),
        (toml_table("topics.t", retention="${NO_SUCH_VARIABLE}"), "new.toml:2: topics.t.retention: the environment"),
    ],
)
def test_what_a_reload_would_refuse_is_refused_with_its_line(server, config, words):
    done = diff(server.start(SUBSCRIPTION), config)
    assert (done.returncode, done.stdout) == (2, "") and words in done.stderr
    assert not server.reload(config)


def test_the_last_token_cannot_go_and_the_route_reads_no_file_or_variable(server):
    server.token, server.env = "a" * 32, {"NAME": "t"}
    server.start(toml_table("tokens.a", secret=server.token, admin=True))
    assert "opening the server to everyone takes a restart" in diff(server, SUBSCRIPTION).stderr
    (server.folder / "schema.json").write_text("{}")
    config = {"topics": {"t": {"schema": "schema.json"}}, "subscriptions": {"s": {"topics": ["${NAME}"]}}}
    paths = {".".join(refusal["path"]) for refusal in server.ok("POST", "/v1/diff", {"config": config})["refusals"]}
    assert paths == {"tokens", "topics.t.schema", "subscriptions.s.topics"}


@pytest.mark.brokers
def test_the_servers_own_store_flag_still_beats_the_file(server, database):
    start_on(server, database)
    assert diff(server, SUBSCRIPTION).stdout == "A reload would change nothing.\n"
    assert "warning: an event is discarded" in diff(server, SUBSCRIPTION + 'dead_letter = "discard"').stdout
