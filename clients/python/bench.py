"""Measures how many no-op events a second one Python process handles, against a server that it starts.

Usage: python clients/python/bench.py target/release/forebay [--events N] [--batch-size N]
"""

import argparse
import contextlib
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator

import forebay

TARGET_RATE = 10_000


@contextlib.contextmanager
def server(binary: str) -> Iterator[str]:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    with tempfile.TemporaryDirectory() as folder:
        command = [binary, "serve", "--listen", address, "--data-dir", folder]
        with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as process:
            try:
                yield f"http://{address}"
            finally:
                process.terminate()


def measure(url: str, kind: str, events: int, batch_size: int) -> tuple[float, float]:
    """Events a second from the app's start to its last ack, and this process's CPU seconds for each event."""
    app, left = forebay.App(url), events

    def plain(_: forebay.Event) -> None:
        nonlocal left
        left -= 1
        if not left:
            app.stop()

    async def asynchronous(event: forebay.Event) -> None:
        plain(event)

    app.handler("bench", name=kind, batch_size=batch_size)(plain if kind == "plain" else asynchronous)
    began, cpu = time.perf_counter(), time.process_time()
    app.run()
    seconds, cpu = time.perf_counter() - began, time.process_time() - cpu
    if (acked := app.client.status(kind)["ledger"]["acked"]) != events:
        sys.exit(f"only {acked} of {events} events were acknowledged")
    return events / seconds, cpu / events


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("binary", help="the forebay binary")
    parser.add_argument("--events", type=int, default=200_000)
    parser.add_argument("--batch-size", type=int, default=100)
    options = parser.parse_args()
    rates = []
    with server(options.binary) as url, forebay.Client(url) as client:
        for start in range(0, options.events, 5000):
            numbers = range(start, min(start + 5000, options.events))
            client.publish_batch("bench", ({"n": n, "padding": "x" * 230} for n in numbers))
        for kind in ("plain", "async"):
            rate, cpu = measure(url, kind, options.events, options.batch_size)
            print(f"{kind:5} handler: {rate:7,.0f} events a second, {cpu * 1e6:.0f} microseconds of client CPU each")
            rates.append(rate)
    if min(rates) < TARGET_RATE:
        sys.exit(f"below the target of {TARGET_RATE:,} events a second")


if __name__ == "__main__":
    main()
