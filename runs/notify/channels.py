"""Send notifications: to the desktop at once, and to each of `HARNESS_NOTIFY_URLS` as stored work that is retried."""

import asyncio
import logging
import re
import threading
from contextlib import suppress
from datetime import timedelta
from functools import cache, partial
from typing import NamedTuple

from django.db.transaction import on_commit

from harness_site import logs
from harness_site.auth.caller import DEFAULT_TENANT, Caller
from harness_site.auth.keys import digest
from harness_site.config import config
from harness_site.db import OUTAGE, bus, db, now, transaction
from harness_site.text import new_id
from runs.models import Notification
from runs.notify import desktop
from runs.notify.notices import notice_add
from runs.toolkit.queues import in_daemon_thread
from runs.worker import leases, supervisor
from runs.worker.leases import Lease

logger = logging.getLogger(__name__)

RETRY_SECONDS = (5, 60, 600, 3600)
EXIT_SECONDS = supervisor.STOP_SECONDS - 1

_loading = threading.Lock()
_attempts: dict[str, asyncio.Task[bool]] = {}
"""The attempts in progress in this process, by notification id."""


class Channel(NamedTuple):
    name: str
    """For messages. The URL is a secret."""
    url: str


class Failure(NamedTuple):
    reason: str
    is_final: bool


def are_any() -> bool:
    return bool(_channels()) or _has_desktop()


def send(caller: Caller, title: str, *, on_desktop: str, at_urls: str) -> None:
    """Call it in the transaction that stores the event being announced."""
    if _has_desktop():
        on_commit(partial(desktop.show_soon, title, on_desktop))
    for url_digest in _channels():
        notification = Notification(id=new_id("note"), caller=caller, url_digest=url_digest, title=title, body=at_urls)
        leases.offer(notification)
        notification.save(force_insert=True)


async def execute(notification: Notification, lease: Lease) -> None:
    if await asyncio.shield(_attempt_start(notification)):
        due_at = await db(now) + timedelta(seconds=RETRY_SECONDS[notification.attempts])
        await db(transaction()(lease.write), attempts=notification.attempts + 1, due_at=due_at, owner="")


@cache
def _has_desktop() -> bool:
    return config.desktop_notifications and desktop.exists()


@cache
def _channels() -> dict[str, Channel]:
    """By the digest of each URL."""
    found = {}
    # A URL may hold commas itself, as in a list of recipients.
    for number, url in enumerate(filter(None, re.split(r",*\s[\s,]*|,+(?=\w+://|$)", config.notify_urls)), 1):
        logs.conceal(url)
        scheme = f" ({start[0]})" if (start := re.match(r"\w{1,20}://", url)) else ""
        found[digest(url)] = Channel(f"URL {number}{scheme} of HARNESS_NOTIFY_URLS", url)
    if found:
        supervisor.exits.push_async_callback(_finish)
    return found


def _attempt_start(notification: Notification) -> asyncio.Task[bool]:
    """The task is not cancelled when the process begins to stop, so that `_finish` can wait for it."""
    if not (task := _attempts.get(notification.id)):
        task = _attempts[notification.id] = asyncio.create_task(_attempt(notification))
        task.add_done_callback(lambda _: _attempts.pop(notification.id))
    return task


async def _attempt(notification: Notification) -> bool:
    """Returns whether to try again. If not, the notification has been deleted."""
    if not (channel := _channels().get(notification.url_digest)):
        logger.warning("A notification was dropped, since its URL is not in this process's HARNESS_NOTIFY_URLS.")
    elif failure := await _deliver(channel.url, notification):
        problem = f"A notification to {channel.name} failed: {failure.reason}"
        logger.warning("%s", problem)
        if notification.caller.tenant == DEFAULT_TENANT:  # The user looks at the run, not at the log.
            await notice_add(notification.caller, problem)
        if not failure.is_final and notification.attempts < len(RETRY_SECONDS):
            return True
    await db(transaction()(Notification.objects.filter(id=notification.id).delete))
    return False


async def _deliver(url: str, notification: Notification) -> Failure | None:
    try:
        return await asyncio.wrap_future(in_daemon_thread(partial(_deliver_blocking, url, notification), "notify"))
    except Exception as error:  # Its text could contain a part of the URL.
        return Failure(f"Apprise raised {type(error).__name__}.", is_final=True)


def _deliver_blocking(url: str, notification: Notification) -> Failure | None:
    with _loading:  # Apprise finds its plugins on first use.
        import apprise

        logging.getLogger("apprise").propagate = False  # Its lines name topics, hosts and accounts.
        service = apprise.Apprise(asset=apprise.AppriseAsset(async_mode=False, service_timeout=0))
        service.asset.app_id = "Harness"
        if not service.add([url]):
            return Failure("Apprise does not know that URL. Write it as Apprise's documentation shows.", is_final=True)
    # The text holds no markup. Apprise would escape it for Markdown anyway, and so break the link.
    text, markdown = apprise.NotifyFormat.TEXT, apprise.NotifyFormat.MARKDOWN
    form = markdown if service[0].resolve_format(text) == markdown else text
    if result := service.notify(title=notification.title, body=notification.body, body_format=form):
        return None
    if status := re.search(r"error=(\d{3})\b", " ".join(entry.message for entry in result.logs())):
        return Failure(f"it answered {status[1]}.", is_final=status[1] < "500" and status[1] not in ("408", "429"))
    return Failure("it refused, or did not answer in time.", is_final=False)


async def _finish() -> None:
    """Before the process exits, wait a few seconds for its notifications. A daemon sends any that remain."""
    with suppress(TimeoutError, *OUTAGE):
        async with asyncio.timeout(EXIT_SECONDS):
            own = await db(lambda: list(Notification.objects.filter(owner=bus.PROCESS_ID)))
            await asyncio.gather(*map(_attempt_start, own))
