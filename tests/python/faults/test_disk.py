"""Power cuts, failed syncs, a full disk and a damaged store."""

import base64
import os
import subprocess
import sys
from contextlib import closing, suppress
from pathlib import Path

import pytest

from faults.disk import SHARES_KEPT, Disk
from faults.kills import Killer
from faults.workload import SHORT_RUN_RATE, Workload
from harness import toml_table, until

SUBSCRIPTION = toml_table("subscriptions.s", topics=["t"], timeout="10m")
EVENTS, PULL, ACK = "/v1/topics/t/events", "/v1/subscriptions/s/pull", "/v1/subscriptions/s/ack"


def pull(server, wait="0s"):
    """The bodies by their receipts."""
    events = server.ok("POST", PULL, {"wait": wait, "encoding": "base64"})["events"]
    return {event["receipt"]: base64.b64decode(event["base64"]) for event in events}


def becomes_unready(server):
    until(lambda: server.http("GET", "/readyz").status == 503, "/readyz to answer 503")


def test_every_confirmed_publish_and_ack_survives_power_cuts(server):
    disk, shares = Disk(server), iter(SHARES_KEPT)
    with closing(Workload([server], seed=5, rate=SHORT_RUN_RATE)) as load:
        load.start()
        killer = Killer(load, while_down=lambda: disk.cut_power(next(shares)))
        for _ in SHARES_KEPT:
            killer.kill()
        assert load.drain().violations() == []


def test_a_store_without_its_sync_is_caught(server):
    disk = Disk(server)
    with closing(Workload([server], seed=6, rate=SHORT_RUN_RATE)) as load:
        load.start()
        disk.skip_syncs()
        load.progress(3)
        Killer(load, while_down=lambda: disk.cut_power(share_kept=0.5)).kill()
        assert {"missing", "ledger"} & {violation.rule for violation in load.drain().violations()}


WRITES = """
import os
file = os.open("forebay-data/file", os.O_WRONLY | os.O_CREAT)
os.write(file, b"a" * 40960)
os.fdatasync(file)
os.pwrite(file, b"b" * 36864, 4096)
os.ftruncate(file, 36864)
os.writev(file, [b"c" * 100])
"""


def test_a_power_cut_spares_what_was_synced_and_mixes_the_rest(server):
    disk, file, images = Disk(server), server.folder / "forebay-data/file", []
    file.parent.mkdir()
    for share in (0, 1, 0.5, 0.5, 0.5):
        file.write_bytes(b"")
        subprocess.run([sys.executable, "-ISc", WRITES], cwd=server.folder, env=os.environ | server.env, check=True)
        written = file.read_bytes()
        disk.cut_power(share)
        images.append(file.read_bytes())
    lost, torn, *mixed = images
    assert lost == b"a" * 40960 and torn != written and len(torn) == len(written)
    assert all(image.startswith(b"a" * 4096) for image in images)
    # A later block was kept, and an earlier one lost.
    assert any(b"ab" in image[4096:] for image in mixed)


@pytest.mark.parametrize("write", ["publish", "ack"])
def test_a_failed_sync_is_never_answered_as_success(server, write):
    disk = Disk(server)
    server.start(SUBSCRIPTION).ok("POST", EVENTS, b"confirmed")
    receipts = list(pull(server, wait="50s"))
    disk.fail_syncs()
    if write == "ack":
        answer = server.http("POST", ACK, {"receipts": receipts})
        assert answer.status >= 500 or answer.json()["accepted"] == 0
    assert server.http("POST", EVENTS, b"unconfirmed").status >= 500
    becomes_unready(server)

    server.kill()
    disk.cut_power(share_kept=0)
    assert list(pull(server.start(), wait="50s").values()) == [b"confirmed"]


