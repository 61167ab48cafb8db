"""What the client raises, and what a handler may raise."""

from typing import TypeVar

from ._time import Duration, optional_duration_text

Delay = TypeVar("Delay", bound=Duration | None)


class ForebayError(Exception):
    """The server refused a request, or did not answer."""

    def __init__(
        self,
        detail: str,
        *,
        status: int | None = None,
        retry_after: float | None = None,
        transient: bool = False,
        outcome_unknown: bool = False,
    ) -> None:
        super().__init__(detail)
        self.detail = detail
        self.status = status
        """The HTTP status; None if there was no answer."""
        self.retry_after = retry_after
        """The seconds that the server asked to wait."""
        self.transient = transient
        """The same request may succeed later."""
        self.outcome_unknown = outcome_unknown
        """The request may have taken effect."""


class SignatureError(Exception):
    """A push is not signed with the secret, or not recently."""


class RetryLater(Exception):
    """Raised by a handler: this event failed, and is tried again after `delay` in place of the backoff."""

    def __init__(self, delay: Duration, reason: str = "the handler asked for a retry") -> None:
        super().__init__(reason)
        self.delay = _checked(delay)


class Unavailable(Exception):
    """Raised by a handler: something that it needs is down. An outage spends none of the event's attempts."""

    def __init__(self, reason: str = "the handler is unavailable", delay: Duration | None = None) -> None:
        super().__init__(reason)
        self.delay = _checked(delay)


def _checked(delay: Delay) -> Delay:
    """A wrong one must raise in the handler, and not in the thread that reports every event's outcome."""
    optional_duration_text(delay)
    return delay
