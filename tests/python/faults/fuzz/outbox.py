"""The arguments of forebay.publish. What it takes must reach a topic, and what it refuses must be called wrong data."""

import json
import random
from contextlib import ExitStack

import psycopg

from faults.fuzz.mutation import Misbehaved, Trial, mutate, mutate_text, mutate_value
from faults.fuzz.routes import TRACEPARENT, start
from harness import Server, until
from postgres_harness import sql

PUBLISH = """
SELECT forebay.publish(%(topic)s::text, %(body)s::bytea, %(key)s::text, %(attributes)s::jsonb,
    %(idempotency_key)s::text, %(delay)s::interval, %(content_type)s::text)
"""
ATTRIBUTES = {"Customer": 42, "paid": True, "İ": "é", "traceparent": TRACEPARENT, "ce-type": "a%20b"}
TEXTS = {"topic": "t", "key": "k", "delay": "1.5 seconds", "content_type": "a/b; c=d", "idempotency_key": "i1"}


def outbox_trial(server: Server, stack: ExitStack) -> Trial:
    def trial(dice: random.Random) -> str:
        values = TEXTS | {"idempotency_key": str(dice.random()), "attributes": json.dumps(ATTRIBUTES)}
        if (name := dice.choice([*values, "attributes", "attributes"])) == "attributes":
            values[name] = json.dumps(mutate_value(dice, ATTRIBUTES))
        else:
            values[name] = mutate_text(dice, values[name])
        try:
            connection.execute(PUBLISH, values | {"body": mutate(dice, b'{"order": 1}')})
        except (psycopg.DataError, psycopg.errors.ProgramLimitExceeded):
            return "refused"
        except psycopg.Error as error:
            raise Misbehaved(f"{error!r} from {name} = {values[name][:500]!r}") from None
        return "taken"

    def await_sequencer() -> None:
        until(lambda: not sql(url, "SELECT * FROM forebay.staged()"), "the staged events to reach their topics")
        for topic in server.ok("GET", "/v1/topics")["topics"]:
            server.ok("GET", f"/v1/topics/{topic['name']}/events?limit=10000")

    start(server)
    url = server.flags[-1]
    connection = stack.enter_context(psycopg.connect(url, autocommit=True))
    stack.callback(await_sequencer)
    return trial
