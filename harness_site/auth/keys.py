"""API keys, and the one rule that turns an `Authorization` header into a `Caller`."""

import hashlib
import re
import secrets
from collections.abc import Iterable
from contextlib import suppress
from datetime import timedelta

import msgspec
from django.contrib.auth.models import User
from django.core import signing
from django.utils import timezone

from harness_site import home
from harness_site.auth.caller import DEFAULT_TENANT, HOME_CALLER, HOME_KEY, TOKEN_SCOPES, Caller, Scope
from harness_site.auth.revocations import revocations_add
from harness_site.config import config
from harness_site.db import bus, lock_name, transaction
from harness_site.db.memo import Memo
from harness_site.errors import Conflict, Invalid, NotFound, Unauthorized
from harness_site.models import ApiKey

KEYS_TOPIC = "keys"
TICKET_SALT = "terminal"
TICKET_SECONDS = 60


def digest(secret: str) -> str:
    # A key is 256 random bits, so a slow hash would add nothing.
    return hashlib.sha256(secret.encode()).hexdigest()


def name_check(name: str, what: str) -> str:
    if not re.fullmatch(r"[A-Za-z0-9_-]{1,64}", name):
        raise Invalid(f"{name!r} cannot be a {what}: use 1 to 64 letters, digits, _ or -.")
    return name


@transaction()
def key_create(
    *, caller: Caller, name: str, scopes: Iterable[Scope] = (), tenant: str = DEFAULT_TENANT, random: str = ""
) -> str:
    """The new key. Only its hash is stored, so it can be shown only now.

    Within a minute, a repeat with the same `random` text gives the same key.
    """
    caller.require(Scope.ADMIN)
    lock_name("key", name)
    secret = "hk_" + (random or secrets.token_urlsafe(32))
    recent = ApiKey.objects.filter(created_at__gt=timezone.now() - timedelta(minutes=1), revoked_at=None)
    if recent.filter(name=name, digest=digest(secret)).exists():
        return secret
    if name == HOME_KEY or ApiKey.objects.filter(name=name_check(name, "key's name")).exists():
        raise Conflict(f"The name {name!r} belongs to an active or revoked key. Choose another.", field="name")
    ApiKey.objects.create(
        name=name, digest=digest(secret), scopes=frozenset(scopes) or TOKEN_SCOPES, tenant=name_check(tenant, "tenant")
    )
    return secret


@transaction()
def key_revoke(*, caller: Caller, name: str) -> None:
    """Revoking the home's key replaces the token, which the home's own clients read again."""
    caller.require(Scope.ADMIN)
    if name == HOME_KEY:
        revocations_add(digest(home.token()))
        home.path("token").unlink(missing_ok=True)
        home.token()
    elif ApiKey.objects.filter(name=name, revoked_at=None).update(revoked_at=timezone.now()):
        revocations_add(ApiKey.objects.get(name=name).digest)
    else:
        raise NotFound(f"There is no active key named {name!r}. List them with: {home.command('key', 'list')}")
    bus.publish(KEYS_TOPIC)


def user_key(user: User) -> str:
    """The key name for work that a staff user starts in the admin. No real key's name has a `#`."""
    return f"{user.username[:40]}#{user.pk}"


def ticket_create(caller: Caller) -> str:
    """A credential, valid for one minute, with which the daemon gives a command more rights than the token has.

    It is signed with the home's `secret_key`. Anyone who can read that file can run the command too.
    """
    return signing.dumps(msgspec.to_builtins(caller), salt=TICKET_SALT)


def _authenticate(authorization: str) -> Caller:
    scheme, _, secret = authorization.strip().partition(" ")
    if scheme.lower() == "bearer" and (secret := secret.strip()):
        if secrets.compare_digest(digest(secret), digest(home.token())):
            return HOME_CALLER
        if key := ApiKey.objects.filter(digest=digest(secret), revoked_at=None).first():
            return Caller(key=key.name, scopes=key.scopes, tenant=key.tenant)
        with suppress(signing.BadSignature):
            return msgspec.convert(signing.loads(secret, salt=TICKET_SALT, max_age=TICKET_SECONDS), Caller)
    if config.auth_disabled:
        return HOME_CALLER
    problem = "That key is unknown or revoked." if secret else "This needs the header 'Authorization: Bearer KEY'."
    raise Unauthorized(
        f"{problem} On the server, a key is in {config.home / 'token'}, "
        f"and this makes another: {home.command('key', 'create', 'NAME')}"
    )


callers = Memo(_authenticate, topic=KEYS_TOPIC)
"""Callers cached by the value of the `Authorization` header. Raises `Unauthorized`."""
