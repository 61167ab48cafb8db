"""The Kubernetes file's configuration makes servers that work as one. check_deploy.py has the slower checks."""

import uuid
from contextlib import closing

import pytest
import yaml

from harness import HOST, ROOT, Server, until
from test_secret_files import mount

KUBERNETES = ROOT / "deploy/kubernetes/forebay.yaml"


def start_pods(stack, folder, database, count, more_tables=""):
    """Servers with the files that the manifest mounts, but on loopback. Their token is the operator's."""
    objects = {it["kind"]: it for it in yaml.safe_load_all(KUBERNETES.read_text())}
    [secret] = [
        source["secret"]
        for volume in objects["Deployment"]["spec"]["template"]["spec"]["volumes"]
        for source in volume.get("projected", {}).get("sources", [])
        if "secret" in source
    ]
    values = {"store": database, "operator-token": uuid.uuid4().hex, "prometheus-token": uuid.uuid4().hex}
    pods = []
    for number in range(count):
        pod = stack.enter_context(closing(Server(folder / f"pod-{number}")))
        mount(
            pod.folder / "secrets",
            **{item["path"].removeprefix("secrets/"): values[item["key"]] for item in secret["items"]},
        )
        pod.token, pod.env, pod.flags = values["operator-token"], {"POD_IP": HOST}, ["--data-dir", "data"]
        pods.append(pod.start(objects["ConfigMap"]["data"]["forebay.toml"].replace("4710", str(pod.port)), more_tables))
        until(lambda pod=pod: pod.http("GET", "/readyz", headers={"Authorization": ""}).status == 200, "it to be ready")
    return pods


@pytest.mark.brokers
def test_the_pods_of_the_kubernetes_file_work_as_one(database, stack, tmp_path):
    first, second = start_pods(stack, tmp_path, database, 2)
    assert "WARN" not in first.log()
    assert first.http("GET", "/v1/topics", headers={"Authorization": ""}).status == 401
    first.ok("PUT", "/v1/subscriptions/s", {"topics": ["t"]})
    second.ok("POST", "/v1/topics/t/events", {"n": 1})
    [event] = until(lambda: second.http("POST", "/v1/subscriptions/s/pull", {"wait": "1s"}).json().get("events"))
    assert first.ok("POST", "/v1/subscriptions/s/ack", {"receipts": [event["receipt"]]})["accepted"] == 1
