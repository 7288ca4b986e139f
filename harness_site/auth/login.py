"""Signing in to the admin: the owner's one-time links, and the limit on attempts at a password."""

import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta

from django.contrib import auth, messages
from django.contrib.auth.hashers import make_password
from django.contrib.auth.models import User
from django.http import HttpRequest, HttpResponse
from django.shortcuts import redirect
from django.utils import timezone
from django.views.decorators.http import require_GET

from harness_site import home
from harness_site.auth.keys import digest
from harness_site.db import lock_name, transaction
from harness_site.errors import Busy
from harness_site.models import LoginAttempt, LoginLink

OWNER_USERNAME = "owner"
LINK_LIFETIME = timedelta(minutes=30)
MAX_PASSWORD_ATTEMPTS = 10
ATTEMPT_MINUTES = 15


@transaction()
def login_link_create() -> str:
    secret = secrets.token_urlsafe(24)
    LoginLink.objects.filter(expires_at__lt=timezone.now()).delete()
    LoginLink.objects.create(digest=digest(secret), expires_at=timezone.now() + LINK_LIFETIME)
    return f"{home.base_url()}/admin/login/{secret}"


@require_GET
def login_by_link(request: HttpRequest, secret: str) -> HttpResponse:
    with transaction():
        used, _ = LoginLink.objects.filter(digest=digest(secret), expires_at__gt=timezone.now()).delete()
        if used:
            # Anyone with shell access is the owner, so a link also restores an owner who was locked out by mistake.
            flags = {"is_active": True, "is_staff": True, "is_superuser": True}
            user, _ = User.objects.update_or_create(
                username=OWNER_USERNAME, defaults=flags, create_defaults={**flags, "password": make_password(None)}
            )
            auth.login(request, user)
    if not request.user.is_authenticated:
        messages.error(request, "That link has been used or has expired.")
    return redirect("admin:index")


@contextmanager
def password_attempt(username: str) -> Iterator[None]:
    """Wraps a password check, which must raise if the password is wrong.

    Attempts are counted by username, even an unknown one, because behind a proxy they all come from one address. They
    are counted before the check, so that parallel attempts cannot exceed the limit. Login links are not limited.
    """
    name_digest, now = digest(username), timezone.now()
    attempts = LoginAttempt.objects.filter(name_digest=name_digest)
    with transaction():
        lock_name("login", name_digest)
        LoginAttempt.objects.filter(expires_at__lt=now).delete()
        if attempts.count() >= MAX_PASSWORD_ATTEMPTS:
            raise Busy(f"Too many wrong passwords for this name. Wait {ATTEMPT_MINUTES} minutes, or use a login link.")
        LoginAttempt.objects.create(name_digest=name_digest, expires_at=now + timedelta(minutes=ATTEMPT_MINUTES))
    yield
    with transaction():
        attempts.delete()
