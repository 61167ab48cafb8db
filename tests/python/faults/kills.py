"""Kills, pauses and restarts a server under load, and cuts off or kills its broker."""

import os
import signal
import subprocess
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from faults.workload import Workload

BROKER_URLS = {"redis": "REDIS_URL", "rabbitmq": "AMQP_URL", "kafka": "KAFKA_URL"}


def broker_url(backend: str) -> str | None:
    if backend == "embedded":
        return None
    assert BROKER_URLS[backend] in os.environ, f"{BROKER_URLS[backend]} is not set: run under scripts/with-brokers"
    return os.environ[BROKER_URLS[backend]]


def control(action: str, broker: str) -> None:
    subprocess.run([os.environ["BROKER_CONTROL"], action, broker], check=True)


def crash(broker: str) -> None:
    """Kills the broker, and returns once it answers again."""
    control("kill", broker)
    control("start", broker)


@contextmanager
def cut_off(broker: str) -> Iterator[None]:
    """The broker keeps its connections and answers nothing, as behind a broken network."""
    control("pause", broker)
    try:
        yield
    finally:
        control("resume", broker)


def pause(load: Workload, seconds: float) -> None:
    load.server.process.send_signal(signal.SIGSTOP)
    time.sleep(seconds)
    load.server.process.send_signal(signal.SIGCONT)


def kill(load: Workload, while_down: Callable[[], None] = lambda: None) -> None:
    """Strikes while events flow."""
    load.progress()
    time.sleep(load.dice.uniform(0, 0.05))
    load.server.kill()
    while_down()
    load.start_server()


def strike(load: Workload) -> Counter[str]:
    """One kill, and by chance another fault before it."""
    faults, roll = Counter(kills=1), load.dice.random()
    if roll < 0.1:
        # On a broker, some pauses outlast the server's claim on its subscriptions.
        load.progress()
        pause(load, load.dice.uniform(0, 15 if load.broker else 0.5))
        faults["pauses"] += 1
    elif roll < 0.15:
        load.progress()
        assert load.server.stop() == 0, "a graceful stop failed"
        load.start_server()
        faults["restarts"] += 1
    elif roll < 0.25:
        # Before it has recovered from the last one.
        load.server.kill()
        load.start_server()
        return faults
    kill(load)
    return faults
