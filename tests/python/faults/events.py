"""The events of a load, and who is to get them. All of an event follows from its number and its producer, so any
delivery can be verified and next to nothing has to be remembered."""

import random
from collections.abc import Callable
from typing import Any, NamedTuple

KEYS_PER_PRODUCER = 1000
KINDS = 100
# Longer than a server lives in a kill run, so that most delays span a restart.
DELAY_SECONDS = 0.5
DELAYED_EVERY = 101
DIGITS = 10
# A prime, so that every kind of event meets every size and key.
SHAPES = 4099

_dice = random.Random(0)
_SIZES = _dice.choices([0, 30, 200, 5000], [10, 40, 49, 1], k=SHAPES)
# None is UTF-8, so an answer always has it as base64.
TAILS = [b"\xff" + _dice.randbytes(size) for size in _SIZES]
KEYS = _dice.choices(range(KEYS_PER_PRODUCER), k=SHAPES)
# Neighbours that share a key are what tests order, and "filtered" gets every fourth event.
for _at in range(4, SHAPES):
    KEYS[_at] = KEYS[_at - _dice.choices([0, 1, 4], [16, 2, 2])[0]]


def body(number: int) -> bytes:
    return b"%010d" % number + TAILS[number % SHAPES]


def key(producer: int, number: int) -> str:
    return f"k{producer}-{KEYS[number % SHAPES]}"


def kind(number: int) -> str:
    """The attribute by which subscriptions choose."""
    return f"{number % KINDS:02}"


class Consumer(NamedTuple):
    """`wants` says of a kind what its subscription's `match` and `filter` must. `wordings` are settings that differ,
    and choose the same events."""

    wants: Callable[[int], bool]
    wordings: list[dict[str, Any]]
    is_pushed: bool = False
    is_ordered: bool = True


CONSUMERS = {
    "all": Consumer(lambda _kind: True, [{"batch_size": 1000}, {"batch_size": 500}]),
    "filtered": Consumer(
        lambda kind: kind % 4 == 0,
        [
            {"filter": "int(attributes.kind) % 4 == 0", "push_batch": 200, "concurrency": 2},
            {"filter": "int(attributes.kind) % 8 in [0, 4]", "push_batch": 100, "concurrency": 4},
        ],
        is_pushed=True,
    ),
    "matched": Consumer(
        lambda kind: kind == 7,
        [{"match": {"kind": "07"}, "concurrency": 8}, {"match": {"kind": ["07*", "none"]}, "concurrency": 6}],
        is_pushed=True,
    ),
    # Each of its failures is a dead letter, and some of what it has finished is replayed.
    "repaired": Consumer(
        lambda kind: 30 <= kind < 35,
        [{"match": {"kind": "3*"}, "filter": "attributes.kind < '35'", "max_attempts": 1, "order_by": "none"}],
        is_ordered=False,
    ),
}
