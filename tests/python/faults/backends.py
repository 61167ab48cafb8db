"""What a load can ask of each back end, and the faults of the brokers that scripts/with-brokers starts."""

import os
import subprocess
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple


class Backend(NamedTuple):
    """`is_exact`: an accepted ack is final, and the ledger counts each event once. `variable` holds a broker's URL."""

    variable: str | None = None
    delays: bool = True
    deduplicates: bool = True
    trims: bool = True
    replays: bool = True
    is_exact: bool = True

    def url(self) -> str | None:
        if self.variable is None:
            return None
        assert self.variable in os.environ, f"{self.variable} is not set: run under scripts/with-brokers"
        return os.environ[self.variable]


BROKERS = {
    "redis": Backend("REDIS_URL", delays=False),
    "rabbitmq": Backend("AMQP_URL", delays=False, deduplicates=False, trims=False, replays=False, is_exact=False),
    "kafka": Backend("KAFKA_URL", delays=False, deduplicates=False, trims=False),
}
BACKENDS = {"embedded": Backend(), "postgres": Backend("POSTGRES_URL"), **BROKERS}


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
