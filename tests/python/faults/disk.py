"""A disk that loses some of what was not synced, and whose syncs can fail or lie. See disk.c."""

import fnmatch
import math
import os
import random
import struct
import subprocess
import time
from collections import Counter, defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from harness import Server

NOTE = struct.Struct("6q")
CHANGED, SYNCED, DELETED = range(3)
BLOCK_SIZES = (512, 4096)
# Of the blocks with unsynced writes, how many have reached the disk.
SHARES_KEPT = (0, 0.5, 0.9, 0.99, 1)


class Note(NamedTuple):
    kind: int
    at: int
    inode: int
    size_before: int
    start: int
    end: int
    old: memoryview

    def undo(self, fd: int, start: int, end: int) -> None:
        """Puts back this part of what it overwrote. What was beyond the file's end becomes zeros."""
        start, end = max(start, self.start), min(end, self.end)
        os.pwrite(fd, bytes(self.old[start - self.start : end - self.start]).ljust(end - start, b"\0"), start)


def read_notes(file: Path) -> Iterator[Note]:
    """One that a kill cut short is left out: its write had not begun."""
    notes, at = memoryview(file.read_bytes()), 0
    while at + NOTE.size <= len(notes):
        *_, size_before, start, end = fields = NOTE.unpack_from(notes, at)
        old_at = at + NOTE.size
        if (at := old_at + max(0, min(end, size_before) - start)) <= len(notes):
            yield Note(*fields, notes[old_at:at])


def lose_some(file: Path, changes: list[Note], share_kept: float, dice: random.Random) -> Counter[str]:
    """Leaves each block, and the size, as it was at some moment since the last sync, whatever became of the others.
    One write is also torn, at any byte."""
    block_size, counts = dice.choice(BLOCK_SIZES), Counter[str]()
    size = file.stat().st_size if dice.random() < share_kept else dice.choice(changes).size_before
    by_block = defaultdict[int, list[Note]](list)
    for change in changes:
        for block in range(change.start // block_size, math.ceil(change.end / block_size)):
            by_block[block].append(change)
    with file.open("r+b", buffering=0) as opened:
        if writes := [change for change in changes if change.end - change.start > 1]:
            torn = dice.choice(writes)
            torn.undo(opened.fileno(), dice.randrange(torn.start + 1, torn.end), torn.end)
            counts["writes torn"] += 1
        for block, its_changes in by_block.items():
            is_kept = dice.random() < share_kept
            counts["blocks kept" if is_kept else "blocks lost"] += 1
            for change in [] if is_kept else reversed(its_changes[dice.randrange(len(its_changes)) :]):
                change.undo(opened.fileno(), block * block_size, (block + 1) * block_size)
        opened.truncate(size)
    return counts


def lose_all(file: Path, changes: list[Note]) -> Counter[str]:
    with file.open("r+b", buffering=0) as opened:
        for change in reversed(changes):
            change.undo(opened.fileno(), change.start, change.end)
        opened.truncate(changes[0].size_before)
    return Counter({"files put back whole": 1})


class Disk:
    """Takes effect from the server's next start. Making, renaming and deleting a file count as synced at once."""

    def __init__(self, server: Server, seed: int = 0) -> None:
        self._data, self._notes = server.folder.resolve() / "forebay-data", server.folder / "notes"
        self._dice, self._skipped, self._skipped_since = random.Random(seed), "", 0
        self._notes.mkdir()
        shim = server.folder / "disk.so"
        subprocess.run(["cc", "-shared", "-fPIC", "-o", shim, Path(__file__).with_name("disk.c")], check=True)
        server.env |= {"LD_PRELOAD": str(shim), "DISK_DATA": f"{self._data}/", "DISK_NOTES": str(self._notes)}

    def fail_syncs(self) -> None:
        """Until the next power cut."""
        (self._notes / "fail").touch()

    def skip_syncs(self, glob: str = "*") -> None:
        """From now on, those of the files with such names succeed and keep nothing."""
        self._skipped, self._skipped_since = glob, time.monotonic_ns()

    def cut_power(self, share_kept: float | None = None) -> Counter[str]:
        """For a killed server. With a share of 0, each file goes back to its last sync."""
        share = self._dice.choice(SHARES_KEPT) if share_kept is None else share_kept
        counts = Counter({"power cuts": 1})
        for file, changes in self._unsynced().items():
            harm = lose_some(file, changes, share, self._dice) if share else lose_all(file, changes)
            # The history is never synced, so its share would hide the store's.
            if file.name.startswith("forebay.db") and not file.name.endswith("-shm"):
                counts.update(harm, **{f"cuts with unsynced writes to {file.name}": 1})
        for file in self._notes.iterdir():
            file.unlink()
        return counts

    def _unsynced(self) -> dict[Path, list[Note]]:
        files = {file.stat().st_ino: file for file in sorted(self._data.rglob("*")) if file.is_file()}
        changes, synced_at = defaultdict[int, list[Note]](list), Counter[int]()
        for note in (note for file in sorted(self._notes.glob("*.notes")) for note in read_notes(file)):
            if note.inode not in files:
                continue
            if note.kind == CHANGED:
                changes[note.inode].append(note)
            elif note.kind == DELETED or not self._is_skipped(files[note.inode], note.at):
                synced_at[note.inode] = max(synced_at[note.inode], note.at)
        unsynced = {files[inode]: [note for note in changes[inode] if note.at > synced_at[inode]] for inode in files}
        return {file: notes for file, notes in unsynced.items() if notes}

    def _is_skipped(self, file: Path, at: int) -> bool:
        return at > self._skipped_since and fnmatch.fnmatch(file.name, self._skipped)
