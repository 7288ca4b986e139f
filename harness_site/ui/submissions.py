"""A form takes effect once, however often the browser sends it."""

import asyncio
from collections.abc import Callable
from datetime import timedelta
from typing import Any

from django.http import HttpRequest, HttpResponse, HttpResponseRedirect
from django.utils import timezone
from django.utils.crypto import salted_hmac

from harness_site.db import on_loop, transaction
from harness_site.models import Submission
from harness_site.text import json_text

REMEMBERED = timedelta(minutes=2)
WAIT_SECONDS = 0.05


def fingerprint(purpose: str, value: Any) -> str:
    """Keyed, since the value may hold a secret."""
    return salted_hmac(f"harness.{purpose}", json_text(value), algorithm="sha256").hexdigest()


def submission_of(request: HttpRequest) -> list[Any] | None:
    """Equal for two requests only if one page sent the same form twice: each page has a newly masked CSRF token."""
    if "csrfmiddlewaretoken" not in request.POST:
        return None
    return [request.user.pk, request.path, sorted(request.POST.lists())]


def once(request: HttpRequest, work: Callable[[], HttpResponse]) -> HttpResponse:
    """Run `work` once for each submission.

    A repeated request waits for the first, and is redirected to the same page. If the first failed, the repeat runs.
    """
    if not (submission := submission_of(request)):
        return work()
    digest = fingerprint("submission", submission)
    while earlier := _claim(digest):
        if earlier.led_to:
            return HttpResponseRedirect(earlier.led_to)
        on_loop(asyncio.sleep(WAIT_SECONDS))  # The first request may need this thread to continue.
    led_to = ""
    try:
        response = work()
        led_to = response.get("Location") or ""
        return response
    finally:
        with transaction():
            own = Submission.objects.filter(digest=digest)
            if led_to:
                own.update(led_to=led_to)
            else:
                own.delete()


@transaction()
def _claim(digest: str) -> Submission | None:
    """The earlier submission, or None if this is the first."""
    Submission.objects.filter(expires_at__lt=timezone.now()).delete()
    row, is_first = Submission.objects.get_or_create(
        digest=digest, defaults={"expires_at": timezone.now() + REMEMBERED}
    )
    return None if is_first else row
