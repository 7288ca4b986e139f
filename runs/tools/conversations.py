"""Read, search, compact and fork conversations. Each answer stays within a host's limit, and says how to continue."""

from typing import Annotated

import msgspec
from msgspec import Meta, Struct

from conversations import services, shapes
from conversations.search import Hit, conversation_search
from harness_site.auth.caller import Scope
from harness_site.db import db
from harness_site.text import shorten
from runs.services.conversations import conversation_compact_within
from runs.services.forks import conversation_fork
from runs.shapes import MAX_RESULT_BYTES, Compacted, Id, fitting, head, size
from runs.toolkit import registry
from runs.toolkit.tool import Args, Call, Tier

TAGS = ("conversations",)
Cursor = Annotated[str, Meta(description="The last answer's next_cursor.")]


class ListArgs(Args):
    limit: int = 20
    cursor: Cursor = ""


class ConversationRef(Args):
    conversation_id: Id


class GetArgs(ConversationRef):
    cursor: Cursor = ""


class SearchArgs(Args):
    query: str
    limit: int = 20
    cursor: str = ""


class Found(Struct, omit_defaults=True):
    results: list[Hit]
    next: str = ""


@registry.tool(tier=Tier.SAFE, tags=TAGS, scope=Scope.RUNS_READ, read_only=True, deferred=True)
async def list_conversations(call: Call, args: ListArgs) -> shapes.ConversationPage:
    """List past conversations, last used first."""
    page, cursor = await db(services.conversation_list, caller=call.caller, limit=args.limit, cursor=args.cursor)
    views = list(map(shapes.ConversationView.of, page))
    if (count := fitting(views)) < len(views):
        return await list_conversations(call, ListArgs(limit=count, cursor=args.cursor))
    return shapes.ConversationPage(views, cursor)


@registry.tool(tier=Tier.SAFE, tags=TAGS, scope=Scope.RUNS_READ, read_only=True, catalog=False)
async def get_conversation(call: Call, args: GetArgs) -> shapes.MessagePage:
    """A conversation's messages, oldest first, a page at a time."""
    # A cursor is the last whole message's id, and how much of the next has been given.
    after, _, given = args.cursor.partition("+")
    offset = int(given) if given.isascii() and given.isdigit() and len(given) < 10 else 0
    page, cursor = await db(
        services.message_list, caller=call.caller, conversation_id=args.conversation_id, limit=100, cursor=after
    )
    views = list(map(shapes.MessageView.of, page))
    for view in views:
        calls = [msgspec.structs.replace(c, arguments=shorten(c.arguments, 300)) for c in view.tool_calls]
        view.tool_calls = tuple(calls[: fitting(calls, 4000)])
    if views:
        views[0].content = views[0].content[offset:]
    if (count := fitting(views)) == len(views):
        return shapes.MessagePage(views, cursor)
    if count:
        return shapes.MessagePage(views[:count], str(page[count - 1].id))
    first, text = views[0], views[0].content
    first.content = head(text, MAX_RESULT_BYTES - size(msgspec.structs.replace(first, content="")))
    return shapes.MessagePage([first], f"{after or 0}+{offset + len(first.content)}")


@registry.tool(tier=Tier.SAFE, tags=TAGS, scope=Scope.RUNS_READ, read_only=True, deferred=True)
async def search_conversations(call: Call, args: SearchArgs) -> Found:
    """Search past conversations for messages that hold every word of the query, newest first."""
    hits, cursor = await db(conversation_search, caller=call.caller, **msgspec.structs.asdict(args))
    if (count := fitting(hits)) < len(hits):
        cursor = str(hits[max(count - 1, 0)].message_id)
    return Found(hits[:count], f"There are older matches: call again with cursor {cursor!r}." if cursor else "")


@registry.tool(tier=Tier.CAUTION, tags=TAGS, scope=Scope.RUNS_WRITE, catalog=False)
async def compact_conversation(call: Call, args: ConversationRef) -> Compacted:
    """Summarise a conversation's older messages to free the model's context. They stay readable."""
    return await conversation_compact_within(
        caller=call.caller, conversation_id=args.conversation_id, seconds=call.max_wait_seconds
    )


@registry.tool(tier=Tier.CAUTION, tags=TAGS, scope=Scope.RUNS_WRITE, catalog=False)
async def fork_conversation(call: Call, args: ConversationRef) -> shapes.Forked:
    """Copy a conversation's history, to try another way: start a run with the new conversation_id."""
    fork, count = await conversation_fork(caller=call.caller, conversation_id=args.conversation_id)
    return shapes.Forked(fork.id, args.conversation_id, count)
