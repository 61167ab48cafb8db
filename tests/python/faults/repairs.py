"""Redrives and replays, asked for all through a load."""

import time
from collections import deque

from faults.link import Link

CONSUMER = "repaired"
INTERVAL = 0.1
# With the second, a repair goes on in the background, and is often under way at a kill.
PACES = ({}, {"rate": 100})


class Repairs:
    def __init__(self, link: Link, settled: deque[tuple[int, str]]) -> None:
        self.link, self._settled = link, settled

    def redrive(self) -> None:
        self._ask("dead-letters/redrive", {}, "redriven")
        time.sleep(INTERVAL)

    def replay(self) -> None:
        if self.link.connect() and (chosen := dict(self._settled.popleft() for _ in range(len(self._settled)))):
            self.link.history.ask_replay(CONSUMER, list(chosen))
            if (replayed := self._ask("replay", {"ids": list(chosen.values())}, "replayed")) is not None:
                self.link.history.confirm_replay(CONSUMER, list(chosen), replayed)
        time.sleep(INTERVAL)

    def _ask(self, action: str, selection: dict[str, list[str]], count: str) -> int | None:
        link = self.link
        answer = link.ask("POST", f"{link.route(CONSUMER)}/{action}", selection | link.dice.choice(PACES))
        if answer is None:
            return None
        link.history.count(f"events {count}", answer[count])
        link.history.count(
            "repairs in the background" if answer.get("repair") else "repairs at once", answer[count] > 0
        )
        return int(answer[count])
