"""Each package in dist/, installed outside the checkout, delivers an event. Run by `scripts/package check`."""

import os
import subprocess
import sys

import harness
from harness import PATIENCE, ROOT

PYTHON_PROGRAM = """
import forebay, os, signal
assert forebay.__file__.startswith(os.getcwd())
app = forebay.App()

@app.handler("orders", name="billing")
def bill(event):
    print(event.data["order_id"])
    os.kill(os.getpid(), signal.SIGTERM)

forebay.Client().publish("orders", {"order_id": "A"})
app.run()
"""

NODE_PROGRAM = """
import { App, Client } from "forebay";
const app = new App();
app.handler("orders", { name: "billing" }, (event) => {
  console.log(event.data.order_id);
  process.kill(process.pid, "SIGTERM");
});
await new Client().publish("orders", { order_id: "A" });
await app.run();
"""


def built(pattern):
    [package] = (ROOT / "dist").glob(pattern)
    return package


def run(server, *command, timeout=5 * PATIENCE):
    env = os.environ | {"FOREBAY_URL": server.url}
    options = {"stdout": subprocess.PIPE, "text": True, "check": True, "timeout": timeout}
    return subprocess.run(command, cwd=server.folder, env=env, **options).stdout


def pushes_an_event(server, target):
    server.start()
    server.cli("subscriptions", "set", "billing", "topics=orders", f"target={target.url}", check=True)
    server.cli("publish", "orders", "A", check=True)
    server.settles("billing", acked=1)
    assert [push.body for push in target.pushes] == [b"A"]


def test_deb(server, target, monkeypatch):
    root = server.folder / "root"
    run(server, "dpkg-deb", "--extract", built("forebay_*.deb"), root)
    assert "_forebay()" in (root / "usr/share/bash-completion/completions/forebay").read_text()
    assert "ExecStart=/usr/bin/forebay " in (root / "lib/systemd/system/forebay.service").read_text()
    monkeypatch.setattr(harness, "BINARY", root / "usr/bin/forebay")
    server.flags = ["--config", root / "etc/forebay/forebay.toml", "--data-dir", "data"]
    pushes_an_event(server, target)


def test_cargo(server, target, monkeypatch):
    install = ["cargo", "install", "--locked", "--git", ROOT.as_uri(), "--root", "root", "forebay-server"]
    run(server, *install, timeout=None)
    monkeypatch.setattr(harness, "BINARY", server.folder / "root/bin/forebay")
    pushes_an_event(server, target)


def test_wheel(server):
    run(server, sys.executable, "-m", "venv", "--without-pip", "venv")
    pip = [sys.executable, "-m", "pip", "--python", "venv/bin/python"]
    run(server, *pip, "install", "--no-index", built("forebay-*.whl"))
    assert run(server.start(), "venv/bin/python", "-I", "-c", PYTHON_PROGRAM) == "A\n"
    server.settles("billing", acked=1)


def test_npm(server):
    (server.folder / "package.json").write_text("{}")
    run(server, "npm", "install", "--offline", "--no-audit", built("forebay-*.tgz"))
    assert (server.folder / "node_modules/forebay/dist/index.d.ts").exists()
    assert run(server.start(), "node", "--input-type=module", "--eval", NODE_PROGRAM) == "A\n"
    server.settles("billing", acked=1)
