"""Full-text search of users' and models' messages. The database keeps the indexes; see the migrations."""

import re

import msgspec
from django.db import connection
from django.db.models import BooleanField, Q
from django.db.models.expressions import RawSQL

from conversations.models import Conversation, Message, conversation_name
from conversations.services import message_cursor_parse
from harness_site.auth.caller import Caller, Scope
from harness_site.db import IS_SQLITE
from harness_site.db.paging import limit_check
from harness_site.errors import Invalid
from harness_site.text import clean, excerpt

MAX_QUERY_CHARACTERS = 1000
SNIPPET_CHARACTERS = 240
MIN_PREFIX_CHARACTERS = 3
"""A shorter prefix would match too many words."""

# Thai, Lao, Myanmar, Khmer, Japanese, Chinese and Korean. They put no space between words.
_UNSPACED = "\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u3040-\u30ff\u3400-\u9fff\uac00-\ud7af\U00020000-\U0003ffff"
_UNSPACED_RUN = re.compile(f"[{_UNSPACED}]+")
_LETTER = rf"[^\W_{_UNSPACED}]"


class Hit(msgspec.Struct, frozen=True):
    conversation_id: str
    title: str
    role: str
    snippet: str
    """Plain text. `highlight` finds the query in it."""
    message_id: int
    run_id: str


def conversation_search(
    *, caller: Caller, query: str, limit: int = 20, cursor: str = ""
) -> tuple[list[Hit], str | None]:
    """A page of the messages that hold every word of the query, newest first, and the cursor of the next. ORM code."""
    caller.require(Scope.RUNS_READ)
    limit_check(limit)
    ids = matching_ids(query=query, tenant=caller.tenant, limit=limit + 1, before=message_cursor_parse(cursor))
    hits = hits_of(ids[:limit], query, tenant=caller.tenant)
    hits = [msgspec.structs.replace(hit, conversation_id=conversation_name(hit.conversation_id)) for hit in hits]
    return hits, str(ids[limit - 1]) if len(ids) > limit else None


def hits_of(message_ids: list[int], query: str, *, tenant: str | None) -> list[Hit]:
    found = Message.objects.filter(id__in=message_ids, conversation__delete_at=None).order_by("-id")
    if tenant is not None:
        found = found.filter(conversation__tenant=tenant)
    pattern = _pattern(query)
    rows = found.values_list("conversation_id", "conversation__title", "role", "content", "id", "run_id")
    return [Hit(row[0], row[1], row[2], _snippet(row[3], pattern), row[4], row[5]) for row in rows]


def highlight(text: str, query: str) -> list[tuple[str, bool]]:
    """The text in pieces, each with whether it matches. No markup, so a template escapes every piece."""
    return [(piece, bool(index % 2)) for index, piece in enumerate(_pattern(query).split(text)) if piece]


def matching_ids(*, query: str, tenant: str | None, limit: int, before: int | None = None) -> list[int]:
    """Newest first. A message matches if it has every word with any ending, or a word that starts with each.

    A query in a script without spaces matches anywhere in the text. With no tenant, every tenant is searched.
    """
    if not query.strip() or len(query) > MAX_QUERY_CHARACTERS:
        raise Invalid(f"Give the words to search for, in at most {MAX_QUERY_CHARACTERS} characters.")
    terms = clean(query).split()
    if IS_SQLITE:
        return _newest_in_sqlite(terms, tenant, limit, before)
    found = Message.objects.filter(*_postgresql_filters(terms))
    if tenant is not None:
        found = found.filter(conversation__tenant=tenant)
    if before is not None:
        found = found.filter(id__lt=before)
    return list(found.order_by("-id").values_list("id", flat=True)[:limit])


def _sqlite_matches(terms: list[str]) -> dict[str, str]:
    """The query for each index. Quoted, so that punctuation is never query syntax."""
    if unspaced := _UNSPACED_RUN.findall(" ".join(terms)):
        in_sequence = (" + ".join(f'"{character}"*' for character in run) for run in unspaced)
        return {"conversations_characters": f"content : ({' '.join(in_sequence)})"}
    phrases = {term: '"{}"'.format(term.replace('"', '""')) for term in terms}
    starts = (phrase + "*" * (len(term) >= MIN_PREFIX_CHARACTERS) for term, phrase in phrases.items())
    matches = {"conversations_search": phrases.values(), "conversations_starts": starts}
    return {table: f"content : ({' '.join(match)})" for table, match in matches.items()}


def _newest_in_sqlite(terms: list[str], tenant: str | None, limit: int, before: int | None) -> list[int]:
    own = ""
    # Filter by tenant only if there are others: a term that every message has doubles the work of a small search.
    if tenant is not None and Conversation.objects.filter(Q(tenant__lt=tenant) | Q(tenant__gt=tenant)).exists():
        own = f' AND tenant : "{tenant.encode().hex()}0"'
    # The character index does not contain words of spaced scripts, so the text of its matches is checked too.
    checked = terms if any(map(_UNSPACED_RUN.search, terms)) else []
    has_term = f" AND (SELECT instr(lower(content), lower(%s)) FROM {Message._meta.db_table} WHERE id = found.rowid)"
    ids: set[int] = set()
    with connection.cursor() as cursor:
        for table, match in _sqlite_matches(terms).items():
            # In index order the query stops at the limit. Ranking would score every match of a common word.
            cursor.execute(
                f"SELECT rowid FROM {table} AS found WHERE {table} MATCH %s AND rowid < %s{has_term * len(checked)} "
                "ORDER BY rowid DESC LIMIT %s",
                [match + own, 2**63 - 1 if before is None else before, *checked, limit],
            )
            ids.update(row[0] for row in cursor.fetchall())
    return sorted(ids, reverse=True)[:limit]


def _postgresql_filters(terms: list[str]) -> list[Q | RawSQL]:
    if any(map(_UNSPACED_RUN.search, terms)):
        indexed = "role IN ('user', 'assistant') AND conversations_unspaced(content) @> conversations_unspaced(%s)"
        return [RawSQL(indexed, [" ".join(terms)], BooleanField()), *(Q(content__icontains=term) for term in terms)]
    stems = ["phraseto_tsquery('conversations_words', conversations_plain(%s))"] * len(terms)
    written = "phraseto_tsquery('simple', conversations_plain(%s))"
    prefix = f"regexp_replace({written}::text, '''$', ''':*')::tsquery"
    starts = [prefix if len(term) >= MIN_PREFIX_CHARACTERS else written for term in terms]
    either = f"(words @@ ({' && '.join(stems)}) OR starts @@ ({' && '.join(starts)}))"
    return [RawSQL(either, terms * 2, BooleanField())]


def _pattern(query: str) -> re.Pattern[str]:
    """The query's words with any ending, since the index holds stems."""
    words = re.findall(f"{_LETTER}+", query)
    stems = [
        f"{word}(?!{_LETTER})" if len(word) < 3 else f"{word[: max(4, len(word) - 3)]}{_LETTER}*" for word in words
    ]
    choices = [*(f"(?<!{_LETTER}){stem}" for stem in stems), *_UNSPACED_RUN.findall(query)]
    return re.compile(f"({'|'.join(choices) or '(?!)'})", re.IGNORECASE)


def _snippet(text: str, pattern: re.Pattern[str]) -> str:
    match = pattern.search(text)
    start = max(0, min(match.start() - SNIPPET_CHARACTERS // 4, len(text) - SNIPPET_CHARACTERS)) if match else 0
    return " ".join(excerpt(text, start, SNIPPET_CHARACTERS).split())
