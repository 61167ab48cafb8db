"""Keeping a subscription for each customer: lists, steering, signing secrets and expiring tokens."""

from collections.abc import Iterator, Mapping, Sequence
from typing import TypedDict, Unpack, cast

from ._operations import Json, Operations, given, subscription_path
from ._time import Duration, duration_text

# The server ends a test delivery by then.
TEST_WAIT_SECONDS = 30


class Scopes(TypedDict, total=False):
    """The keys of a `[tokens.NAME]` table."""

    publish: Sequence[str]
    consume: Sequence[str]
    manage: Sequence[str]
    subscribe: Sequence[str]
    match: Mapping[str, str | Sequence[str]]
    monitor: bool
    admin: bool


class IssuedToken(TypedDict):
    """`console_path` goes after the server's public URL, and opens the console with this token."""

    secret: str
    name: str
    expires_at: str
    scopes: Scopes
    console_path: str
    warnings: list[str]


class Endpoints(Operations):
    def subscriptions(
        self, *, topic: str | None = None, state: str | None = None, label: str | None = None, search: str | None = None
    ) -> Iterator[Json]:
        """The status of each subscription, by name. `label` is "NAME:VALUE", and `search` a part of the name."""
        query = given(topic=topic, state=state, label=label, search=search)
        return self._pages("/v1/subscriptions", "subscriptions", query)

    def delete_subscription(self, subscription: str) -> None:
        """Deletes it, with its backlog and dead letters."""
        self._transport.request("DELETE", subscription_path(subscription))

    def pause(self, subscription: str) -> Json:
        """Stops its deliveries, and returns its status."""
        return self._steer(subscription, "pause")

    def resume(self, subscription: str) -> Json:
        """Starts the deliveries of a paused, disabled or expired subscription again, and returns its status."""
        return self._steer(subscription, "resume")

    def test_delivery(self, subscription: str) -> Json:
        """Pushes one made-up event to its target. Returns the attempt, whose `outcome` is "acked" or "failed"."""
        return self._steer(subscription, "test", wait=TEST_WAIT_SECONDS)

    def rotate_secret(self, subscription: str, overlap: Duration = "24h") -> str:
        """Returns a new signing secret. The earlier one signs too, for as long as `overlap`."""
        return str(self._steer(subscription, "rotate-secret", {"overlap": duration_text(overlap)})["signing_secret"])

    def issue_token(self, expires_in: Duration, **scopes: Unpack[Scopes]) -> IssuedToken:
        """A token that expires, with no more rights than this client's."""
        request = {"expires_in": duration_text(expires_in), **scopes}
        return cast(IssuedToken, self._transport.request("POST", "/v1/tokens", request))

    def _steer(self, subscription: str, action: str, body: object = None, wait: float = 0) -> Json:
        return dict(self._transport.request("POST", f"{subscription_path(subscription)}/{action}", body, wait))
