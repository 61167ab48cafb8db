"""A few kills on each back end, and proof that the checks can fail."""

import copy
import time
from contextlib import closing

import pytest

from faults import kills
from faults.history import Delivery, Event
from faults.workload import Workload
from harness import Server, until


def test_the_embedded_store_keeps_its_promises_through_kills_a_pause_and_a_restart(server):
    with closing(Workload(server, seed=1)) as load:
        load.start()
        for _ in range(5):
            kills.kill(load)
        load.progress()
        kills.pause(load, 0.3)
        load.progress()
        assert server.stop() == 0
        load.start_server()
        load.progress()
        assert load.drain().violations() == []


@pytest.mark.brokers
@pytest.mark.parametrize("broker", kills.BROKER_URLS)
def test_a_broker_keeps_its_promises_through_a_cut_and_a_kill(server, broker):
    with closing(Workload(server, seed=2, broker=kills.broker_url(broker))) as load:
        load.start()
        load.progress()
        with kills.cut_off(broker):
            time.sleep(1)
        kills.kill(load)
        load.progress()
        assert load.drain().violations() == []


def test_a_subscription_without_the_order_rule_is_caught(server):
    with closing(Workload(server, seed=3, subscription={"order_by": "none"})) as load:
        load.start()
        until(lambda: all(any(load.history.disorder(name)) for name in ("push", "pull")), "disorder", seconds=110)
        assert {violation.rule for violation in load.drain().violations()} == {"order"}


@pytest.fixture(scope="module")
def sound_history(tmp_path_factory):
    with closing(Workload(Server(tmp_path_factory.mktemp("sound")), seed=4)) as load:
        load.start()
        load.progress(30)
        history = load.drain()
    assert history.violations() == []
    return history


def drop_an_event(history, pulled):
    history.deliveries["pull"] = [each for each in history.deliveries["pull"] if each.event != pulled.event]


def flip_a_bit(history, pulled):
    body = pulled.event.body()
    history.deliveries["push"].append(Delivery(Event.read(body[:-1] + bytes([body[-1] ^ 1])), pulled.id))


def refuse_an_event(history, pulled):
    history.fates[pulled.event] = "refused"


def store_an_event_twice(history, pulled):
    history.deliveries["pull"].append(Delivery(pulled.event, "another id"))


def forget_an_ack(history, pulled):
    history.deliveries["pull"].append(Delivery(pulled.event, pulled.id))


def drop_a_ledger_entry(history, _pulled):
    history.ledgers["push"][0]["received"] += 1


def drop_a_ledger_entry_from_both_sides(history, _pulled):
    history.last_ledgers["push"]["received"] -= 1
    history.last_ledgers["push"]["acked"] -= 1


@pytest.mark.parametrize(
    ("tamper", "rule"),
    [
        (drop_an_event, "missing"),
        (flip_a_bit, "altered"),
        (refuse_an_event, "refused"),
        (store_an_event_twice, "id"),
        (forget_an_ack, "ack"),
        (drop_a_ledger_entry, "ledger"),
        (drop_a_ledger_entry_from_both_sides, "ledger"),
    ],
)
def test_tampering_with_a_sound_history_is_caught(sound_history, tamper, rule):
    history = copy.deepcopy(sound_history)
    tamper(history, next(each for each in history.deliveries["pull"] if each.settled))
    assert rule in {violation.rule for violation in history.violations()}
