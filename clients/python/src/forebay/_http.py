"""JSON over kept-alive HTTP connections."""

import contextlib
import http.client
import json
import os
import selectors
import ssl
import weakref
from typing import Any
from urllib.parse import urlsplit

from ._errors import ForebayError
from ._events import to_json

Pool = list[http.client.HTTPConnection]


class Transport:
    """Safe to share between threads, and across a fork."""

    def __init__(self, url: str, token: str | None, ca_file: str | None, timeout: float) -> None:
        parts = urlsplit(url)
        if parts.scheme not in ("http", "https") or not parts.hostname or parts.username is not None:
            raise ValueError("the URL must look like http://HOST:PORT or https://HOST:PORT")
        if token and not (token.isascii() and token.isprintable()):
            raise ValueError("the token has characters that a header cannot carry")
        self._url, self._host, self._prefix = url, parts.netloc, parts.path.rstrip("/")
        self._tls = ssl.create_default_context() if parts.scheme == "https" else None
        if self._tls and ca_file:
            self._tls.load_verify_locations(ca_file)
        self._headers = {"Content-Type": "application/json"} | ({"Authorization": f"Bearer {token}"} if token else {})
        self._timeout = timeout
        self._idle: Pool = []
        self._process = os.getpid()
        weakref.finalize(self, _close_all, self._idle)

    def request(self, method: str, path: str, body: object = None, wait: float = 0) -> Any:
        """Sends one request, which the server may hold for `wait` seconds, and returns its JSON answer."""
        payload = None if body is None else to_json(body).encode()
        connection = self._reuse() or self._connect()
        try:
            connection.sock.settimeout(self._timeout + wait)
            # A server that refuses a long body hangs up before its end, and its answer says why.
            with contextlib.suppress(BrokenPipeError, ConnectionResetError):
                connection.request(method, self._prefix + path, payload, self._headers)
            response = connection.getresponse()
            answer = response.read()
        except (OSError, http.client.HTTPException) as error:
            connection.close()
            detail = f"the server at {self._url} did not answer: {error}"
            raise ForebayError(detail, transient=True, outcome_unknown=True) from error
        if not response.will_close:
            self._idle.append(connection)
        if not 200 <= response.status < 300:
            raise _refusal(response, answer)
        try:
            return None if response.status == 204 else json.loads(answer)
        except ValueError:
            raise ForebayError(f"the server at {self._url} is not Forebay", status=response.status) from None

    def close(self) -> None:
        _close_all(self._idle)

    def _reuse(self) -> http.client.HTTPConnection | None:
        if self._process != os.getpid():
            self._process = os.getpid()
            self.close()
        with contextlib.suppress(IndexError):
            while _hung_up(connection := self._idle.pop()):
                connection.close()
            return connection
        return None

    def _connect(self) -> http.client.HTTPConnection:
        connection = (
            http.client.HTTPSConnection(self._host, timeout=self._timeout, context=self._tls)
            if self._tls
            else http.client.HTTPConnection(self._host, timeout=self._timeout)
        )
        try:
            connection.connect()
        except OSError as error:
            connection.close()
            untrusted = isinstance(error, ssl.SSLCertVerificationError)
            raise ForebayError(f"cannot connect to {self._url}: {error}", transient=not untrusted) from error
        return connection


def _close_all(pool: Pool) -> None:
    with contextlib.suppress(IndexError):
        while True:
            pool.pop().close()


def _hung_up(connection: http.client.HTTPConnection) -> bool:
    """An idle connection has something to read only if the server has closed it."""
    with selectors.DefaultSelector() as selector:
        selector.register(connection.sock, selectors.EVENT_READ)
        return bool(selector.select(0))


def _refusal(response: http.client.HTTPResponse, answer: bytes) -> ForebayError:
    try:
        detail = str(json.loads(answer)["detail"])
    except (ValueError, KeyError, TypeError):
        detail = f"{response.status} {response.reason}"
    retry_after = response.headers.get("Retry-After", "")
    unknown = response.status in (500, 502, 503, 504)
    return ForebayError(
        detail,
        status=response.status,
        retry_after=float(retry_after) if retry_after.isdecimal() else None,
        transient=unknown or response.status == 429,
        outcome_unknown=unknown,
    )
