"""Seeded changes to good input: to its bytes, or to one value within it."""

import copy
import random
import re
from collections.abc import Callable, Iterator
from typing import Any

NUMBERS = [b"0", b"-1", b"1", b"0.0000001", b"1e308", b"1e999", b"nan", b"inf", b"9" * 40, b"", b"0x10", b"1_0", b"+1"]
NUMBERS += [str(2**bits + offset).encode() for bits in (31, 32, 53, 63, 64) for offset in (-1, 0)]
TOKENS = [bytes([byte]) for byte in b"\0\t\r\n \"'\\{}[]=:,.-|*&%#$\xff"]
TOKENS += [text.encode() for text in ("${", "${A|", "${A}", "é", "İ", "💧", "\ufeff", "\u2028", "\\ud800", "null")]
TOKENS += [b"true", b"none", b"forever", b"ns", b"years", b"PiB", b"<<: *common", b"[" * 300, b"x" * 5000]
TOKENS += [bytes([byte]) for byte in b"/@!?;+<>()"] + [b"::", b"**", b"<n>", b"%00", b"%ff", b"%2", b"${file:", b"=="]
# Each is at or past the edge of what some parser takes.
EDGES = [
    "",
    " ",
    "\0",
    "*",
    "!",
    "none",
    "0s",
    "1ns",
    "-1s",
    "365d",
    "36500d",
    "584942417355y",
    "9" * 19 + "ms",
    "1e9d",
]
EDGES += ["0000-01-01T00:00:00Z", "1969-12-31T23:59:59.9Z", "9999-12-31T23:59:60-23:59", "+10000-01-01T00:00:00Z"]
EDGES += ["0-0", "-1", "a-0", f"{2**63}-{2**63}", f"{2**64 - 1}-{2**64 - 1}", "::/0", "::/129", "é" * 600, "\U0010ffff"]
VALUES: list[Any] = [None, True, 0, -1, 1e-320, 1e308, 2**31, 2**63, 2**64, [], {}, [[]], [None], {"": ""}, ["*"] * 300]

# It returns "taken" or "refused".
Trial = Callable[[random.Random], str]


class Misbehaved(Exception):
    pass


def mutate(dice: random.Random, text: bytes) -> bytes:
    for _ in range(dice.choice([1, 1, 1, 2, 4])):
        words = list(re.finditer(rb"[\w.]+", text))
        numbers = list(re.finditer(rb"\d+", text))
        start = dice.randint(0, len(text))
        end, roll, new = start + dice.choice([0, 0, 1, 8]), dice.random(), dice.choice(TOKENS)
        if roll < 0.4 and numbers:
            (start, end), new = dice.choice(numbers).span(), dice.choice(NUMBERS)
        elif roll < 0.6 and words:
            (start, end), new = dice.choice(words).span(), dice.choice([new, dice.choice(words)[0]])
        elif roll < 0.7:
            new = text[dice.randint(0, start) : end]
        elif roll < 0.75:
            end, new = len(text), b""
        text = text[:start] + new + text[end:]
    return text


def mutate_text(dice: random.Random, text: str) -> str:
    return dice.choice(EDGES) if dice.random() < 0.2 else mutate(dice, text.encode()).decode(errors="replace")


def places(value: Any) -> Iterator[tuple[Any, Any]]:
    """Each container within it, with each of its keys."""
    for key in value if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ():
        yield value, key
        yield from places(value[key])


def mutate_value(dice: random.Random, good: Any) -> Any:
    """Keeps it well-formed, and so reaches the parsers behind JSON's."""
    value = copy.deepcopy(good)
    (container, key), roll = dice.choice(list(places(value))), dice.random()
    if roll < 0.1 and isinstance(key, str):
        container[mutate_text(dice, key)] = container.pop(key)
    elif roll < 0.15:
        del container[key]
    elif roll < 0.85 and isinstance(container[key], str):
        container[key] = mutate_text(dice, container[key])
    else:
        container[key] = dice.choice(VALUES + EDGES)
    return value
