"""Secrets that come from files, and are read again on a reload."""

import base64
import os
import subprocess
import uuid
from urllib.parse import urlsplit

import pytest
from standardwebhooks import Webhook

from harness import BINARY, HOST, free_port, listens, toml_table, until
from postgres_harness import sql
from test_sources import BODY, by_stripe, send


def mount(folder, **secrets):
    """As Kubernetes does: each file is a link through `..data`, which is swapped in one step."""
    version = folder / f"..{uuid.uuid4().hex}"
    version.mkdir(parents=True)
    for name, value in secrets.items():
        (version / name).write_text(value)
        if not (folder / name).is_symlink():
            (folder / name).symlink_to(f"..data/{name}")
    (folder / "..next").symlink_to(version.name)
    (folder / "..next").replace(folder / "..data")


def signing_secret(word):
    return "whsec_" + base64.b64encode(word.encode() * 8).decode()


def test_every_kind_of_secret_is_read_again_on_a_reload(server, target):
    def rotate(word):
        files = {"token": f"hush-{word}\n", "header": f"\ufeffhush-{word}\r\n", "stripe": f"whsec_hush-{word}"}
        mount(server.folder / "secrets", signing=signing_secret(word), **files)
        server.token = f"hush-{word}"

    def is_in_force(word, count):
        assert (
            send(
                server, BODY.replace("evt_1", word), by_stripe(BODY.replace("evt_1", word), f"whsec_hush-{word}")
            ).status
            == 200
        )
        server.settles("s", acked=count)
        push = target.pushes[-1]
        assert push.headers["Authorization"] == f"Bearer hush-{word}"
        return Webhook(signing_secret(word)).verify(push.body, dict(push.headers))

    rotate("old")
    server.env = {"STRIPE_FILE": str(server.folder / "secrets/stripe")}
    server.start(
        toml_table("tokens.a", secret="${file:secrets/token}", admin=True),
        toml_table("sources.in", topic="t", verify="stripe", secrets=["${STRIPE}"]),
        toml_table("subscriptions.s", topics=["t"], target=target.url, signing_secret="${file:secrets/signing}"),
        toml_table("subscriptions.s.headers", Authorization="Bearer ${file:secrets/header}"),
    )
    assert is_in_force("old", 1)
    rotate("new")
    assert server.reload() and is_in_force("new", 2)
    assert server.http("GET", "/v1/topics", headers={"Authorization": "Bearer hush-old"}).status == 401
    assert send(server, BODY, by_stripe(BODY, "whsec_hush-old")).status == 401

    env = os.environ | {"FOREBAY_URL": server.url, "FOREBAY_TOKEN_FILE": str(server.folder / "secrets/token")}
    audit = subprocess.run([BINARY, "audit"], env=env, capture_output=True, text=True, check=True).stdout
    assert "signing_secret replaced" in audit and "hush" not in audit + server.log()

    (server.folder / "secrets/token").write_text("\n")
    assert not server.reload() and "secrets/token is empty" in server.log()
    assert server.http("GET", "/v1/topics").status == 200


@pytest.mark.parametrize(
    ("written", "words"),
    [
        ("${file:absent}", "absent cannot be read: No such file"),
        ("${file:.}", "cannot be read: Is a directory"),
        ("${file:binary}", "binary cannot be read"),
        ("${file:}", "starts no"),
        ("${file:${FOLDER}/token}", "starts no"),
        ("${file:lines}", "printable ASCII"),
    ],
)
def test_a_file_that_gives_no_secret_is_refused_with_its_line(server, written, words):
    (server.folder / "binary").write_bytes(b"hush\xff")
    (server.folder / "lines").write_text("hush\nhush")
    (server.folder / "forebay.toml").write_text(toml_table("tokens.a", secret=written, admin=True))
    done = server.cli("check")
    assert done.returncode == 2 and "forebay.toml:2: tokens.a.secret: " in done.stderr and words in done.stderr
    assert "hush" not in done.stderr


