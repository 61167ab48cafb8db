"""Publish to Forebay, handle its events, and verify its signed pushes."""

from ._app import App
from ._client import Client, Settled
from ._endpoints import IssuedToken
from ._errors import ForebayError, RetryLater, SignatureError, Unavailable
from ._events import Event, NewEvent
from ._findings import Finding
from ._outbox import Outbox
from ._signatures import new_signing_secret, verify_signature

__all__ = [
    "App",
    "Client",
    "Event",
    "Finding",
    "ForebayError",
    "IssuedToken",
    "NewEvent",
    "Outbox",
    "RetryLater",
    "Settled",
    "SignatureError",
    "Unavailable",
    "new_signing_secret",
    "verify_signature",
]
