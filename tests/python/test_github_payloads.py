"""The main job on real input: GitHub's webhook payloads, through an outage and two crashes."""

import json
import subprocess
import tarfile
import threading
from collections import defaultdict
from itertools import groupby

import pytest

from harness import PATIENCE, ROOT, toml_table, until

PACKAGE, VERSION = "@octokit/webhooks-examples", "7.6.1"


@pytest.fixture
def payloads():
    archive = ROOT / ".cache" / f"octokit-webhooks-examples-{VERSION}.tgz"
    if not archive.exists():
        archive.parent.mkdir(exist_ok=True)
        subprocess.run(["npm", "pack", "--silent", f"{PACKAGE}@{VERSION}"], cwd=archive.parent, check=True)
    with tarfile.open(archive) as package:
        kinds = json.load(package.extractfile("package/api.github.com/index.json"))
    return [json.dumps(example, ensure_ascii=False).encode() for kind in kinds for example in kind["examples"]]


def by_repository(events):
    groups = defaultdict(list)
    for id_, body in events:
        if repository := json.loads(body).get("repository"):
            groups[repository["id"]].append(id_)
    return groups


def test_every_payload_arrives_byte_for_byte_and_in_order_for_its_repository(server, target, payloads):
    assert len(payloads) == 329
    (server.folder / "github.jsonl").write_bytes(b"\n".join(payloads) + b"\n")
    target.close()
    settings = {"order_by": "data.repository.id", "retry_delay": "50ms", "breaker_reset": "200ms"}
    server.start(toml_table("subscriptions.ci", topics=["github"], target=target.url, **settings))

    published = server.cli("publish", "github", "--lines", "github.jsonl")
    assert (published.returncode, published.stdout) == (0, "Published 329 events to github.\n"), published.stderr
    until(lambda: server.status("ci")["last_error"], "a push to fail")
    server.kill()

    # The second crash comes with pushes in flight.
    crashed = threading.Event()
    target.respond = lambda _: 204 if len(target.pushes) < 150 or crashed.wait(PATIENCE) else 500
    target.open()
    server.start()
    until(lambda: len(target.pushes) >= 150, "half of the pushes")
    server.kill()
    crashed.set()
    server.start()
    server.settles("ci", received=329, acked=329)

    ids = server.ok("GET", "/v1/topics/github/events?limit=1000")["events"]
    sent = list(zip((event["id"] for event in ids), payloads, strict=True))
    arrived = [(push.headers["Forebay-Id"], push.body) for push in target.pushes]
    assert set(arrived) == set(sent)
    assert {push.headers["Content-Type"] for push in target.pushes} == {"application/json"}
    # A crash may repeat a repository's latest event, but never an earlier one.
    order = {repository: [id_ for id_, _ in groupby(ids)] for repository, ids in by_repository(arrived).items()}
    assert order == by_repository(sent)