def test_a_path_starts_at_the_file_and_a_request_reads_none(server):
    mount(server.folder / "etc", name="orders\n")
    (server.folder / "etc/forebay.toml").write_text(
        toml_table("subscriptions.s", topics=["${file:name}", "${file:no|t}"])
    )
    server.flags = ["--config", "etc/forebay.toml"]
    assert server.start().status("s")["topics"] == ["orders", "t"]
    assert server.http("PUT", "/v1/subscriptions/other", {"topics": ["${file:name}"]}).status == 422


def delivers(server, name):
    until(lambda: server.http("POST", f"/v1/topics/{name}/events", b"1").status == 201, "a publish")
    until(lambda: server.http("POST", f"/v1/subscriptions/{name}/pull", {"wait": "1s"}).json().get("events"), "a pull")


@pytest.mark.brokers
def test_the_stores_password_is_rotated_without_a_restart(server, database):
    role, place = f"r{uuid.uuid4().hex}", urlsplit(database)
    sql(database, f"CREATE ROLE {role} LOGIN PASSWORD 'hush-old'; GRANT CREATE ON DATABASE {place.path[1:]} TO {role}")
    url = f"postgres://{role}:%s@{place.hostname}:{place.port}{place.path}"
    mount(server.folder / "secrets", store=url % "hush-old")
    server.env = {"FOREBAY_STORE_FILE": "secrets/store"}
    delivers(server.start(toml_table("subscriptions.t", topics=["t"])), "t")

    sql(database, f"ALTER ROLE {role} PASSWORD 'hush@new'")
    mount(server.folder / "secrets", store=url % "hush%40new")
    assert server.reload()
    assert sql(database, "SELECT pg_terminate_backend(pid, 5000) FROM pg_stat_activity WHERE usename = %s", role)
    delivers(server, "t")
    assert "hush" not in server.log()

    mount(server.folder / "secrets", store=url.replace(role, "other") % "hush%40new")
    assert not server.reload() and "takes a restart" in server.log()


def mends_a_wrong_password(server, backend, password):
    name = uuid.uuid4().hex
    mount(server.folder / "secrets", password="hush-wrong")
    server.start(backend, toml_table(f"topics.{name}", backend="b"), toml_table(f"subscriptions.{name}", topics=[name]))
    until(lambda: 'forebay_backend_up{backend="b"} 0' in server.http("GET", "/metrics").body.decode(), "a refusal")
    mount(server.folder / "secrets", password=password)
    assert server.reload()
    delivers(server, name)


@pytest.mark.brokers
def test_redis_takes_up_a_new_password(server, stack):
    port = free_port()
    command = ["redis-server", "--bind", HOST, "--port", str(port), "--save", "", "--requirepass", "hush right"]
    stack.callback(stack.enter_context(subprocess.Popen(command, stdout=subprocess.DEVNULL)).kill)
    until(lambda: listens(port), "Redis to listen")
    backend = toml_table("backends.b", url=f"redis://{HOST}:{port}", password="${file:secrets/password}")
    mends_a_wrong_password(server, backend, "hush right")


@pytest.mark.brokers
def test_rabbitmq_takes_up_a_new_password(server, amqp_url):
    password = urlsplit(amqp_url).password
    url = amqp_url.replace(f":{password}@", ":${file:secrets/password}@")
    mends_a_wrong_password(server, toml_table("backends.b", url=url), password)


@pytest.mark.brokers
def test_kafka_takes_up_a_new_password(server):
    login = {
        '"security.protocol"': "sasl_plaintext",
        '"sasl.mechanism"': "SCRAM-SHA-512",
        '"sasl.username"': "forebay",
        '"sasl.password"': "${file:secrets/password}",
    }
    backend = toml_table("backends.b", url=os.environ["KAFKA_SASL_URL"], **login)
    mends_a_wrong_password(server, backend, "forebay-secret")
