"""Mutates good input for each parser that Forebay has of its own. It may be taken or refused, and nothing else."""

import http.client
import json
import random
import re
import subprocess
from collections import Counter
from collections.abc import Callable
from functools import partial
from pathlib import Path
from urllib.parse import quote

from harness import Server, toml_table

SAMPLES = Path(__file__).with_name("samples")
NUMBERS = [b"0", b"-1", b"1", b"0.0000001", b"1e308", b"1e999", b"nan", b"inf", b"9" * 40, b"", b"0x10", b"1_0", b"+1"]
NUMBERS += [str(2**bits + offset).encode() for bits in (31, 32, 53, 63, 64) for offset in (-1, 0)]
TOKENS = [bytes([byte]) for byte in b"\0\t\r\n \"'\\{}[]=:,.-|*&%#$\xff"]
TOKENS += [text.encode() for text in ("${", "${A|", "${A}", "é", "İ", "💧", "\ufeff", "\u2028", "\\ud800", "null")]
TOKENS += [b"true", b"none", b"forever", b"ns", b"years", b"PiB", b"<<: *common", b"[" * 300, b"x" * 5000]
COMMANDS = [
    b"set consumers to 3",
    b"set retention to 2s",
    b"set handler time to 2.5ms",
    b"set failure rate to 2%",
    b"set max_attempts to 3",
    b"halve the partitions",
    b"add 2 consumers",
    b"take the consumers down for 2s at 1s",
    b"add a burst of 10 events",
    b"order by partition",
    b"what broke?",
]
SHORT_SCENARIO = b'[run]\nduration = "2s"\n[producer]\nrate = 5\n[consumer]\nhandler_time = "200ms"\n'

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


def command(server: Server, given: bytes, *arguments: str) -> str:
    try:
        done = server.cli(*arguments, text=False, stdin=subprocess.DEVNULL)
    except subprocess.TimeoutExpired:
        raise Misbehaved(f"no end to {arguments[0]} of {given!r}") from None
    if done.returncode not in (0, 2) or b"panicked" in done.stderr or (done.returncode and not done.stderr):
        raise Misbehaved(f"status {done.returncode} and {done.stderr[-500:]!r} from {arguments[0]} of {given!r}")
    return "refused" if done.returncode else "taken"


def file_trial(sample: str, arguments: list[str], server: Server) -> Trial:
    def trial(dice: random.Random) -> str:
        (server.folder / sample).write_bytes(text := mutate(dice, (SAMPLES / sample).read_bytes()))
        return command(server, text, *arguments, sample)

    sound = server.cli(*arguments, SAMPLES / sample)
    assert sound.returncode == 0, f"{sample} is wrong before any mutation: {sound.stderr}"
    return trial


def lab_trial(server: Server) -> Trial:
    def trial(dice: random.Random) -> str:
        said = mutate(dice, dice.choice(COMMANDS)).replace(b"\0", b"")
        return command(server, said, "lab", "short.toml", "--json", f"--say={said.decode(errors='surrogateescape')}")

    (server.folder / "short.toml").write_bytes(SHORT_SCENARIO)
    return trial


def requests(server: Server) -> list[tuple[str, str, bytes]]:
    """Each is a method, a route and a good value, which goes in the route's {} or else is the body."""
    topic, subscription = "/v1/topics/t", "/v1/subscriptions/s"
    server.ok("POST", f"{topic}/batch", {"events": [{"data": number} for number in range(4)]})
    server.settles("s", received=4)
    dead, *_, held = server.ok("POST", f"{subscription}/pull", {"lease": "1h"})["events"]
    server.ok("POST", f"{subscription}/park", {"id": dead["id"]})
    event = {"key": "k", "idempotency_key": "i1", "delay": "1.5s", "attributes": {"a": "1"}, "content_type": "a/b"}
    settings = {"topics": ["t"], "filter": "data.a[0] > 1 && key.matches('^k+$')", "order_by": "data.a"}
    settings |= {"timeout": "1m 30s", "max_backlog_bytes": "1.5MiB", "overflow": "drop-oldest", "rate_limit": 10}
    bodies = [
        ("POST", f"{topic}/batch", {"events": [{"data": {"a": [1.0, "é"]}} | event, {"base64": "AP8="}, {"text": ""}]}),
        ("POST", f"{subscription}/pull", {"max": 1, "lease": "10s", "ack": [held["receipt"]], "encoding": "base64"}),
        ("POST", f"{subscription}/ack", {"receipts": [held["receipt"]]}),
        ("POST", f"{subscription}/nack", {"receipts": [held["receipt"]], "delay": "250ms", "reason": "no"}),
        ("POST", f"{subscription}/extend", {"receipts": [held["receipt"]], "lease": "30s"}),
        ("POST", f"{subscription}/seek", {"to": "2020-02-29T12:00:00.5+01:00"}),
        ("POST", f"{subscription}/seek", {"id": held["id"]}),
        ("POST", f"{subscription}/park", {"id": held["id"]}),
        ("POST", f"{subscription}/dead-letters/redrive", {"ids": [dead["id"]]}),
        ("PUT", "/v1/subscriptions/other", settings),
        ("PUT", "/v1/topics/other", {"retention": "7d", "max_bytes": "10KB", "schema": {"items": {"minimum": 1}}}),
    ]
    routes = ("/events/{}", "/events?after={}")
    return [
        *((method, route, json.dumps(body, ensure_ascii=False).encode()) for method, route, body in bodies),
        *(("GET", topic + route, held["id"].encode()) for route in routes),
        *(("GET", subscription + route.replace("events", "dead-letters"), dead["id"].encode()) for route in routes),
        ("GET", topic + "/events?limit={}", b"10"),
    ]


def http_trial(server: Server) -> Trial:
    def trial(dice: random.Random) -> str:
        method, route, good = dice.choice(choices)
        value = mutate(dice, good)
        path, body = (route.format(quote(value, safe="")), None) if "{}" in route else (route, value)
        try:
            answer = server.http(method, path, body)
        except (OSError, http.client.HTTPException) as error:
            raise Misbehaved(f"{error!r} from {method} {route} of {value!r}") from None
        if answer.status >= 500:
            raise Misbehaved(f"{answer.status} {answer.body!r} from {method} {route} of {value!r}")
        return "refused" if answer.status >= 400 else "taken"

    server.start(toml_table("server", allowed_targets=[]), toml_table("subscriptions.s", topics=["t"]))
    choices = requests(server)
    return trial


PARSERS: dict[str, Callable[[Server], Trial]] = {
    "toml": partial(file_trial, "settings.toml", ["check", "--config"]),
    "bunny": partial(file_trial, "bunny.yml", ["check", "--bunny"]),
    "protean": partial(file_trial, "domain.toml", ["check", "--protean"]),
    "scenario": partial(file_trial, "scenario.toml", ["lab", "--json"]),
    "lab": lab_trial,
    "http": http_trial,
}


def run(server: Server, parser: str, seed: int, count: int) -> tuple[Counter[str], list[str]]:
    """How many inputs were taken and refused, and what went wrong."""
    trial, outcomes, violations = PARSERS[parser](server), Counter[str](), []
    for number in range(seed, seed + count):
        try:
            outcomes[trial(random.Random(number))] += 1
        except Misbehaved as error:
            violations.append(f"{parser}, seed {number}: {error}")
    return outcomes, violations + [line for line in server.log().splitlines() if "panicked" in line]
