"""A subscription for each of 100,000 customers on one topic, beside 20 and 100 of them."""

import http.client
import json
import re
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor

from .database import Database
from .rig import BODY, HOST, Figure, Forebay, Rig, free_port, until
from .scale import median_ms

CUSTOMERS = 100_000
EVENTS = 200_000
SECRET = "whsec_" + "a2V5" * 10
ACKED = re.compile(rb"^forebay_unmonitored_acked_total (\d+)$", re.MULTILINE)


def endpoint(number: int, target: str) -> dict[str, object]:
    return {
        "topics": ["t"],
        "target": f"{target}/{number}",
        "match": {"customer": str(number)},
        "signing_secret": SECRET,
        "labels": {"tier": str(number % 3)},
        "start": "latest",
        "monitored": False,
    }


def make(server: Forebay, numbers: range, target: str) -> None:
    def make_some(some: range) -> None:
        connection = http.client.HTTPConnection(HOST, server.port, timeout=60)
        for number in some:
            connection.request("PUT", f"/v1/subscriptions/c{number}", json.dumps(endpoint(number, target)))
            response = connection.getresponse()
            if (answer := response.read()) and response.status >= 300:
                raise RuntimeError(answer)

    with ThreadPoolExecutor(8) as threads:
        list(threads.map(make_some, [numbers[start::8] for start in range(8)]))


def publish(server: Forebay, customers: range) -> None:
    events = (b'{"data":%s,"attributes":{"customer":"%d"}}' % (BODY, number) for number in customers)
    server.call("POST", "/v1/topics/t/batch", b'{"events":[%s]}' % b",".join(events))


def acked(server: Forebay) -> int:
    return int(ACKED.findall(server.call("GET", "/metrics"))[0])


def delivery_rate(server: Forebay, customers: int, events: int, share_up: float = 1) -> float:
    """Each event is for the next customer in turn, and at most 20,000 are ahead of the last one's delivery."""
    template = b'{"data":%s,"attributes":{"customer":"%%d"}}' % BODY
    batches = [
        b'{"events":[%s]}' % b",".join(template % (number % customers) for number in range(start, start + 1000))
        for start in range(0, events, 1000)
    ]
    expected, began = acked(server) + int(events * share_up), time.perf_counter()
    for index, batch in enumerate(batches):
        server.call("POST", "/v1/topics/t/batch", batch)
        if index >= 20:
            name = f"c{((index - 19) * 1000 - 1) % customers}"
            allowed = 20_000 // customers
            until(lambda: backlog(server, name) <= allowed, f"{name} to keep up", gap=0.005)  # noqa: B023
    until(lambda: backlog(server, f"c{(events - 1) % customers}") == 0, "the last event", gap=0.005)
    until(lambda: acked(server) >= expected, "every event", gap=0.1)
    return events / (time.perf_counter() - began)


def backlog(server: Forebay, name: str) -> int:
    ledger = server.status(name)["ledger"]
    return int(ledger["lag"] + ledger["pending"])


def first_delivery_after_a_crash(server: Forebay) -> float:
    before = server.status("c1")["ledger"]["acked"]
    server.kill()
    began = time.perf_counter()
    server.start()
    publish(server, range(1, 2))
    server.reaches("c1", "acked", before + 1)
    return time.perf_counter() - began


def measure(rig: Rig, few: Forebay, many: Forebay, databases: list[Database]) -> Iterator[Figure]:
    target, count, events = rig.nginx(), int(CUSTOMERS * rig.scale), int(EVENTS * rig.scale)
    make(few, range(20), target)
    began = time.perf_counter()
    make(many, range(count), target)
    yield Figure(f"Making {count:,} over HTTP", time.perf_counter() - began, "s")

    def disk(server: Forebay) -> float:
        return databases[server is many].megabytes() if databases else server.disk_megabytes()

    rates, disks = [], []
    for server, customers in ((many, count), (few, 20)):
        before = disk(server)
        rates.append(delivery_rate(server, customers, events))
        disks.append((disk(server) - before) * 1e6 / events)
    yield Figure("Publish and deliver", rates[0], "/s", "20 subscriptions", rates[1])
    yield Figure("Disk for each event", disks[0], "bytes", "20 subscriptions", disks[1])
    yield Figure("Peak memory", many.peak_megabytes(), "MB")

    make(few, range(20, 100), target)
    more = iter(range(count, 2 * count))

    def make_one(server: Forebay) -> None:
        number = next(more)
        server.call("PUT", f"/v1/subscriptions/c{number}", json.dumps(endpoint(number, target)).encode())

    page = "/v1/subscriptions?limit=50&after=c5"
    yield Figure("Making one more", median_ms(lambda: make_one(many)), "ms", "100", median_ms(lambda: make_one(few)))
    pages = [median_ms(lambda: server.call("GET", page)) for server in (many, few)]  # noqa: B023
    yield Figure("A page of 50", pages[0], "ms", "100", pages[1])
    yield Figure("Metrics", median_ms(lambda: many.call("GET", "/metrics")), "ms")
    few.kill()

    time.sleep(3)
    processor, written = many.cpu_seconds(), many.written_bytes()
    time.sleep(10)
    yield Figure("Idle", (many.cpu_seconds() - processor) * 10, "% of a core")
    if not databases:
        yield Figure("Written in 10 idle seconds", many.written_bytes() - written, "bytes")
    yield Figure("From kill -9 to the first delivery", first_delivery_after_a_crash(many), "s")

    make(many, range(0, count, 10), f"http://{HOST}:{free_port()}")
    yield Figure("Publish and deliver, a tenth down", delivery_rate(many, count, events, share_up=0.9), "/s")
    time.sleep(90 * rig.scale)
    yield Figure("Peak memory, a tenth down", many.peak_megabytes(), "MB")


def embedded(rig: Rig) -> Iterator[Figure]:
    yield from measure(rig, rig.forebay(), rig.forebay(), [])


def postgres(rig: Rig) -> Iterator[Figure]:
    databases = [Database(rig), Database(rig)]
    few, many = (database.forebay() for database in databases)
    yield from measure(rig, few, many, databases)
