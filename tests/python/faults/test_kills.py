"""A few kills on each back end, and proof that the checks can fail."""

import copy
import threading
import time
from contextlib import closing

import pytest

from faults import backends, events
from faults.history import CONFIRMED, SETTLED, UNWANTED, WAITING, positions
from faults.kills import Killer
from faults.workload import SHORT_RUN_RATE, Workload
from harness import Server

SIDE_ACTIVITIES = {
    "events delayed",
    "events redriven",
    "events replayed",
    "changes of definition",
    "publishes repeated",
}


def rules(violations):
    return {violation.rule for violation in violations}


def test_the_embedded_store_keeps_its_promises_through_kills_a_pause_and_a_restart(server):
    with closing(Workload([server], seed=1, rate=SHORT_RUN_RATE)) as load:
        load.start()
        killer = Killer(load)
        for _ in range(5):
            killer.kill()
        killer.pause(0.3)
        killer.restart()
        load.progress()
        assert load.drain().violations() == []


@pytest.mark.brokers
@pytest.mark.parametrize("broker", backends.BROKERS)
def test_a_broker_keeps_its_promises_through_a_cut_and_a_kill(server, broker):
    with closing(Workload([server], 2, SHORT_RUN_RATE, broker, backends.BROKERS[broker].url())) as load:
        load.start()
        load.progress()
        with backends.cut_off(broker):
            time.sleep(1)
        Killer(load).kill()
        load.progress()
        assert load.drain().violations() == []


@pytest.mark.parametrize(
    ("setting", "broken"),
    [({"order_by": "none"}, {"order"}), ({"match": "none", "push_batch": 50}, {"unwanted", "ledger"})],
    ids=["order", "match"],
)
def test_a_subscription_without_one_of_its_rules_is_caught(server, setting, broken):
    with closing(Workload([server], seed=3, rate=SHORT_RUN_RATE, subscription=setting)) as load:
        load.start()
        load.wait(lambda: load.history.noted, "a violation")
        assert rules(load.drain().violations()) == broken


@pytest.fixture(scope="module")
def sound_history(tmp_path_factory):
    server = Server(tmp_path_factory.mktemp("sound"))
    with closing(Workload([server], seed=4, rate=SHORT_RUN_RATE)) as load:
        load.start()
        load.wait(lambda: load.history.counts().keys() >= SIDE_ACTIVITIES, "every side activity")
        load.wait(lambda: "reloaded the configuration" in server.log(), "a reload")
        history = load.drain()
    assert history.violations() == []
    return history


def find(history, consumer, state):
    states = history.accounts[consumer].states
    return next(n for n in positions(states, state) if history.fates[n] == CONFIRMED and n not in history.due)


def deliver(history, consumer, number, now=1):
    history.deliver(consumer, [events.body(number)], [f"id-{number}"], now)


def drop_an_event(history):
    history.accounts["all"].states[find(history, "all", SETTLED)] = WAITING


def drop_an_unanswered_event_from_one_consumer(history):
    for number in history.begin(0, events.KINDS, now=0):
        deliver(history, "all", number)
        history.take("all", [number])


def flip_a_bit(history):
    body = events.body(find(history, "all", SETTLED))
    history.deliver("filtered", [body[:-1] + bytes([body[-1] ^ 1])], ["id"], now=0)


def store_a_refused_event(history):
    history.refuse(numbers := history.begin(0, 1, now=0))
    deliver(history, "all", numbers[0])


def store_an_event_twice(history):
    deliver(history, "filtered", find(history, "all", SETTLED))


def forget_an_idempotency_key(history):
    number = find(history, "all", SETTLED)
    history.confirm(range(number, number + 1), ["another id"])


def forget_an_ack(history):
    deliver(history, "all", find(history, "all", SETTLED))


def ignore_a_filter(history):
    deliver(history, "filtered", find(history, "filtered", UNWANTED))


def ignore_a_delay(history):
    delayed = next(number for number in history.begin(0, events.DELAYED_EVERY, now=0) if number in history.due)
    deliver(history, "all", delayed, now=events.DELAY_SECONDS - 0.001)


def drop_a_replay(history):
    history.ask_replay("repaired", numbers := [find(history, "repaired", SETTLED)])
    history.confirm_replay("repaired", numbers, replayed=1)


def leave_an_event_out_of_a_replay(history):
    history.ask_replay("repaired", numbers := [find(history, "repaired", SETTLED)])
    history.confirm_replay("repaired", numbers, replayed=0)


def leave_a_dead_letter(history):
    history.accounts["repaired"].last_ledger["dead"] += 1


def forget_a_change_of_definition(history):
    history.see_revision(history.revision - 1)


def drop_a_ledger_entry(history):
    ledger = history.accounts["filtered"].last_ledger
    history.see_ledger("filtered", ledger | {"received": ledger["received"] + 1})


def drop_an_ack_from_both_sides_of_a_ledger(history):
    history.accounts["filtered"].last_ledger["received"] -= 1
    history.accounts["filtered"].last_ledger["acked"] -= 1


def count_a_rejection_twice(history):
    history.accounts["matched"].last_ledger["received"] += 1
    history.accounts["matched"].last_ledger["filtered"] += 1


@pytest.mark.parametrize(
    ("tamper", "rule"),
    [
        (drop_an_event, "missing"),
        (drop_an_unanswered_event_from_one_consumer, "missing"),
        (flip_a_bit, "altered"),
        (store_a_refused_event, "refused"),
        (store_an_event_twice, "id"),
        (forget_an_idempotency_key, "id"),
        (forget_an_ack, "ack"),
        (ignore_a_filter, "unwanted"),
        (ignore_a_delay, "early"),
        (drop_a_replay, "missing"),
        (leave_an_event_out_of_a_replay, "replay"),
        (leave_a_dead_letter, "ledger"),
        (forget_a_change_of_definition, "definition"),
        (drop_a_ledger_entry, "ledger"),
        (drop_an_ack_from_both_sides_of_a_ledger, "ledger"),
        (count_a_rejection_twice, "ledger"),
    ],
)
def test_tampering_with_a_sound_history_is_caught(sound_history, tamper, rule):
    history = copy.deepcopy(sound_history, {id(sound_history.lock): threading.RLock()})
    tamper(history)
    assert rule in rules(history.violations())
