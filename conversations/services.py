"""Reading, starting and copying conversations. All of it is ORM code."""

import re
from collections.abc import Iterator
from datetime import UTC, datetime, timedelta

import msgspec
from django.db import connection
from django.utils import timezone

from conversations.models import Conversation, Message
from harness_site.auth.caller import Caller, Scope
from harness_site.db import transaction
from harness_site.db.paging import limit_check
from harness_site.errors import Invalid, NotFound
from harness_site.text import Json, gist, new_id, one_line, shorten

TITLE_CHARACTERS = 100
EXPORT_BATCH = 200

_ID = re.compile(r"[A-Za-z0-9_][A-Za-z0-9_.:@-]{0,127}")
_ROUTE_NAMES = {"search", "cleanup"}
_EPOCH = datetime.fromtimestamp(0, UTC)
_MICROSECOND = timedelta(microseconds=1)


def _not_found(conversation_id: str) -> NotFound:
    return NotFound(f"There is no conversation {shorten(conversation_id, 128)!r}. List conversations to find its id.")


def _bad_cursor() -> Invalid:
    return Invalid("That cursor is not from this list. Pass the previous page's next_cursor, or none.")


def conversation_get(*, caller: Caller, conversation_id: str) -> Conversation:
    caller.require(Scope.RUNS_READ)
    found = Conversation.objects.filter(id=conversation_id, tenant=caller.tenant)
    if not (_ID.fullmatch(conversation_id) and (conversation := found.first())):
        raise _not_found(conversation_id)
    return conversation


def conversation_ensure(*, caller: Caller, conversation_id: str, title: str) -> None:
    """Create the conversation, or mark it as just used. Inside the caller's transaction."""
    caller.require(Scope.RUNS_WRITE)
    if not _ID.fullmatch(conversation_id) or conversation_id in _ROUTE_NAMES:
        raise Invalid(
            "A conversation_id is up to 128 letters, digits and _ . : @ -, starts with a letter, a digit or _, "
            "and is not 'search' or 'cleanup'."
        )
    now = connection.ops.adapt_datetimefield_value(timezone.now())
    with connection.cursor() as cursor:
        # One statement, so that two tenants who pick the same id at once cannot both have it.
        cursor.execute(
            "INSERT INTO conversations_conversation AS c (id, tenant, title, forked_from, created_at, updated_at) "
            "VALUES (%s, %s, %s, '', %s, %s) "
            "ON CONFLICT (id) DO UPDATE SET updated_at = excluded.updated_at WHERE c.tenant = excluded.tenant",
            [conversation_id, caller.tenant, gist(title, TITLE_CHARACTERS), now, now],
        )
        if not cursor.rowcount:
            raise _not_found(conversation_id)


def conversation_list(
    *, caller: Caller, limit: int = 50, cursor: str | None = None
) -> tuple[list[Conversation], str | None]:
    """A page, last used first, and the cursor of the next."""
    caller.require(Scope.RUNS_READ)
    limit_check(limit)
    found = Conversation.objects.filter(tenant=caller.tenant).order_by("-updated_at", "-id")
    if cursor:
        if not (parts := re.fullmatch(rf"([0-9]{{1,17}})-({_ID.pattern})", cursor)):
            raise _bad_cursor()
        moment = _EPOCH + int(parts[1]) * _MICROSECOND
        found = found.filter(updated_at__lte=moment).exclude(updated_at=moment, id__gte=parts[2])
    page = list(found[: limit + 1])
    if len(page) <= limit:
        return page, None
    last = page[limit - 1]
    return page[:limit], f"{(last.updated_at - _EPOCH) // _MICROSECOND}-{last.id}"


def message_list(
    *, caller: Caller, conversation_id: str, limit: int = 50, cursor: str | None = None
) -> tuple[list[Message], str | None]:
    """A page, oldest first, and the cursor of the next."""
    conversation = conversation_get(caller=caller, conversation_id=conversation_id)
    limit_check(limit)
    if cursor and not re.fullmatch("[0-9]{1,18}", cursor):
        raise _bad_cursor()
    page = _messages_after(conversation, int(cursor or 0), limit + 1)
    return page[:limit], str(page[limit - 1].id) if len(page) > limit else None


def _messages_after(conversation: Conversation, message_id: int, limit: int) -> list[Message]:
    return list(conversation.messages.filter(id__gt=message_id).order_by("id")[:limit])


@transaction()
def conversation_fork(
    *, caller: Caller, conversation_id: str, without_run: str | None = None, inherited: Json | None = None
) -> tuple[Conversation, int]:
    """A new conversation with the same history, and the number of its messages."""
    caller.require(Scope.RUNS_WRITE)
    source = conversation_get(caller=caller, conversation_id=conversation_id)
    fork = Conversation.objects.create(
        id=new_id("conv"), tenant=source.tenant, title=source.title, forked_from=source.id, inherited=inherited
    )
    with connection.cursor() as cursor:
        # The copies belong to no run, or a run would list each of its messages twice.
        cursor.execute(
            "INSERT INTO conversations_message (conversation_id, run_id, role, content, details, created_at) "
            "SELECT %s, '', role, content, details, created_at FROM conversations_message "
            f"WHERE conversation_id = %s {'AND run_id != %s' if without_run else ''} ORDER BY id",
            [fork.id, source.id, *filter(None, [without_run])],
        )
        return fork, cursor.rowcount


def conversation_export(*, caller: Caller, conversation_id: str) -> Iterator[bytes]:
    """One line of JSON for each message. Access is checked at once; the rows are read as the lines are taken."""
    conversation = conversation_get(caller=caller, conversation_id=conversation_id)

    def lines() -> Iterator[bytes]:
        after = 0
        while batch := _messages_after(conversation, after, EXPORT_BATCH):
            for message in batch:
                origin = {"content": message.content, "run_id": message.run_id, "created_at": message.created_at}
                yield one_line(msgspec.json.encode(msgspec.to_builtins(message.details) | origin)) + b"\n"
            after = batch[-1].id

    return lines()
