"""Signed pushes, as Standard Webhooks defines them."""

import base64
import hmac
import secrets
import time
from collections.abc import Iterable, Sequence
from typing import Protocol

from ._errors import SignatureError


class Headers(Protocol):
    """A dict, or any web framework's request headers."""

    def items(self) -> Iterable[tuple[str, str]]: ...


def verify_signature(secret: str | Sequence[str], body: bytes, headers: Headers, *, tolerance: float = 300) -> None:
    """Raises `SignatureError` unless this push was signed with `secret` within `tolerance` seconds of now.

    `body` is the request's raw bytes. While a secret is being replaced, pass a list of both.
    """
    keys = [_key(one) for one in ([secret] if isinstance(secret, str) else secret)]
    lowered = {name.lower(): value for name, value in headers.items()}
    try:
        id_, timestamp, signatures = (lowered[f"webhook-{name}"] for name in ("id", "timestamp", "signature"))
    except KeyError as missing:
        raise SignatureError(f"the {missing.args[0]} header is missing") from None
    if not timestamp.isdecimal() or abs(time.time() - float(timestamp)) > tolerance:
        raise SignatureError(f"the webhook-timestamp header is not within {tolerance:g} seconds of now")
    signed = f"{id_}.{timestamp}.".encode(errors="replace") + body
    expected = [b"v1," + base64.b64encode(hmac.digest(key, signed, "sha256")) for key in keys]
    offered = signatures.encode(errors="replace").split()
    if not any(hmac.compare_digest(one, other) for one in expected for other in offered):
        raise SignatureError("the signature does not match")


def new_signing_secret() -> str:
    """A random secret, for a subscription's `signing_secret`."""
    return f"whsec_{base64.b64encode(secrets.token_bytes(32)).decode()}"


def _key(secret: str) -> bytes:
    key = base64.b64decode(secret.removeprefix("whsec_") + "==")
    if not key:
        raise ValueError("the signing secret is empty")
    return key
