"""Where announcements go. Each place has a thread and a queue of its own, so a slow one holds up nothing else."""

import asyncio
import logging
import queue
import re
import threading
import time
from collections.abc import Callable
from functools import cache, partial
from typing import NamedTuple

from harness_site import logs
from harness_site.auth.caller import DEFAULT_TENANT, Caller
from harness_site.config import config
from harness_site.db import on_loop
from harness_site.errors import HarnessError, Invalid, Unavailable
from runs.notify import desktop
from runs.notify.notices import notice_add
from runs.worker import supervisor

logger = logging.getLogger(__name__)

EXIT_SECONDS = supervisor.STOP_SECONDS - 1

_loading = threading.Lock()


class Message(NamedTuple):
    caller: Caller
    title: str
    on_desktop: str
    at_urls: str


class Channel:
    def __init__(self, name: str, deliver: Callable[[Message], None]) -> None:
        self.name, self._deliver = name, deliver
        self.waiting: queue.Queue[Message] = queue.Queue()
        threading.Thread(target=self._work, name="notify", daemon=True).start()

    def _work(self) -> None:
        while True:
            message = self.waiting.get()
            try:
                self._deliver_or_report(message)
            except Exception as error:  # Its text could hold a part of the URL.
                logger.warning("A notification to %s failed with %s.", self.name, type(error).__name__)
            finally:
                self.waiting.task_done()

    def _deliver_or_report(self, message: Message) -> None:
        try:
            self._deliver(message)
        except HarnessError as error:
            problem = f"A notification to {self.name} failed: {error.message}"
            logger.warning("%s", problem)
            if message.caller.tenant == DEFAULT_TENANT:  # Whoever missed it looks at the run, not at the log.
                on_loop(notice_add(message.caller, problem))


def _to_desktop(message: Message) -> None:
    try:
        desktop.show_blocking(message.title, message.on_desktop)
    except Unavailable as error:
        logger.debug("%s", error)


def _to_url(url: str, message: Message) -> None:
    with _loading:  # Apprise finds its plugins on first use.
        import apprise

        logging.getLogger("apprise").propagate = False  # Its lines name topics, hosts and accounts.
        # In this thread: Apprise's own would keep the process from ending.
        service = apprise.Apprise(asset=apprise.AppriseAsset(async_mode=False, service_timeout=0))
        service.asset.app_id = "Harness"
        if not service.add([url]):
            raise Invalid("Apprise does not know that URL. Write it as Apprise's documentation shows.")
    # The text holds no markup. Apprise would escape it for Markdown all the same, and so break the link.
    text, markdown = apprise.NotifyFormat.TEXT, apprise.NotifyFormat.MARKDOWN
    form = markdown if service[0].resolve_format(text) == markdown else text
    result = service.notify(title=message.title, body=message.at_urls, body_format=form)
    if not result:
        status = re.search(r"error=(\d{3})\b", " ".join(entry.message for entry in result.logs()))
        raise Unavailable(f"it answered {status[1]}." if status else "it refused, or did not answer in time.")


def are_any() -> bool:
    return bool(_channels())


def send(message: Message) -> None:
    """Returns at once, on any thread."""
    for channel in _channels():
        channel.waiting.put(message)


@cache
def _channels() -> list[Channel]:
    found = [Channel("the desktop", _to_desktop)] if config.desktop_notifications and desktop.exists() else []
    # A URL may hold commas itself, as in a list of recipients.
    urls = filter(None, re.split(r",*\s[\s,]*|,+(?=\w+://|$)", config.notify_urls))
    for number, url in enumerate(urls, 1):
        logs.conceal(url)
        scheme = f" ({start[0]})" if (start := re.match(r"\w{1,20}://", url)) else ""
        found.append(Channel(f"URL {number}{scheme} of HARNESS_NOTIFY_URLS", partial(_to_url, url)))
    supervisor.exits.push_async_callback(_finish, found)
    return found


async def _finish(channels: list[Channel]) -> None:
    """Give what is not yet sent a few seconds, since the process is about to end."""
    deadline = time.monotonic() + EXIT_SECONDS
    while (busy := [each for each in channels if each.waiting.unfinished_tasks]) and time.monotonic() < deadline:  # noqa: ASYNC110
        await asyncio.sleep(0.02)
    for channel in busy:
        logger.warning("A notification to %s may be lost: it did not answer in time.", channel.name)
