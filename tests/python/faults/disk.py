"""A disk that loses what was not synced, and whose syncs can fail or lie. See synced.c."""

import subprocess
from pathlib import Path

from harness import Server


class Disk:
    """Takes effect from the server's next start."""

    def __init__(self, server: Server) -> None:
        self._data, self._synced = server.folder / "forebay-data", server.folder / "synced"
        self._synced.mkdir()
        shim = server.folder / "synced.so"
        subprocess.run(["cc", "-shared", "-fPIC", "-o", shim, Path(__file__).with_name("synced.c")], check=True)
        server.env |= {"LD_PRELOAD": str(shim), "SYNCED": str(self._synced)}

    def fail_syncs(self) -> None:
        (self._synced / "fail").touch()

    def skip_syncs(self) -> None:
        (self._synced / "skip").touch()

    def cut_power(self) -> None:
        """Puts each file of a killed server back to its last sync. Syncs work again afterwards."""
        for file in self._data.glob("forebay.db*"):
            copy = self._synced / str(file.stat().st_ino)
            file.write_bytes(copy.read_bytes() if copy.exists() else b"")
        for switch in ("fail", "skip"):
            (self._synced / switch).unlink(missing_ok=True)
