"""Fixtures for tests of the real binary: FOREBAY_BIN, or by default the debug build."""

import os
from contextlib import closing

import pytest

from harness import Relay, Server, Target

pytest_plugins = ["console_harness", "postgres_harness"]


@pytest.fixture(autouse=True)
def no_outside_server(monkeypatch):
    """A developer's own settings must not point a test at a real server."""
    own = [
        "FOREBAY_URL",
        "FOREBAY_TOKEN",
        "FOREBAY_TOKEN_FILE",
        "FOREBAY_STORE",
        "FOREBAY_STORE_FILE",
        "FOREBAY_CA_FILE",
    ]
    for name in own + [name for name in os.environ if name.startswith("OTEL_")]:
        monkeypatch.delenv(name, raising=False)


@pytest.fixture
def server(tmp_path):
    """Not yet started: call `server.start(config)`. Its log shows when the test fails."""
    with closing(Server(tmp_path)) as server:
        yield server
    print(server.log())


@pytest.fixture
def target():
    with closing(Target()) as target:
        yield target


@pytest.fixture
def relay(server):
    with closing(Relay(server.port)) as relay:
        yield relay


@pytest.fixture
def redis_url():
    return os.environ.get("REDIS_URL") or pytest.fail("REDIS_URL is not set: run under scripts/with-brokers")


@pytest.fixture
def amqp_url():
    return os.environ.get("AMQP_URL") or pytest.fail("AMQP_URL is not set: run under scripts/with-brokers")
