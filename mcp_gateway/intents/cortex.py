"""Routing by meaning: one tool that only reads, and only when it is clearly what the whole intent asks for."""

import re
from contextlib import suppress
from typing import Any

from harness_site.errors import Invalid
from mcp_gateway.intents.base import Intent, Proposal, may_be_guessed, unquoted
from recipes.plans import Plan
from runs.toolkit.search import tool_search, words_unexplained
from runs.toolkit.tool import Tool

MIN_SCORE = 0.57
MIN_LEAD = 0.03
MAX_CHARACTERS = 300

# Embeddings capture the topic better than the verb: "clear the clipboard" is similar to "read the clipboard".
_QUESTION_START = re.compile(
    r"(?:(?:what|which|who|when|where)(?:'s)?|how (?:many|much)|show|list|get|read|find|search|look(?: up| at)?|see"
    r"|view|display|check|tell|give)\b(?: me\b)?",
    re.IGNORECASE,
)
_HAS_SECOND_PART = re.compile(r"\b(?:and|then|or|not|no|never|but|except|without|if|to|\w+n't)\b|[;,\n]", re.IGNORECASE)
_WITH_SUBJECT = re.compile(
    r"(?P<head>.+?)(?::| (?:for|about|mentioning)| (?=[\"\u201c'])| (?:in|of)(?= \S+$)) *(?P<subject>\S.*)",
    re.IGNORECASE,
)
_FREE_TEXT = ("query", "q", "text", "pattern")


async def propose(intent: Intent) -> Proposal | None:
    request = intent.request.rstrip(".?!")
    if len(request) > MAX_CHARACTERS or not _QUESTION_START.match(request):
        return None
    readings = [(request, "")]
    if found := _WITH_SUBJECT.fullmatch(request):
        readings.append((found["head"], found["subject"]))
    for head, subject in readings:
        if _HAS_SECOND_PART.search(head) or (unquoted(subject) == subject and _HAS_SECOND_PART.search(subject)):
            continue
        # Rank all tools: if the best match is not read-only, no plan is proposed.
        ranked = await tool_search(head, intent.tools, 2)
        if not ranked:
            continue
        (tool, score), runner_up = ranked[0], ranked[1][1] if ranked[1:] else 0
        if score < MIN_SCORE or score - runner_up < MIN_LEAD or not may_be_guessed(tool):
            continue
        # A word that the tool does not account for is a condition or an argument that would be dropped.
        if (args := _arguments(tool, subject)) is None or await words_unexplained(
            _QUESTION_START.sub("", head, count=1), tool
        ):
            continue
        with suppress(Invalid):
            tool.parse(args)
            return Proposal(Plan.of_call(tool.full_name, args), "cortex", round(score, 2))
    return None


def _arguments(tool: Tool, subject: str) -> dict[str, Any] | None:
    """None unless exactly one argument can take the subject."""
    if not subject:
        return {}
    fields = tool.schema.get("properties", {})
    names = tool.schema.get("required") or [name for name in fields if name in _FREE_TEXT]
    if len(names) != 1 or fields.get(names[0], {}).get("type") != "string":
        return None
    is_delimited = unquoted(subject) != subject or " " not in subject
    return {names[0]: unquoted(subject)} if is_delimited or names[0] in _FREE_TEXT else None
