"""Conversations and messages as REST and MCP show them."""

from datetime import datetime
from typing import Self

from msgspec import Struct

from conversations.messages import ToolCall
from conversations.models import Conversation, Message, conversation_name
from conversations.search import Hit


class ConversationView(Struct):
    id: str
    conversation_id: str
    title: str
    forked_from: str | None
    created_at: datetime
    updated_at: datetime

    @classmethod
    def of(cls, row: Conversation) -> Self:
        return cls(
            row.name, row.name, row.title, conversation_name(row.forked_from) or None, row.created_at, row.updated_at
        )


class ConversationPage(Struct):
    conversations: list[ConversationView]
    next_cursor: str | None


class MessageView(Struct, omit_defaults=True):
    role: str
    content: str
    run_id: str = ""
    tool_calls: tuple[ToolCall, ...] = ()
    tool_call_id: str = ""
    is_error: bool = False

    @classmethod
    def of(cls, row: Message) -> Self:
        turn = row.details
        return cls(row.role, row.content, row.run_id, turn.tool_calls, turn.call_id, turn.is_error)


class MessagePage(Struct):
    messages: list[MessageView]
    next_cursor: str | None


class SearchResults(Struct):
    results: list[Hit]
    next_cursor: str | None


class Forked(Struct):
    conversation_id: str
    forked_from: str
    message_count: int
