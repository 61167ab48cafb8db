"""Each page of docs/guides works as printed, typed into one shell in an empty folder.

An `sh` block is typed, and must succeed. A `text` block must be in the output of the block before it; if that one only
looks at something, it is typed again until it is. Any other block whose first line is a comment with a file's name is
saved as that file. The ports in PORTS become free ones, and a `postgres://` URL becomes that of an empty database.
"""

import contextlib
import os
import re
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from harness import BINARY, ROOT, free_port, until
from postgres_harness import exported
from test_docs import FENCE, shows

GUIDES = sorted(ROOT.glob("docs/guides/*.md"))
PORTS = re.compile(r"\b(471[0-2]|808[01])\b")
DATABASE = re.compile(r"postgres://[^\s\"']+")
FILE_NAME = re.compile(r"(?:#|//) ([\w./-]+\.\w+)\n")
LOOKS = re.compile(
    r"cat |sort |grep |forebay (doctor|diff|attempts|audit|tail|trace|dlq (list|show|summary)|subscriptions status)"
)


class Terminal:
    """`forebay` is the binary under test, and `python3` has the client and the tests' packages."""

    def __init__(self, folder, *more_programs):
        self.screen, self.blocks = folder / "screen.log", 0
        programs = [str(BINARY.parent), str(Path(sys.executable).parent), *more_programs, os.environ["PATH"]]
        env = os.environ | {"PATH": os.pathsep.join(programs), "PYTHONPATH": str(ROOT / "clients/python/src")}
        with self.screen.open("ab") as screen:
            options = {"stdin": subprocess.PIPE, "stdout": screen, "stderr": screen, "start_new_session": True}
            self.shell = subprocess.Popen(["bash", "-eo", "pipefail"], cwd=folder, env=env, **options)

    def type(self, commands):
        """Returns what they print."""
        self.blocks += 1
        before, prompt = len(self.screen.read_text()), f"done with block {self.blocks}."
        self.shell.stdin.write(f"{commands}\necho {prompt}\n".encode())
        self.shell.stdin.flush()

        def printed():
            assert self.shell.poll() is None, f"{commands}\n{self.screen.read_text()}"
            return prompt in (text := self.screen.read_text()[before:]) and text

        return until(printed, commands)

    def look(self, commands, printed):
        """A reader who was too quick would look again. The doctor exits 1 when it finds something."""
        seen = [""]

        def is_shown():
            seen[0] = self.type(f"{{\n{commands}}} || true")
            return shows(seen[0], printed)

        until(is_shown, lambda: f"\n{printed}in\n{seen[0]}")

    def close(self):
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self.shell.pid, signal.SIGKILL)
        self.shell.communicate()


def follow(page, terminal, folder):
    blocks = FENCE.findall(page)
    for (language, block), (next_language, printed) in zip(blocks, [*blocks[1:], ("", "")], strict=True):
        if language == "sh" and next_language == "text" and LOOKS.match(block):
            terminal.look(block, printed)
        elif language == "sh":
            output = terminal.type(block)
            assert next_language != "text" or shows(output, printed), output
        elif name := FILE_NAME.match(block):
            (folder / name[1]).write_text(block)


def case(guide):
    return pytest.param(guide, id=guide.stem, marks=[pytest.mark.brokers] * bool(DATABASE.search(guide.read_text())))


@pytest.mark.parametrize("guide", [case(guide) for guide in GUIDES])
def test_a_guide_works_as_printed(guide, request, tmp_path, monkeypatch):
    page, programs = guide.read_text(), []
    assert "```text" in page
    ports = {port: str(free_port()) for port in {"4710", *PORTS.findall(page)}}
    page = PORTS.sub(lambda port: ports[port[0]], page)
    monkeypatch.setenv("FOREBAY_URL", f"http://127.0.0.1:{ports['4710']}")
    if DATABASE.search(page):
        page, programs = DATABASE.sub(request.getfixturevalue("database"), page), [exported("POSTGRES_BIN")]
    with contextlib.closing(Terminal(tmp_path, *programs)) as terminal:
        follow(page, terminal, tmp_path)
    if guide.stem == "outbox":
        assert set((tmp_path / "received.txt").read_text().splitlines()) == {'{"order_id": "A"}', '{"order_id": "C"}'}
