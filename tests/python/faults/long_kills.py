"""The long runs of kills and power cuts: a load at half its top rate, in one process for each installation."""

import argparse
import gc
import itertools
import math
import random
import shutil
import tempfile
import time
from collections import Counter
from concurrent.futures import ProcessPoolExecutor, wait
from contextlib import ExitStack, closing
from pathlib import Path
from typing import NamedTuple

from faults import backends, kills
from faults.disk import Disk
from faults.workload import Workload
from harness import Server

BROKER_FAULT_INTERVAL = (25, 50)
PROGRESS_EVERY = 100
# The other kills leave their unsynced writes for a later cut.
POWER_CUT_SHARE = 0.8


class Outcome(NamedTuple):
    counts: Counter[str]
    totals: Counter[str]
    violations: list[str]


def prepare(options: argparse.Namespace, number: int, folder: Path, stack: ExitStack) -> kills.Killer:
    """One installation, whose load has no pace and has yet to start."""
    seed, server = options.seed + number, Server(folder)
    if options.backend == "postgres":
        # Only this run needs packages.
        from faults import postgres

        load = postgres.SqlWorkload(folder, postgres.Database(stack), seed, math.inf)
        return postgres.DatabaseKiller(stack.enter_context(closing(load)))
    url = backends.BACKENDS[options.backend].url()
    if options.backend == "redis":
        # Separate installations need separate databases.
        url = f"{str(url).removesuffix('/0').rstrip('/')}/{number}"
    load = stack.enter_context(closing(Workload([server], seed, backend=options.backend, broker=url)))
    if not options.cuts_power:
        return kills.Killer(load)
    disk = Disk(server, seed)
    if options.skip_syncs:
        disk.skip_syncs(options.skip_syncs)
    return kills.Killer(load, lambda: disk.cut_power() if load.dice.random() < POWER_CUT_SHARE else Counter())


def run_one(options: argparse.Namespace, number: int) -> Outcome:
    # Parsed answers are many and hold no cycles.
    gc.set_threshold(100_000)
    folder, violations = Path(tempfile.mkdtemp(prefix="forebay-faults-")), []
    deadline, count = time.monotonic() + options.minutes * 60, len(range(number, options.count, options.servers))
    with ExitStack() as stack:
        killer = prepare(options, number, folder, stack)
        load = killer.load
        try:
            load.start()
            top = options.top_rate / options.servers if options.top_rate else kills.top_rate(load)
            print(f"top rate: {top:,.0f} events a second", flush=True)
            load.pace.rate = top / 2
            killer.begin()
            killer.totals["top_rate"] = top
            while killer.counts["kills"] < count and time.monotonic() < deadline:
                killer.strike()
                if killer.counts["kills"] % PROGRESS_EVERY == 0:
                    print(f"{killer.counts['kills']} kills, {load.history.confirmed:,} events confirmed", flush=True)
            violations += load.drain().violations()
        except AssertionError as error:
            violations += [("stuck", str(error)[-600:]), *load.history.noted]
    if not violations:
        shutil.rmtree(folder)
    described = [f"{folder}: {rule}: {detail}" for rule, detail in violations]
    return Outcome(killer.counts + load.history.counts(), killer.totals, described)


def run(options: argparse.Namespace) -> tuple[Counter[str], list[str]]:
    """Meanwhile the broker that the installations share is killed and cut off, by turns."""
    dice, counts, totals, violations = random.Random(options.seed), Counter[str](), Counter[str](), []
    with ProcessPoolExecutor(options.servers) as pool:
        has_broker_faults = options.backend in backends.BROKERS and options.count > 0
        if has_broker_faults and not options.top_rate:
            # A fault of the broker would spoil the measurement, so that is a run of its own.
            measuring = argparse.Namespace(**vars(options) | {"count": 0})
            measured = list(pool.map(run_one, [measuring] * options.servers, range(options.servers)))
            options.top_rate = sum(outcome.totals["top_rate"] for outcome in measured)
            violations += [violation for outcome in measured for violation in outcome.violations]
        runs = [pool.submit(run_one, options, number) for number in range(options.servers)]
        for turn in itertools.count() if has_broker_faults else []:
            if not wait(runs, timeout=dice.uniform(*BROKER_FAULT_INTERVAL)).not_done:
                break
            if turn % 2:
                with backends.cut_off(options.backend):
                    time.sleep(dice.uniform(1, kills.PAUSE_SECONDS_MAX))
            else:
                backends.crash(options.backend)
            counts["broker cuts" if turn % 2 else "broker kills"] += 1
    for outcome in (each.result() for each in runs):
        counts.update(outcome.counts)
        totals.update(outcome.totals)
        violations += outcome.violations
    if totals["up_seconds"]:
        up, busy = (totals[f"{span}_events"] / totals[f"{span}_seconds"] * options.servers for span in ("up", "busy"))
        top = totals["top_rate"]
        print(f"events a second: {top:,.0f} at the top, {up:,.0f} while up, {busy:,.0f} just before a kill")
    return counts, violations
