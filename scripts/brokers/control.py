"""What $BROKER_CONTROL does."""

import os
import shlex
import shutil
import signal
import subprocess
import sys
from pathlib import Path

from . import kafka_acls, postgres
from .server import Failure, Server

STALL_QUORUM_QUEUES = """
Queues = [amqqueue:get_pid(Queue) || Queue <- rabbit_amqqueue:list_by_type(quorum)],
[catch sys:suspend(Queue) || Queue <- Queues],
[timer:apply_after(5000, sys, resume, [Queue]) || Queue <- Queues].
"""


def start(servers: list[Server]) -> None:
    for server in servers:
        server.launch()
        if server.protocol == "epmd":
            # Erlang would otherwise start one of its own, which nobody stops.
            server.await_ready()
    for server in servers:
        server.await_ready()
        if server.protocol == "kafka":
            kafka_acls.grant_least_rights(server.port)


def pause(servers: list[Server]) -> None:
    for server in servers:
        server.signal(signal.SIGSTOP)


def resume(servers: list[Server]) -> None:
    for server in servers:
        server.signal(signal.SIGCONT)


def end(servers: list[Server], number: signal.Signals, for_postgres: signal.Signals) -> None:
    for server in servers:
        server.signal(for_postgres if server.protocol == "postgres" else number)
    resume(servers)
    for server in servers:
        server.await_exit()


def stop(servers: list[Server]) -> None:
    # On SIGTERM PostgreSQL would wait for its clients to leave.
    end(servers, signal.SIGTERM, for_postgres=signal.SIGINT)


def kill(servers: list[Server]) -> None:
    end(servers, signal.SIGKILL, for_postgres=signal.SIGKILL)


def discard(servers: list[Server]) -> None:
    """The data is thrown away, but PostgreSQL has shared memory to give back."""
    end(servers, signal.SIGKILL, for_postgres=signal.SIGQUIT)


def remove(servers: list[Server]) -> None:
    discard(servers)
    for server in servers:
        shutil.rmtree(server.file("data"), ignore_errors=True)


def promote(servers: list[Server]) -> None:
    for server in servers:
        postgres.promote(server)


def restart(servers: list[Server]) -> None:
    stop(servers)
    start(servers)


def stall(servers: list[Server]) -> None:
    """RabbitMQ goes on answering, but for five seconds its quorum queues do not, as when they have no leader."""
    for server in servers:
        if server.protocol != "amqp":
            raise Failure("only rabbitmq can be stalled")
        command = [str(Path(server.command[0]).with_name("rabbitmqctl")), "eval", STALL_QUORUM_QUEUES]
        subprocess.run(command, env=os.environ | server.environment, stdout=subprocess.DEVNULL, check=True)


ACTIONS = {action.__name__: action for action in (stop, kill, start, restart, pause, resume, stall, promote, remove)}


def write_launcher(root: Path) -> Path:
    scripts = shlex.quote(str(Path(__file__).resolve().parent.parent))
    command = shlex.join([sys.executable, "-B", "-m", __name__, str(root)])
    launcher = root / "broker-control"
    launcher.write_text(f'#!/bin/sh\ncd {scripts} && exec {command} "$@"\n')
    launcher.chmod(0o755)
    return launcher


def named(root: Path, name: str) -> list[Server]:
    servers = [server for server in Server.all_in(root) if name in (server.name, server.name.split("-")[0])]
    if not servers:
        raise Failure(f"this run has no broker called {name!r}")
    return servers


def add(server: Server) -> None:
    start([server])
    print(server.name, postgres.url(server))


def main(root: Path, arguments: list[str]) -> None:
    match arguments:
        case ["add", "postgres"]:
            add(postgres.cluster(root))
        case ["add", "standby", primary]:
            add(postgres.standby(root, named(root, primary)[0]))
        case ["add", "pgbouncer", database]:
            add(postgres.pooler(root, named(root, database)[0]))
        case ["follow", name, primary]:
            remove(servers := named(root, name))
            postgres.copy(named(root, primary)[0], Path(servers[0].directory))
            start(servers)
        case ["allow" | "deny" | "forget" as action, user, resource, name, operations]:
            kafka_acls.change(named(root, "kafka")[0].port, action, user, resource, name, operations)
        case [action, name] if action in ACTIONS:
            ACTIONS[action](named(root, name))
        case _:
            raise Failure(f"usage: $BROKER_CONTROL {'|'.join(ACTIONS)} NAME; `scripts/with-brokers --help` has more")


if __name__ == "__main__":
    try:
        main(Path(sys.argv[1]), sys.argv[2:])
    except Failure as failure:
        sys.exit(f"broker-control: {failure}")
