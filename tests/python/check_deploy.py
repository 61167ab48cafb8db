"""The files of deploy/, each before the tool that reads it. Run by `scripts/check-deploy`."""

import json
import os
import re
import shlex
import subprocess
import sys
import urllib.error
import urllib.parse
import urllib.request
from pathlib import Path

import yaml

from harness import BINARY, HOST, ROOT, free_port, listens, toml_table, until
from test_deploy import KUBERNETES, start_pods
from test_secret_files import mount

DEPLOY = ROOT / "deploy"


def run(*command):
    return subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)


def test_the_kubernetes_file_meets_the_schemas(tmp_path):
    validate = [Path(sys.executable).with_name("kubernetes-validate"), "--strict"]
    done = run(*validate, KUBERNETES)
    assert done.returncode == 0 and done.stdout.count(" passed ") == KUBERNETES.read_text().count("\nkind:"), (
        done.stdout
    )
    (tmp_path / "misspelt.yaml").write_text(KUBERNETES.read_text().replace("readinessProbe", "readynessProbe"))
    assert run(*validate, tmp_path / "misspelt.yaml").returncode != 0


def test_systemd_accepts_the_unit_and_its_commands_start_and_reload_a_server(server):
    """No service manager runs it, so its restrictions are not in force."""
    unit = (DEPLOY / "systemd/forebay.service").read_text().replace("/usr/bin/forebay", str(BINARY))
    unit = re.sub(r"^# (LoadCredential=)", r"\1", unit, flags=re.MULTILINE).replace("/etc/forebay", str(server.folder))
    (server.folder / "forebay.service").write_text(unit)
    done = run("systemd-analyze", "verify", server.folder / "forebay.service")
    assert (done.returncode, done.stdout) == (0, "")
    assert (
        run(
            "systemd-analyze", "security", "--offline=true", "--threshold=20", server.folder / "forebay.service"
        ).returncode
        == 0
    )

    [start], reload = (re.findall(rf"^{key}=(.*)", unit, re.MULTILINE) for key in ("ExecStart", "ExecReload"))
    mount(server.folder / "credentials", **{re.search(r"^LoadCredential=([^:]+)", unit, re.MULTILINE)[1]: "a" * 32})
    config = (DEPLOY / "systemd/forebay.toml").read_text().replace("/run/credentials/forebay.service", "credentials")
    config = re.sub(r"^# (\[tokens|secret =|admin =)", r"\1", config, flags=re.MULTILINE)
    server.token, server.flags = "a" * 32, [*shlex.split(start)[2:], "--data-dir", "data"]
    assert server.start(config).http("GET", "/v1/backup").status == 200
    for command in reload:
        subprocess.run(command, shell=True, check=True, env=os.environ | {"MAINPID": str(server.process.pid)})
    until(lambda: "reloaded the configuration" in server.log(), "the reload")


def start_prometheus(stack, pods):
    """With the shipped file, but for how it finds the servers and how often it looks."""
    config, port = yaml.safe_load((DEPLOY / "prometheus/prometheus.yml").read_text()), free_port()
    assert run("promtool", "check", "config", "--syntax-only", DEPLOY / "prometheus/prometheus.yml").returncode == 0
    [job] = config["scrape_configs"]
    del job["dns_sd_configs"]
    job["static_configs"] = [{"targets": [f"{HOST}:{pod.port}" for pod in pods]}]
    job["authorization"]["credentials_file"] = "secrets/prometheus-token"
    config["global"] = {"scrape_interval": "1s", "evaluation_interval": "1s"}
    config["rule_files"] = [str(DEPLOY / "prometheus" / file) for file in config["rule_files"]]
    (pods[0].folder / "prometheus.yml").write_text(yaml.dump(config))
    command = [
        "prometheus",
        "--config.file=prometheus.yml",
        "--storage.tsdb.path=tsdb",
        f"--web.listen-address={HOST}:{port}",
    ]
    stack.callback(stack.enter_context(subprocess.Popen(command, cwd=pods[0].folder)).kill)
    until(lambda: listens(port), "Prometheus to listen")

    def query(expression):
        url = f"http://{HOST}:{port}/api/v1/query?{urllib.parse.urlencode({'query': expression})}"
        try:
            with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(url) as answer:
                return json.load(answer)["data"]["result"]
        except urllib.error.HTTPError as error:
            assert error.code == 503, f"{expression}: {error.read()}"
            return []

    return query


def test_prometheus_answers_every_query_of_the_dashboard_from_two_servers(database, stack, target, tmp_path):
    pods = start_pods(stack, tmp_path, database, 2, toml_table("sources.in", topic="t", verify="github", secrets=["a"]))
    target.respond = lambda _push: 204 if len(target.pushes) % 2 else 500
    failing = {"topics": ["t"], "target": target.url, "max_attempts": 1}
    subscriptions = {
        "failing": failing,
        "losing": {"topics": ["t"], "max_backlog": 2, "overflow": "drop-oldest"},
        "customer": failing | {"monitored": False},
    }
    for name, settings in subscriptions.items():
        pods[0].ok("PUT", f"/v1/subscriptions/{name}", settings)
    query = start_prometheus(stack, pods)

    def answered(expression):
        def look():
            pods[1].ok("POST", "/v1/topics/t/events", {"n": 1})
            return [series for series in query(expression) if series["value"][1] != "NaN"]

        return until(look, expression)

    answered('count(up{job="forebay"} == 1) == 2')
    for panel in json.loads((DEPLOY / "grafana/forebay.json").read_text())["panels"]:
        for line in panel["targets"]:
            series = answered(line["expr"].replace("$subscription", ".*").replace("$__rate_interval", "1m"))
            # Each line of a chart appears once, however many servers report it.
            labels = re.findall(r"{{(\w+)}}", line.get("legendFormat", ""))
            legends = [[it["metric"][label] for label in labels] for it in series]
            assert not labels or all(legends.count(legend) == 1 for legend in legends), line["expr"]

    answered('ALERTS{alertname="ForebayEventsLost", subscription="losing"}')
    until(lambda: any(it["subject"] == "customer" for it in pods[0].ok("GET", "/v1/findings")["findings"]), "a finding")
    answered('ALERTS{alertname="ForebayWarningFinding", subject="failing"}')
    assert query('ALERTS{subject="customer"} or ALERTS{subscription="customer"}') == []