def test_a_full_disk_refuses_publishes_goes_on_delivering_and_recovers(server):
    (server.folder / "forebay-data").mkdir()
    mount = 'mount -t tmpfs -o size=24m tmpfs forebay-data && exec "$@"'
    server.wrapper = ["unshare", "--map-root-user", "--mount", "sh", "-c", mount, "sh"]
    server.start(SUBSCRIPTION, toml_table("topics.t", max_events=1))
    confirmed, delivered = [], []
    while (answer := server.http("POST", EVENTS, body := os.urandom(300_000))).status == 201:
        confirmed.append(body)
        assert len(confirmed) < 100, "the disk never filled"
    assert answer.status == 507 and confirmed

    while len(delivered) < len(confirmed):
        events = pull(server, wait="50s")
        assert events and server.ok("POST", ACK, {"receipts": list(events)})["accepted"] == len(events)
        delivered += events.values()
    assert sorted(delivered) == sorted(confirmed)

    until(lambda: server.http("POST", EVENTS, b"after").status == 201, "publishing to recover")
    assert list(pull(server, wait="50s").values()) == [b"after"]
    assert server.http("GET", "/readyz").status == 200


@pytest.fixture
def store(server):
    """A stopped server's database, with three events that wait, each in a commit of its own."""
    server.start(SUBSCRIPTION)
    for name in (b"first", b"middle", b"last"):
        server.ok("POST", EVENTS, name + b" event" + b"." * 20_000)
    assert server.stop() == 0
    return server.folder / "forebay-data/forebay.db"


@pytest.mark.parametrize("cut", [1, 16_384, 49_152, 10**9])
def test_a_store_that_is_cut_short_is_refused_and_left_alone(server, store, cut):
    store.write_bytes(damaged := store.read_bytes()[:-cut])
    refusal = server.cli("serve", "--listen", "127.0.0.1:0")
    assert refusal.returncode == 1 and "forebay.db" in refusal.stderr
    assert store.read_bytes() == damaged


@pytest.mark.parametrize("event", [b"first event", b"middle event", b"last event"])
def test_an_event_with_a_flipped_bit_is_reported_and_never_served(server, store, event):
    sound = store.read_bytes()
    assert event in sound
    store.write_bytes(sound.replace(event, event.replace(b"event", b"evenu")))
    try:
        server.start()
    except AssertionError:
        assert server.process.returncode == 1 and "damaged" in server.log()
        return
    answers = [server.http("POST", PULL, {"wait": "200ms"}), server.http("GET", EVENTS)]
    assert answers[1].status >= 500 and b"damaged" in answers[1].body
    assert not any(b"evenu" in answer.body for answer in answers)
    becomes_unready(server)


def test_the_history_gives_way_on_a_small_disk_and_a_full_one_costs_no_event(server):
    (server.folder / "forebay-data").mkdir()
    mount = 'mount -t tmpfs -o size=24m tmpfs forebay-data && exec "$@"'
    server.wrapper = ["unshare", "--map-root-user", "--mount", "sh", "-c", mount, "sh"]
    retried = {"retry_delay": "0s", "max_attempts": 1000, "breaker_threshold": 0, "order_by": "none"}
    server.start(toml_table("subscriptions.s", topics=["t"], timeout="10m", **retried))
    server.ok("POST", "/v1/topics/t/batch", {"events": [{"data": n} for n in range(100)]})
    data = Path(f"/proc/{server.process.pid}/cwd/forebay-data")

    def fail(tries):
        while tries > 0:
            receipts = list(pull(server, wait="50s"))
            server.ok("POST", "/v1/subscriptions/s/nack", {"receipts": receipts, "reason": "\U0001f4a5" * 1000})
            tries -= len(receipts)

    fail(6000)  # As many bytes of reasons as the whole disk has.
    assert server.ok("GET", "/v1/subscriptions/s/attempts?limit=1")["attempts"][0]["cause"] == "nack"
    assert 2**20 < (data / "history.db").stat().st_size < 12 * 2**20
    server.ok("POST", EVENTS, b"there is still room")

    with suppress(OSError), (data / "filler").open("wb", buffering=0) as filler:
        for _ in range(24 * 16):
            filler.write(bytes(2**16))
    assert server.http("POST", EVENTS, os.urandom(300_000)).status in (201, 507)
    while server.ok("GET", "/v1/subscriptions/s")["ledger"]["acked"] < 101:
        server.ok("POST", ACK, {"receipts": list(pull(server, wait="1s"))})
    (data / "filler").unlink()
    assert server.http("GET", "/v1/subscriptions/s/timeline").status == 200
