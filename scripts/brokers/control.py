"""What $BROKER_CONTROL does."""

import os
import shlex
import signal
import subprocess
import sys
from pathlib import Path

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


def pause(servers: list[Server]) -> None:
    for server in servers:
        server.signal(signal.SIGSTOP)


def resume(servers: list[Server]) -> None:
    for server in servers:
        server.signal(signal.SIGCONT)


def end(servers: list[Server], number: signal.Signals) -> None:
    for server in servers:
        server.signal(number)
    resume(servers)
    for server in servers:
        server.await_exit()


def stop(servers: list[Server]) -> None:
    end(servers, signal.SIGTERM)


def kill(servers: list[Server]) -> None:
    end(servers, signal.SIGKILL)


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


ACTIONS = {action.__name__: action for action in (stop, kill, start, restart, pause, resume, stall)}


def write_launcher(root: Path) -> Path:
    scripts = shlex.quote(str(Path(__file__).resolve().parent.parent))
    command = shlex.join([sys.executable, "-B", "-m", __name__, str(root)])
    launcher = root / "broker-control"
    launcher.write_text(f'#!/bin/sh\ncd {scripts} && exec {command} "$@"\n')
    launcher.chmod(0o755)
    return launcher


def main(root: Path, arguments: list[str]) -> None:
    if len(arguments) != 2 or arguments[0] not in ACTIONS:
        raise Failure(f"usage: $BROKER_CONTROL {'|'.join(ACTIONS)} redis|rabbitmq|kafka|kafka-N")
    action, name = arguments
    servers = [server for server in Server.all_in(root) if name in (server.name, server.name.split("-")[0])]
    if not servers:
        raise Failure(f"this run has no broker called {name!r}")
    ACTIONS[action](servers)


if __name__ == "__main__":
    try:
        main(Path(sys.argv[1]), sys.argv[2:])
    except Failure as failure:
        sys.exit(f"broker-control: {failure}")
