"""OAuth for remote servers. The SDK runs the protocol; its tokens are kept here, encrypted. Slow to import."""

from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta

from django.utils import timezone
from mcp.client.oauth import (
    Challenge,
    OAuthApp,
    OAuthError,
    PreRegistrationRequiredError,
    StoreKey,
    UserAuth,
    authorize_in_browser,
)

from harness_site.db import db, lock_name, transaction
from harness_site.errors import Invalid
from mcp_gateway.apps.transports import http_client
from mcp_gateway.models import Server, SignInValue

# Every caller uses the owner's sign-in.
_USER = "owner"


def _get(key: str) -> str | None:
    row = SignInValue.objects.filter(key=key).exclude(expires_at__lte=timezone.now()).first()
    return row.value if row else None


@transaction()
def _swap(key: str, expected: str | None, value: str | None, seconds: int | None) -> bool:
    lock_name("sign-in")  # One lock for all keys, since this also deletes other keys' rows.
    SignInValue.objects.filter(expires_at__lte=timezone.now()).delete()
    row = SignInValue.objects.filter(key=key).first()
    if (row.value if row else None) != expected:
        return False
    if value is None:
        SignInValue.objects.filter(key=key).delete()
    else:
        expires_at = timezone.now() + timedelta(seconds=seconds) if seconds else None
        SignInValue(key=key, value=value, expires_at=expires_at).save(force_insert=not row)
    return True


class _Store:
    async def get(self, key: StoreKey) -> str | None:
        return await db(_get, str(key))

    async def compare_and_set(self, key: StoreKey, expected: str | None, value: str | None, ttl: int | None) -> bool:
        return await db(_swap, str(key), expected, value, ttl)


_app = OAuthApp("Harness", store=_Store(), http_client_factory=lambda: http_client(timeout=15))


def auth_for(server: Server) -> UserAuth:
    """Tokens are kept for the name and the URL together, so no token is sent to a changed URL."""
    return _app.auth(server.url, user_id=_USER, account=server.name)


@contextmanager
def _as_sign_in_error() -> Iterator[None]:
    try:
        yield
    except PreRegistrationRequiredError:
        advice = "Make a token with its provider, and give the server the header 'Authorization: Bearer TOKEN'."
        raise Invalid(f"This server does not let new programs register. {advice}", code="sign_in_failed") from None
    except OAuthError as error:
        raise Invalid(f"The sign-in failed: {error}", code="sign_in_failed") from None


async def start(server: Server, challenge: Challenge | None, *, session_id: str, redirect_uri: str) -> str:
    with _as_sign_in_error():
        return (
            await auth_for(server).start_authorization(challenge, session_id=session_id, redirect_uri=redirect_uri)
        ).url


async def finish(callback_url: str, *, session_id: str) -> str:
    """The name of the server that is now signed in to."""
    with _as_sign_in_error():
        return (await _app.finish_authorization(callback_url, user_id=_USER, session_id=session_id)).account or ""


async def in_browser(server: Server, challenge: Challenge | None) -> None:
    with _as_sign_in_error():
        await authorize_in_browser(auth_for(server), challenge)


async def forget(server: Server) -> None:
    """Delete its tokens, and ask their issuer to revoke them."""
    with _as_sign_in_error():
        await auth_for(server).delete_tokens()
