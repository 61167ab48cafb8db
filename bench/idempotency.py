"""Publishing with a new idempotency key on every event, beside the same without."""

import http.client
import time
import uuid
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor

from .rig import BODY, HOST, Figure, Forebay, Rig

BATCH = 1000
# Stands for the batch's number in each key.
NUMBER = b"########"


def batch_rate(server: Forebay, has_keys: bool, numbers: range) -> float:
    """Events a second, with two batches in flight. The keys are UUIDs, so they come in no order."""
    keys = (b',"idempotency_key":"%s%s"' % (str(uuid.uuid4())[:28].encode(), NUMBER) for _ in range(BATCH))
    template = b'{"events":[%s]}' % b",".join(b'{"data":%s%s}' % (BODY, key * has_keys) for key in keys)
    pieces = template.split(NUMBER)

    def send(own: range) -> None:
        connection = http.client.HTTPConnection(HOST, server.port, timeout=60)
        for number in own:
            connection.request("POST", "/v1/topics/t/batch", (b"%08x" % number).join(pieces))
            response = connection.getresponse()
            if (answer := response.read()) and response.status != 201:
                raise RuntimeError(answer)
        connection.close()

    began = time.perf_counter()
    with ThreadPoolExecutor(2) as pool:
        list(pool.map(send, [numbers[::2], numbers[1::2]]))
    return len(numbers) * BATCH / (time.perf_counter() - began)


def idempotency(rig: Rig) -> Iterator[Figure]:
    batches, singles, written = {}, {}, {}
    for has_keys in (False, True):
        server = rig.forebay()
        server.subscribe("s", "t")
        batches[has_keys] = batch_rate(server, has_keys, range(1000))
        written[has_keys] = server.written_bytes() / 1e6
        header = "Idempotency-Key" if has_keys else "Unused-Header"
        singles[has_keys] = rig.wrk(f"{server.url}/v1/topics/t/events", BODY, 64, random_header=header)
        server.kill()
    yield Figure("A million events with idempotency keys, in batches", batches[True], "/s", "without", batches[False])
    yield Figure("Written for them", written[True], "MB", "without", written[False])
    yield Figure("Single publishes with keys, after those", singles[True], "/s", "without", singles[False])


def many_keys(rig: Rig) -> Iterator[Figure]:
    server = rig.forebay('[defaults.topic]\nretention = "2s"\n')
    rates = [batch_rate(server, True, range(at, at + 1000)) for at in range(0, 20_000, 1000)]
    for million in (10, 20):
        yield Figure(f"The {million}th million of idempotency keys", rates[million - 1], "/s", "the first", rates[0])
    yield Figure("Peak memory with 20 million", server.peak_megabytes(), "MB")
