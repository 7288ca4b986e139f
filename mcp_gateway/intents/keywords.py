"""The keyword table. A row must match the whole intent, so "delete the screenshot" matches none."""

import re
from typing import NamedTuple

from harness_site.errors import HarnessError
from mcp_gateway.apps.app import CANARY_APP
from mcp_gateway.intents.base import Intent, Proposal, may_be_guessed, unquoted
from recipes.plans import Plan
from runs.toolkit.names import tool_resolve
from runs.toolkit.tool import Tool

CONFIDENCE = 0.9


class Row(NamedTuple):
    tool: str
    pattern: str
    """Its named groups are the arguments."""
    sql: str = ""
    """For `sql.query`: a statement, into which the groups go instead."""


# No unbounded repetition here can match the same text in two ways, so a long intent cannot stall the process.
_THE = r"(?:(?:all|the|my|our|this|a|an|current|app's|whole|entire|of) ){0,3}"
_VERB = r"(?:show|list|get|read|print|display|give|tell|see|check|fetch|what)"
_SHOW = rf"(?:{_VERB}(?: me)? )?(?:what(?:'s| is| are)? )?{_THE}"
_IN = rf"(?:stored |saved |there )?(?:in|on|from|of) {_THE}"
_DB = r"(?:db|database|sql|sqlite)(?: database)?"
_TABLE = rf"(?=table |\w+ table\b)(?:table )?(?P<table>(?!(?:{_DB}|the|a|my|this)\b)\w+)(?: table)?"
_SECRETS = r"(?:keys|secrets|entries)"
_QUOTED = r"(?:\"[^\"]+\"|'[^']+')"
_NAME = rf"(?:{_QUOTED}|[\w./-]*\w)"
_PHRASE = rf"(?:{_QUOTED}|(?:(?!\b(?:and|then)\b).)+)"  # Either word may begin a second request.

TABLE = (
    Row(
        "ane.embed",
        r"(?:embed|vectori[sz]e)(?: (?:this|the|following|text|string|sentence)){0,3}"
        rf"(?:: *| (?={_QUOTED}$))(?P<input>\S.*)",
    ),
    Row(
        "ane.embed",
        rf"(?:embed(?!.*\b(?:in|into|on)\b)|vectori[sz]e|(?:compute |create |make |generate |{_SHOW}){_THE}"
        rf"embedding (?:of|for)) (?P<input>{_PHRASE})",
    ),
    Row(
        "vector.query",
        rf"(?:find |{_SHOW})(?:\w+ )?(?:similar|related|closest|nearest)(?: \w+)? to:? (?P<text>{_PHRASE})",
    ),
    Row(
        "vector.query",
        rf"(?:(?:search|query|find) {_THE}(?:notes|vectors|vector store)|(?:semantic|vector) search) (?:for|about):? "
        rf"(?P<text>{_PHRASE})",
    ),
    Row(
        "sql.query",
        r"(?:(?:run |execute )?(?:the |this )?(?:sql query|sql|query):? |run )?(?P<sql>(?-i:SELECT) .+|select \d+"
        r"|select [^\s,]+(?:, ?[^\s,]+)* from \w+(?:;| (?:where|order|group|limit|join) .+)?)",
    ),
    Row(
        "sql.query",
        rf"{_SHOW}(?:{_DB} )?tables(?: are there| (?:are )?{_IN}{_DB})?",
        "SELECT name, sql FROM sqlite_schema WHERE type = 'table' ORDER BY name",
    ),
    Row(
        "sql.query",
        rf"(?:count|how many) {_THE}(?:rows|records) (?:are )?{_IN}(?:table )?(?P<table>(?!{_DB}\b)\w+)(?: table)?",
        'SELECT count(*) AS count FROM "{table}"',
    ),
    Row("sql.query", rf"{_SHOW}(?:rows|records|contents) {_IN}{_TABLE}", 'SELECT * FROM "{table}"'),
    Row(
        "sql.export",
        rf"(?:export|dump) {_THE}(?:{_DB}|data|tables|csv|everything|{_TABLE})"
        r"(?: (?:as|to|in|into)(?: a)? csv(?: file| format)?)?",
    ),
    Row("vault.list", rf"{_SHOW}(?:(?:{_IN})?vault(?: {_SECRETS})?|secrets|{_SECRETS} (?:are )?{_IN}vault)(?: list)?"),
    Row(
        "vault.read",
        rf"(?=.*\b(?:vault|secret)\b)(?:vault )?(?:read|get|show|fetch|what(?:'s| is)) {_THE}(?:vault )?"
        rf"(?:secret |key |value )?(?:for |of |named )?(?!(?:vault|secret|key|value|everything|it|the|a|my)\b)"
        rf"(?P<key>{_NAME})(?: api)?(?: key| secret)?(?: {_IN}vault)?",
    ),
    Row("fs.list", rf"{_SHOW}files(?: in {_THE}(?:folder |directory |(?=\S*/))(?P<path>{_NAME}/?))?"),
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
    """Also None if several apps have the tool, since the intent does not say whose data it means."""
    apps = [intent.app]
    if not intent.app and name.startswith(_ANY_APP):
        apps.append(CANARY_APP)
    for app in apps:
        try:
            tool = await tool_resolve(intent.caller, name, app=app)
        except HarnessError:
            continue
        return tool if may_be_guessed(tool) and tool.enabled else None
    return None
