"""Mutates good input for each parser that Forebay has of its own. It may be taken or refused, and nothing else."""

import random
from collections import Counter
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial

from faults.backends import BACKENDS
from faults.fuzz import commands, routes
from faults.fuzz.mutation import Misbehaved, Trial
from harness import Server, toml_table, until

VIOLATIONS_MAX = 20
MEMORY_BYTES_MAX = 4 * 2**30


def outbox_trial(server: Server, stack: ExitStack) -> Trial:
    # Only PostgreSQL needs packages.
    from faults.fuzz import outbox

    return outbox.outbox_trial(server, stack)


Parser = Callable[[Server, ExitStack], Trial]
COMMANDS: dict[str, Parser] = {
    "toml": partial(commands.file_trial, "settings.toml", ["check", "--config"]),
    "postgres-url": partial(commands.file_trial, "postgres.toml", ["check", "--config"]),
    "bunny": partial(commands.file_trial, "bunny.yml", ["check", "--bunny"]),
    "protean": partial(commands.file_trial, "domain.toml", ["check", "--protean"]),
    "scenario": partial(commands.file_trial, "scenario.toml", ["lab", "--json"]),
    "lab": commands.lab_trial,
    "diff": commands.diff_trial,
    "secrets": commands.secrets_trial,
    "otel": commands.otel_trial,
}
# What these take reaches the back end.
STORED: dict[str, Parser] = {
    "events": routes.events_trial,
    "definitions": routes.definitions_trial,
    "sources": routes.sources_trial,
}
ROUTES = STORED | {"targets": routes.targets_trial, "tokens": routes.tokens_trial, "proposal": routes.proposal_trial}
PARSERS = COMMANDS | ROUTES | {"outbox": outbox_trial}


def parsers_for(backend: str) -> list[str]:
    return [*COMMANDS, *ROUTES] if backend == "embedded" else [*STORED, *["outbox"] * (backend == "postgres")]


def use_backend(server: Server, backend: str, stack: ExitStack) -> None:
    tables = ""
    if backend == "postgres":
        from postgres_harness import new_database

        server.flags = ["--store", new_database(stack)]
    elif url := BACKENDS[backend].url():
        tables = toml_table("backends.broker", url=url) + toml_table("defaults.topic", backend="broker")
    (server.folder / "forebay.toml").write_text(tables)


def check_restart(server: Server) -> None:
    """Whatever it took, it can load again."""
    assert server.stop() == 0, "a graceful stop failed"
    server.start()
    until(lambda: server.http("GET", "/readyz").status == 200, "readiness after a restart")


def run(
    server: Server, parser: str, seed: int, count: int, backend: str = "embedded"
) -> tuple[Counter[str], list[str]]:
    """How many inputs were taken and refused, and what went wrong."""
    outcomes, violations = Counter[str](), []
    server.wrapper = ["prlimit", f"--data={MEMORY_BYTES_MAX}"]
    try:
        with ExitStack() as stack:
            use_backend(server, backend, stack)
            stack.callback(server.close)
            trial = PARSERS[parser](server, stack)
            for number in range(seed, seed + count):
                try:
                    outcomes[trial(random.Random(number))] += 1
                except Misbehaved as error:
                    violations.append(f"{parser}, seed {number}: {error}")
                if len(violations) == VIOLATIONS_MAX:
                    break
            if parser not in COMMANDS:
                check_restart(server)
    except (AssertionError, OSError) as error:
        violations.append(f"{parser}, after {outcomes.total()} inputs: {error!r}")
    return outcomes, violations + [line for line in server.log().splitlines() if "panicked" in line][:VIOLATIONS_MAX]
