"""Reading, starting and copying conversations. All but `fork_prepare` is ORM code."""

import re
from collections.abc import Iterator
from datetime import UTC, datetime, timedelta

import msgspec
from django.db import connection
from django.db.models import Max, QuerySet
from django.utils import timezone

from conversations.models import Conversation, Message, conversation_name
from harness_site.auth.caller import Caller, Scope
from harness_site.db import db, db_batch, lock_name, now, query, transaction
from harness_site.db.paging import limit_check
from harness_site.errors import Conflict, Invalid, NotFound
from harness_site.text import Json, gist, new_id, one_line, shorten

TITLE_CHARACTERS = 100
EXPORT_BATCH = 200
FORK_BATCH = 100
UNFINISHED_FORK_KEPT = timedelta(hours=1)

_ID = re.compile(r"[A-Za-z0-9_][A-Za-z0-9_.:@-]{0,127}")
_ROUTE_NAMES = {"search", "cleanup"}
_EPOCH = datetime.fromtimestamp(0, UTC)
_MICROSECOND = timedelta(microseconds=1)


def _not_found(conversation_id: str) -> NotFound:
    return NotFound(f"There is no conversation {shorten(conversation_id, 128)!r}. List conversations to find its id.")


def _bad_cursor() -> Invalid:
    return Invalid("That cursor is not from this list. Pass the previous page's next_cursor, or none.")


def message_cursor_parse(cursor: str | None) -> int | None:
    """The id of the previous page's last message."""
    if cursor and not re.fullmatch("[0-9]{1,18}", cursor):
        raise _bad_cursor()
    return int(cursor) if cursor else None


def conversations_named(tenant: str, conversation_id: str) -> QuerySet[Conversation]:
    """The tenant's conversation of that id, if it has one. Takes the client's id or the stored one."""
    return Conversation.objects.filter(id__in=_stored_ids(tenant, conversation_id), tenant=tenant)


def _stored_ids(tenant: str, conversation_id: str) -> tuple[str, str]:
    name = conversation_id.removesuffix(f"~{tenant}")
    return name, f"{name}~{tenant}"


def conversation_get(*, caller: Caller, conversation_id: str) -> Conversation:
    caller.require(Scope.RUNS_READ)
    is_valid = _ID.fullmatch(conversation_name(conversation_id))
    if not (is_valid and (conversation := conversations_named(caller.tenant, conversation_id).first())):
        raise _not_found(conversation_id)
    return conversation


def conversation_ensure(*, caller: Caller, conversation_id: str, title: str) -> str:
    """Create the conversation or mark it as just used. Returns its stored id, locked for the caller's transaction."""
    caller.require(Scope.RUNS_WRITE)
    name, _ = ids = _stored_ids(caller.tenant, conversation_id)
    if not _ID.fullmatch(name) or name in _ROUTE_NAMES:
        raise Invalid(
            "A conversation_id is up to 128 letters, digits and _ . : @ -, starts with a letter, a digit or _, "
            "and is not 'search' or 'cleanup'."
        )
    lock_name("conversation", caller.tenant, name)
    existing = conversations_named(caller.tenant, name)
    if existing.update(updated_at=timezone.now()):
        return existing.values_list("id", flat=True).get()
    for stored_id in ids:
        if conversation_create(tenant=caller.tenant, stored_id=stored_id, title=title):
            return stored_id
    raise Conflict(f"The conversation {name} is being deleted. Try again when that is done.")


def conversation_create(*, tenant: str, stored_id: str, title: str) -> bool:
    """False if the id is taken."""
    moment = connection.ops.adapt_datetimefield_value(timezone.now())
    statement = (
        "INSERT INTO conversations_conversation (id, tenant, title, forked_from, created_at, updated_at) "
        "VALUES (%s, %s, %s, '', %s, %s) ON CONFLICT (id) DO NOTHING RETURNING 1"
    )
    return bool(query(statement, stored_id, tenant, gist(title, TITLE_CHARACTERS), moment, moment))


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
        after = conversations_named(caller.tenant, parts[2]).values_list("id", flat=True).first() or parts[2]
        found = found.filter(updated_at__lte=moment).exclude(updated_at=moment, id__gte=after)
    page = list(found[: limit + 1])
    if len(page) <= limit:
        return page, None
    last = page[limit - 1]
    return page[:limit], f"{(last.updated_at - _EPOCH) // _MICROSECOND}-{last.name}"


def message_list(
    *, caller: Caller, conversation_id: str, limit: int = 50, cursor: str | None = None
) -> tuple[list[Message], str | None]:
    """A page, oldest first, and the cursor of the next."""
    conversation = conversation_get(caller=caller, conversation_id=conversation_id)
    limit_check(limit)
    page = _messages_after(conversation, message_cursor_parse(cursor) or 0, limit + 1)
    return page[:limit], str(page[limit - 1].id) if len(page) > limit else None


def _messages_after(conversation: Conversation, message_id: int, limit: int) -> list[Message]:
    return list(conversation.messages.filter(id__gt=message_id).order_by("id")[:limit])


class Fork:
    """A copy of a conversation's current history. Call `copy_some` until it returns False, and then `show`."""

    @transaction()
    def __init__(
        self, *, caller: Caller, conversation_id: str, without_run: str | None = None, inherited: Json | None = None
    ) -> None:
        caller.require(Scope.RUNS_WRITE)
        source = conversation_get(caller=caller, conversation_id=conversation_id)
        messages = source.messages.exclude(run_id=without_run) if without_run else source.messages.all()
        self._messages = messages.filter(id__lte=source.messages.aggregate(last=Max("id"))["last"] or 0).order_by("id")
        self._source = Conversation.objects.filter(id=source.id, created_at=source.created_at)
        self._copied_id = self.message_count = 0
        self.conversation = Conversation.objects.create(
            id=new_id("conv"),
            tenant=source.tenant,
            title=source.title,
            forked_from=source.id,
            inherited=inherited,
            delete_at=now() + UNFINISHED_FORK_KEPT,
        )

    @transaction()
    def copy_some(self) -> bool:
        """Returns whether there is more to copy."""
        fork = self.conversation
        if ids := list(self._messages.filter(id__gt=self._copied_id).values_list("id", flat=True)[:FORK_BATCH]):
            # The copies belong to no run, or a run would list each of its messages twice.
            query(
                "INSERT INTO conversations_message (conversation_id, run_id, role, content, details, created_at) "
                "SELECT %s, '', role, content, details, created_at FROM conversations_message "
                f"WHERE id IN ({', '.join(map(str, ids))}) ORDER BY id RETURNING 1",
                fork.id,
            )
            self._copied_id, self.message_count = ids[-1], self.message_count + len(ids)
        if len(ids) == FORK_BATCH:
            return True
        # A conversation is hidden before any of its messages is deleted, so if it is still there the copy is whole.
        if not self._source.exists():
            raise _not_found(conversation_name(fork.forked_from))
        return False

    @transaction()
    def show(self) -> str:
        """Make the fork visible, and return its id. A hidden fork would be deleted if this process stopped."""
        Conversation.with_hidden.filter(id=self.conversation.id).update(delete_at=None)
        return self.conversation.id


async def fork_prepare(
    *, caller: Caller, conversation_id: str, without_run: str | None = None, inherited: Json | None = None
) -> Fork:
    """A fork that is complete and still hidden. It is copied in short transactions."""
    fork = await db(Fork, caller=caller, conversation_id=conversation_id, without_run=without_run, inherited=inherited)
    while await db_batch(fork.copy_some):
        pass
    return fork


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
