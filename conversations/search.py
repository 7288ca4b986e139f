"""Full-text search over what users and models said. The database keeps the index; see the migration."""

import re

import msgspec
from django.db import connection
from django.db.models import BooleanField, Q
from django.db.models.expressions import RawSQL

from conversations.models import Conversation, Message
from harness_site.auth.caller import Caller, Scope
from harness_site.db import IS_SQLITE
from harness_site.db.paging import limit_check
from harness_site.errors import Invalid
from harness_site.text import clean, excerpt

MAX_QUERY_CHARACTERS = 1000
SNIPPET_CHARACTERS = 240


class Hit(msgspec.Struct, frozen=True):
    conversation_id: str
    title: str
    role: str
    snippet: str
    """Plain text. `highlight` finds the query in it."""
    message_id: int
    run_id: str


def conversation_search(*, caller: Caller, query: str, limit: int = 20) -> list[Hit]:
    """Messages that hold every word of the query, newest first. ORM code."""
    caller.require(Scope.RUNS_READ)
    return message_search(query=query, limit=limit, tenant=caller.tenant)


def message_search(*, query: str, limit: int, tenant: str | None) -> list[Hit]:
    """The same without a caller, for the admin. With no tenant it searches them all."""
    limit_check(limit)
    if not query.strip() or len(query) > MAX_QUERY_CHARACTERS:
        raise Invalid(f"Give the words to search for, in at most {MAX_QUERY_CHARACTERS} characters.")
    found = Message.objects.filter(id__in=_matching_ids(clean(query).split(), tenant, limit)).order_by("-id")
    if tenant is not None:
        found = found.filter(conversation__tenant=tenant)
    pattern = _pattern(query)
    rows = found.values_list("conversation_id", "conversation__title", "role", "content", "id", "run_id")
    return [Hit(row[0], row[1], row[2], _snippet(row[3], pattern), row[4], row[5]) for row in rows]


def highlight(text: str, query: str) -> list[tuple[str, bool]]:
    """The text in pieces, each with whether it matches. No markup, so a template escapes every piece."""
    return [(piece, bool(index % 2)) for index, piece in enumerate(_pattern(query).split(text)) if piece]


def _matching_ids(terms: list[str], tenant: str | None, limit: int) -> list[int]:
    if not IS_SQLITE:
        return _matching_in_postgresql(terms, tenant, limit)
    # Quoted, so that punctuation is never query syntax.
    phrases = " ".join('"{}"'.format(term.replace('"', '""')) for term in terms)
    match = f"content : ({phrases})"
    # Every message has its tenant's word, so asking for it doubles the work of a search that finds little.
    if tenant is not None and Conversation.objects.filter(Q(tenant__lt=tenant) | Q(tenant__gt=tenant)).exists():
        match += f' AND tenant : "{tenant.encode().hex()}0"'
    with connection.cursor() as cursor:
        # In the index's own order it stops at the limit. Ranking would score every match of a common word.
        cursor.execute(
            "SELECT rowid FROM conversations_search WHERE conversations_search MATCH %s ORDER BY rowid DESC LIMIT %s",
            [match, limit],
        )
        return [row[0] for row in cursor.fetchall()]


def _matching_in_postgresql(terms: list[str], tenant: str | None, limit: int) -> list[int]:
    phrases = " && ".join(["phraseto_tsquery('conversations_words', conversations_plain(%s))"] * len(terms))
    found = Message.objects.filter(RawSQL(f"words @@ ({phrases})", terms, output_field=BooleanField()))
    if tenant is not None:
        found = found.filter(conversation__tenant=tenant)
    return list(found.order_by("-id").values_list("id", flat=True)[:limit])


def _pattern(query: str) -> re.Pattern[str]:
    """The query's words with any ending, since the index holds stems."""
    words = re.findall(r"[^\W_]+", query)
    stems = [word + r"(?![^\W_])" if len(word) < 3 else word[: max(4, len(word) - 3)] + r"[^\W_]*" for word in words]
    return re.compile(rf"(?<![^\W_])({'|'.join(stems) or '(?!)'})", re.IGNORECASE)


def _snippet(text: str, pattern: re.Pattern[str]) -> str:
    match = pattern.search(text)
    start = max(0, min(match.start() - SNIPPET_CHARACTERS // 4, len(text) - SNIPPET_CHARACTERS)) if match else 0
    return " ".join(excerpt(text, start, SNIPPET_CHARACTERS).split())
