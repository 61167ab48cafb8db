"""What a request carries: its body, its query and its headers."""

import json
import random
from http.client import HTTPException
from typing import Any, NamedTuple
from urllib.parse import quote, urlencode

from faults.fuzz.mutation import Misbehaved, mutate, mutate_text, mutate_value
from harness import Exchange, Server


class Request(NamedTuple):
    """One of its parts is mutated. `name` goes in the route's {}."""

    method: str
    route: str
    body: Any = None
    query: dict[str, str] | None = None
    headers: dict[str, str] | None = None
    name: str = ""


def mutate_field(dice: random.Random, fields: dict[str, str]) -> dict[str, bytes]:
    name = dice.choice(list(fields))
    value = mutate_text(dice, fields[name]).encode() if dice.random() < 0.7 else mutate(dice, fields[name].encode())
    return {name: value.encode() for name, value in fields.items()} | {name: value}


def send_mutated(server: Server, dice: random.Random, good: Request) -> str:
    path, body, headers = good.route, good.body, good.headers
    if good.name:
        path = path.format(quote(mutate_field(dice, {"": good.name})[""], safe=""))
    elif good.query:
        fields = mutate_field(dice, good.query)
        # The other fields would often select nothing.
        kept = {
            name: value for name, value in fields.items() if value != good.query[name].encode() or dice.random() < 0.4
        }
        path += "?" + urlencode(kept)
    elif headers:
        headers = {name: value.translate(None, b"\r\n") for name, value in mutate_field(dice, headers).items()}
    elif dice.random() < 0.7:
        body = mutate_value(dice, body)
    else:
        body = mutate(dice, json.dumps(body, ensure_ascii=False).encode())
    return send(server, good.method, path, body, headers)


def send(server: Server, method: str, path: str, body: Any = None, headers: dict[str, Any] | None = None) -> str:
    return "refused" if exchange(server, method, path, body, headers).status >= 400 else "taken"


def exchange(
    server: Server, method: str, path: str, body: Any = None, headers: dict[str, Any] | None = None
) -> Exchange:
    described = f"{method} {path[:500]} with {str(headers)[:500]} and {str(body)[:1000]}"
    try:
        answer = server.http(method, path, body, headers)
    except (OSError, HTTPException) as error:
        raise Misbehaved(f"{error!r} from {described}") from None
    if answer.status >= 500:
        raise Misbehaved(f"{answer.status} {answer.body[:300]!r} from {described}")
    return answer
