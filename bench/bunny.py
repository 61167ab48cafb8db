"""Bunny REST Proxy's routes and pushes, beside the native ones."""

import json
import time
from collections.abc import Iterator

from .rig import BODY, HOST, Figure, Rig, free_port


def bunny(rig: Rig) -> Iterator[Figure]:
    target, port, file = rig.nginx(), free_port(), rig.folder / "config.yml"
    subscriber = {"queueName": "q", "target": target, "prefetch": 64}
    file.write_text(
        json.dumps({"publishers": [{"queueName": "q", "contentType": "json"}], "subscribers": [subscriber]})
    )
    ports = ("--bunny-listen", f"{HOST}:{port}", "--bunny-metrics-listen", f"{HOST}:{free_port()}")
    server = rig.forebay("", "--bunny", str(file), *ports)
    server.subscribe("t", "t", paused=True, target=target, concurrency=64)
    server.call("POST", "/v1/subscriptions/q/pause")

    native = rig.wrk(f"{server.url}/v1/topics/t/events", BODY, 64)
    yield Figure("Bunny's publish route", rig.wrk(f"http://{HOST}:{port}/publish/q", BODY, 64), "/s", "native", native)
    time.sleep(0.2)
    rates = [server.release(name, server.status(name)["ledger"]["received"]) for name in ("q", "t")]
    yield Figure("Bunny's pushes", rates[0], "/s", "native", rates[1])
