"""The manual is true: its commands work as printed, its links lead somewhere, and the shipped files are valid."""

import os
import re
import shlex
import subprocess
from contextlib import ExitStack
from urllib.parse import unquote

import pytest

from harness import BINARY, HOST, PATIENCE, ROOT, free_port, listens, until

FENCE = re.compile(r"^```(\w*)\n(.*?)^```$", re.MULTILINE | re.DOTALL)
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md")), *sorted(ROOT.glob("clients/*/README.md"))]
EXAMPLE_ID = "fkbjmr022q"


def shows(output, printed):
    """Whether each printed line is in the output, in order. `…` stands for any text; spacing is free."""
    lines = [" ".join(line.replace(EXAMPLE_ID, "…").split()) for line in printed.splitlines()]
    patterns = [".*".join(map(re.escape, line.split("…"))) for line in lines]
    remaining = (" ".join(line.split()) for line in output.splitlines())
    return all(any(re.search(pattern, line) for line in remaining) for pattern in patterns)


class Reader:
    """Follows a page, in a folder that stands for the checkout, with free ports in place of the printed ones."""

    def __init__(self, folder, stack):
        self.folder, self.stack = folder, stack
        self.ports = {"4710": str(free_port()), "8080": str(free_port())}
        self.address = f"{HOST}:{self.ports['4710']}"
        self.env = os.environ | {"FOREBAY_BIN": str(BINARY), "FOREBAY_URL": f"http://{self.address}"}
        self.exports, self.last_commands, self.last_output = [], "", ""
        self.other_terminals = folder / "terminals.log"
        (folder / "target/release").mkdir(parents=True)
        (folder / "target/release/forebay").symlink_to(BINARY)

    def follow(self, page):
        text = re.sub(r"\b(4710|8080)\b", lambda port: self.ports[port[0]], page.read_text())
        for language, block in FENCE.findall(text):
            if language == "sh":
                self.type(block)
            elif language == "text":
                self.expect(block)
            else:
                (self.folder / block.splitlines()[0].removeprefix("# ")).write_text(block)

    def type(self, block):
        commands = []
        for line in block.splitlines():
            match shlex.split(line, comments=True):
                case ["scripts/run"]:
                    self.leave_running([ROOT / "scripts/run", "--listen", self.address], self.ports["4710"])
                case ["python3", "receiver.py"] as receiver:
                    self.leave_running(receiver, self.ports["8080"])
                case ["scripts/test"]:
                    assert os.access(ROOT / "scripts/test", os.X_OK)
                case ["export", _]:
                    self.exports.append(line)
                case _:
                    commands.append(line)
        self.last_commands = "\n".join(commands)
        self.run()

    def run(self):
        script = "\n".join([*self.exports, self.last_commands])
        options = {"cwd": self.folder, "env": self.env, "capture_output": True, "text": True, "timeout": PATIENCE}
        done = subprocess.run(["bash", "-eo", "pipefail", "-c", script], **options)
        # The doctor exits 1 when it finds something.
        assert done.returncode == 0 or self.last_commands == "forebay doctor", f"{script}\n{done.stderr}"
        self.last_output = done.stdout

    def leave_running(self, command, port):
        log = self.stack.enter_context(self.other_terminals.open("ab"))
        process = self.stack.enter_context(
            subprocess.Popen(command, cwd=self.folder, env=self.env, stdout=log, stderr=log)
        )
        self.stack.callback(process.kill)

        def is_up():
            assert process.poll() is None, self.other_terminals.read_text()
            return listens(int(port))

        until(is_up, f"{command} to listen")

    def expect(self, printed):
        def seen():
            return f"{self.last_output}\n{self.other_terminals.read_text()}"

        def is_shown():
            if shows(seen(), printed):
                return True
            # A reader who was too quick would look again.
            if self.last_commands.startswith(("forebay doctor", "forebay subscriptions status")):
                self.run()

        until(is_shown, lambda: f"\n{printed}in\n{seen()}")


@pytest.mark.parametrize("page", ["README.md", "docs/getting-started.md"])
def test_the_commands_of_a_page_give_the_output_that_it_prints(page, tmp_path):
    assert "```text" in (ROOT / page).read_text()
    with ExitStack() as stack:
        Reader(tmp_path, stack).follow(ROOT / page)


def anchors(page):
    headings = re.findall(r"^#+ (.*)", FENCE.sub("", page.read_text()), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


def links(page):
    """The relative ones, each as a file and an anchor."""
    for link in re.findall(r"\]\(([^)\s]+)\)", FENCE.sub("", page.read_text())):
        if not re.match(r"\w+:", link):
            path, _, anchor = unquote(link).partition("#")
            yield (page.parent / path).resolve() if path else page, anchor


def test_every_relative_link_leads_to_a_file_and_a_heading():
    broken = [
        f"{page.relative_to(ROOT)}: {file}#{anchor}"
        for page in PAGES
        for file, anchor in links(page)
        if not file.exists() or (anchor and anchor not in anchors(file))
    ]
    assert broken == []


def test_the_readme_or_the_manuals_first_page_links_to_every_page():
    linked = {file for index in ("README.md", "docs/README.md") for file, _ in links(ROOT / index)}
    assert set(ROOT.glob("docs/**/*.md")) - linked == set()


@pytest.mark.parametrize("file", ["systemd/forebay.toml", "docker/forebay.toml"])
def test_a_shipped_configuration_starts_a_server_whose_probes_need_no_token(file, server):
    text = (ROOT / "deploy" / file).read_text()
    (server.folder / "forebay.toml").write_text(text)
    server.token = "0123456789abcdef0123456789abcdef"
    server.cli("check", check=True)
    server.env, server.flags, server.token = {"FOREBAY_TOKEN": server.token}, ["--data-dir", "data"], None
    server.start()
    assert [server.http("GET", probe).status for probe in ("/livez", "/readyz")] == [200, 200]
    assert server.http("GET", "/v1/topics").status == (401 if "0.0.0.0" in text else 200)
