"""The long fault runs, against FOREBAY_BIN (by default the debug build). Each starts its own servers on loopback,
prints its counts, and exits 1 if a promise broke, keeping that server's folder."""

import argparse
import os
import shutil
import sys
import tempfile
from collections import Counter
from contextlib import closing
from pathlib import Path

from faults import backends, format_fixture, fuzz, long_kills, soak
from harness import Server

VIOLATIONS_SHOWN = 40

Outcome = tuple[Counter[str], list[str]]


def new_server() -> Server:
    return Server(Path(tempfile.mkdtemp(prefix="forebay-faults-")))


def judge(server: Server, violations: list[str]) -> list[str]:
    if not violations:
        shutil.rmtree(server.folder)
    return [f"{server.folder}: {violation}" for violation in violations]


def run_soak(options: argparse.Namespace) -> Outcome:
    samples, seconds = [], options.minutes * 60
    with closing(new_server()) as server:
        for sample in soak.soak(server, seconds, options.rate):
            print(sample, flush=True)
            samples.append(sample)
        for status in server.ok("GET", "/v1/subscriptions")["subscriptions"]:
            print(status["name"], status["ledger"])
        counts = Counter(events=server.ok("GET", "/v1/topics/soak")["published"])
        violations = soak.violations(server, samples, seconds, options.rate)
    warm = list(zip(*samples[len(samples) // 4 :], strict=True))
    ranges = [f"{name} {min(each):,} to {max(each):,}" for name, each in zip(soak.Usage._fields, warm, strict=True)]
    print(f"after the first quarter: {', '.join(ranges)}")
    print(f"record_max_bytes: {soak.record_max_bytes(seconds, options.rate) // 1024:,} KiB")
    return counts, judge(server, violations)


def run_fuzz(options: argparse.Namespace) -> Outcome:
    counts, violations = Counter[str](), []
    for parser in options.parser or fuzz.parsers_for(options.backend):
        with closing(new_server()) as server:
            outcomes, found = fuzz.run(server, parser, options.seed, options.count, options.backend)
        print(f"{parser}: {dict(outcomes)}", flush=True)
        counts["inputs"] += outcomes.total()
        violations += judge(server, found)
    return counts, violations


def run_fixture(options: argparse.Namespace) -> Outcome:
    with tempfile.TemporaryDirectory() as folder, closing(Server(Path(folder))) as server:
        (format_fixture.make_dump if options.backend == "postgres" else format_fixture.make)(server, options.directory)
    return Counter(files=len(list(options.directory.iterdir()))), []


def add_kill_options(command: argparse.ArgumentParser) -> None:
    command.add_argument("--count", type=int, default=100, help="kills in all; 0 only measures the top rate")
    command.add_argument("--top-rate", type=float, help="events a second, from an earlier run; by default measured")
    command.add_argument(
        "--servers", type=int, default=1, choices=range(1, 17), metavar="1..16", help="installations side by side"
    )
    command.add_argument("--minutes", type=float, default=120, help="stop killing after this long")
    command.add_argument("--seed", type=int, default=0)


def parser() -> argparse.ArgumentParser:
    top = argparse.ArgumentParser(prog="scripts/faults", description=__doc__)
    commands = top.add_subparsers(required=True)

    kill = commands.add_parser(
        "kills", help="kill, pause and restart servers; other back ends need scripts/with-brokers"
    )
    kill.add_argument("backend", choices=backends.BACKENDS)
    add_kill_options(kill)
    kill.set_defaults(run=long_kills.run, cuts_power=False)

    power = commands.add_parser("power", help="the same, and most kills lose or tear some of the unsynced writes")
    add_kill_options(power)
    power.add_argument("--skip-syncs", metavar="GLOB", help="of these files, which must make the run fail")
    power.set_defaults(run=long_kills.run, cuts_power=True, backend="embedded")

    steady = commands.add_parser("soak", help="check that memory, disk and open files level off")
    steady.add_argument("--minutes", type=float, default=60)
    steady.add_argument("--rate", type=int, default=150, help="events a second")
    steady.set_defaults(run=run_soak)

    mutate = commands.add_parser("fuzz", help="feed mutated input to Forebay's own parsers")
    mutate.add_argument("--parser", action="append", choices=fuzz.PARSERS, help="by default, all for the back end")
    mutate.add_argument("--backend", choices=backends.BACKENDS, default="embedded")
    mutate.add_argument("--count", type=int, default=1000, help="inputs for each parser")
    mutate.add_argument("--seed", type=int, default=0)
    mutate.set_defaults(run=run_fuzz)

    fixture = commands.add_parser("fixture", help="write a new format's data directory or dump, for tests/fixtures")
    fixture.add_argument("directory", type=Path)
    fixture.add_argument("--backend", choices=["embedded", "postgres"], default="embedded")
    fixture.set_defaults(run=run_fixture)
    return top


def main() -> int:
    options, before = parser().parse_args(), os.times()
    counts, violations = options.run(options)
    after = os.times()
    for violation in violations[:VIOLATIONS_SHOWN]:
        print(violation)
    print(*(f"{count:,} {name}" for name, count in sorted(counts.items())), f"{len(violations)} violations", sep=", ")
    processor = sum(after[:4]) - sum(before[:4])
    print(f"{after.elapsed - before.elapsed:,.0f} s, and {processor:,.0f} s of processor time without the brokers'")
    return bool(violations)


if __name__ == "__main__":
    sys.exit(main())
