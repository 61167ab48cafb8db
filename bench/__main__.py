"""Runs the named groups, and prints each figure's median with its range over the rounds."""

import argparse
import os
import statistics
import sys
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path

from . import brokers, bunny, customers, history, idempotency, isolation, lab, latency, postgres, repair, scale, speed
from .rig import Figure, Rig

Group = Callable[[Rig], Iterator[Figure]]

# The long ones run once.
GROUPS: dict[str, tuple[Group, bool]] = {
    "push": (speed.push, True),
    "publish": (speed.publish, True),
    "batch": (speed.batch, True),
    "idempotency": (idempotency.idempotency, True),
    "many-keys": (idempotency.many_keys, False),
    "latency": (latency.latency, True),
    "history": (history.history, True),
    "bunny": (bunny.bunny, True),
    "backlog": (scale.backlog, False),
    "subscriptions": (scale.subscriptions, False),
    "definitions": (scale.definitions, False),
    "customers": (customers.embedded, False),
    "growth": (scale.growth, False),
    "trim": (scale.trim, False),
    "isolation": (isolation.isolation, False),
    "search": (history.search, False),
    "repair": (repair.repair, False),
    "lab": (lab.lab, False),
    "brokers": (brokers.brokers, True),
    "broker-memory": (brokers.broker_memory, False),
    "postgres": (postgres.speed, True),
    "postgres-open-transaction": (postgres.open_transaction, False),
    "postgres-memory": (postgres.memory, False),
    "postgres-size": (postgres.size, False),
    "postgres-customers": (customers.postgres, False),
}


def spread(values: list[float]) -> str:
    def show(value: float) -> str:
        return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"

    middle = show(statistics.median(values))
    return middle if len(values) == 1 else f"{middle} ({show(min(values))} to {show(max(values))})"


def row(rounds: tuple[Figure, ...]) -> str:
    first = rounds[0]
    cells = [first.work, f"{spread([each.value for each in rounds])} {first.unit}", "", ""]
    if first.peer:
        cells[2] = f"{first.peer}: {spread([each.beside for each in rounds])}"
        cells[3] = spread([each.value / each.beside for each in rounds])
    return "| " + " | ".join(cells) + " |"


def main() -> None:
    parser = argparse.ArgumentParser(prog="scripts/bench", description=__doc__)
    parser.add_argument("groups", nargs="*", metavar="GROUP", help=f"of {', '.join(GROUPS)}; by default all")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--scale", type=float, default=1, help="multiplies the postgres and customers groups' sizes")
    parser.add_argument("--cores", type=int, help="runs all that it starts on so many cores")
    parser.add_argument("--binaries", type=Path, default=Path("target/release"), help="where the release build is")
    arguments = parser.parse_args()
    if unknown := [name for name in arguments.groups if name not in GROUPS]:
        parser.error(f"there is no group {unknown[0]}")
    if arguments.cores:
        os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[: arguments.cores])

    print("| Work | Forebay | Beside | Ratio |\n| --- | --- | --- | --- |")
    for name in arguments.groups or GROUPS:
        group, repeats = GROUPS[name]
        rounds = []
        for _ in range(arguments.rounds if repeats else 1):
            # Beside the build, since a temporary directory may be in memory, where a sync costs nothing.
            with (
                tempfile.TemporaryDirectory(prefix="bench-", dir=arguments.binaries) as folder,
                Rig(arguments.binaries.resolve(), Path(folder).resolve(), arguments.scale) as rig,
            ):
                rounds.append(list(group(rig)))
        for figures in zip(*rounds, strict=True):
            print(row(figures))
        sys.stdout.flush()


main()
