"""The keyword table. A row must account for the whole intent, so "delete the screenshot" takes none."""

import re
from typing import NamedTuple

from harness_site.errors import HarnessError
from mcp_gateway.capabilities import CANARY
from mcp_gateway.intents.base import Intent, Proposal, may_be_guessed, unquoted
from recipes.plans import Plan
from runs.names import tool_resolve
from runs.tool import Tool

CONFIDENCE = 0.9


class Row(NamedTuple):
    tool: str
    pattern: str
    """Its named groups are the arguments."""
    sql: str = ""
    """For `sql.query`: a statement, into which the groups go instead."""


_THE = r"(?:(?:all|the|my|our|this|a|an|current|app's|whole|entire|of) )*"
_SHOW = rf"(?:(?:show|list|get|read|print|display|give|tell|see|check|fetch)(?: me)? )?(?:what(?:'s| is| are)? )?{_THE}"
_IN = rf"(?:stored |saved |there )?(?:in|on|from|of) {_THE}"
_DB = r"(?:db|database|sql|sqlite)(?: database)?"
_CSV = r"(?: (?:as|to|in|into)(?: a)? csv(?: file| format)?)?"
_TABLE = rf"(?=table |\w+ table\b)(?:table )?(?P<table>(?!{_DB}\b|the\b|a\b|my\b|this\b)\w+)(?: table)?"
_SECRETS = r"(?:keys|secrets|entries)"
_NAME = r"(?:\"[^\"]+\"|'[^']+'|[\w./-]*\w)"
_GIVEN = r"(?:: *| (?=\"[^\"]*\"$|'[^']*'$))(?P<input>.+)"

TABLE = (
    Row("ane.embed", rf"(?:embed|vectori[sz]e)(?: (?:this|the|following|text|string|sentence))*{_GIVEN}"),
    Row(
        "ane.embed",
        rf"(?:embed|vectori[sz]e|(?:compute |create |make |generate |{_SHOW}){_THE}embedding (?:of|for)) "
        r"(?P<input>(?:(?!\b(?:and|then|into|in)\b).)+)",
    ),
    Row("vector.query", rf"(?:find |{_SHOW})(?:\w+ )?(?:similar|related|closest|nearest) to:? (?P<text>.+)"),
    Row("vector.query", rf"(?:search|query|find) {_THE}(?:notes|vectors|vector store) (?:for|about):? (?P<text>.+)"),
    Row(
        "sql.query",
        r"(?:(?:run |execute )?(?:the |this )?(?:sql query|sql|query):? |run )?"
        r"(?P<sql>(?-i:SELECT) .+|select (?:\d+|(?:\S+, ?)*\S+ from \w+(?:;| (?:where|order|group|limit|join) .+)?))",
    ),
    Row(
        "sql.query",
        rf"{_SHOW}(?:{_DB} )?tables(?: (?:are )?{_IN}{_DB})?",
        "SELECT name, sql FROM sqlite_schema WHERE type = 'table' ORDER BY name",
    ),
    Row(
        "sql.query",
        rf"(?:count|how many) {_THE}(?:rows|records) (?:are )?{_IN}(?:table )?(?P<table>(?!{_DB}\b)\w+)(?: table)?",
        'SELECT count(*) AS count FROM "{table}"',
    ),
    Row("sql.export", rf"(?:export|dump) {_THE}(?:{_DB}|data|tables|csv){_CSV}"),
    Row("sql.export", rf"(?:export|dump) {_THE}{_TABLE}{_CSV}"),
    Row(
        "vault.list",
        rf"{_SHOW}(?:(?:{_IN})?vault(?: {_SECRETS})?|secrets|{_SECRETS} (?:are )?{_IN}vault)(?: list)?",
    ),
    Row(
        "vault.read",
        rf"(?=(?:read|get|show|fetch|what)\b.*\b(?:vault|secret)\b){_SHOW}(?:vault )?(?:secret |key )?(?:for |named )?"
        rf"(?P<key>(?!(?:vault|secret|key|value|everything|it|the|a|my)\b){_NAME})(?: api)?(?: key| secret)?"
        rf"(?: {_IN}vault)?",
    ),
    Row("fs.list", rf"{_SHOW}files(?: {_IN}(?:folder |directory )(?P<path>{_NAME}))?"),
    Row("fs.read", rf"(?:read|show|open|print|cat) {_THE}(?:contents of {_THE})?file (?P<path>(?=\S*[./\"']){_NAME})"),
    Row("clipboard.read", rf"{_SHOW}(?:(?:text |contents? )?{_IN})?clipboard(?: text| contents?)?"),
    Row(
        "perception.screenshot",
        rf"(?:take |grab |capture |make |{_SHOW}){_THE}screen ?shot(?: of {_THE}(?:screen|desktop))?"
        rf"|capture {_THE}(?:screen|desktop)",
    ),
    Row(
        "perception.observe",
        rf"observe(?: {_THE}(?:screen|desktop))?|{_SHOW}(?:open windows|windows(?: are open)?|on {_THE}screen)",
    ),
    Row("harness.list_runs", rf"{_SHOW}(?:recent |latest )?(?:agent )?runs"),
    Row("harness.git_status", rf"(?:run |{_SHOW})git status"),
)
# These give the same answer in every app.
_ANY_APP = ("ane.", "clipboard.", "perception.")


async def propose(intent: Intent) -> Proposal | None:
    for row in TABLE:
        found = re.fullmatch(rf"(?:{row.pattern})(?:,? please)?[.?!]?", intent.request, re.IGNORECASE | re.DOTALL)
        if found and (tool := await _tool(intent, row.tool)):
            args = {name: unquoted(value) for name, value in found.groupdict().items() if value}
            args = {"sql": row.sql.format(**args)} if row.sql else args
            return Proposal(Plan.of_call(tool.full_name, args), "heuristic", CONFIDENCE)
    return None


async def _tool(intent: Intent, name: str) -> Tool | None:
    """None too if several apps have it, since the intent does not say whose data it means."""
    for app in (intent.app, *([CANARY] if not intent.app and name.startswith(_ANY_APP) else [])):
        try:
            tool = await tool_resolve(intent.caller, name, app=app)
        except HarnessError:
            continue
        return tool if may_be_guessed(tool) and tool in intent.tools else None
    return None
