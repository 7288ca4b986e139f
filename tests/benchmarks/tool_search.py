"""How often tool search finds the right tool among 199, and how fast.

The data is a sample of MetaTool (Huang et al., 2023). The ranking was tuned on the even queries, so the odd ones are
what counts. It is checked on other queries, among Harness's own tools.
"""

import json
import os
import time
from pathlib import Path

import django

from runs.toolkit import registry
from runs.toolkit.embedding import embed
from runs.toolkit.search import tool_search
from tests.benchmarks.rig import Row, p95
from tests.support.needs import shared
from tests.support.tools import tools_of

BUILT_IN_QUERIES = {
    "where is my API token kept": "vault.read",
    "keep this password somewhere safe": "vault.write",
    "which credentials do we have": "vault.list",
    "erase a leaked credential": "vault.delete",
    "look up customers in the database": "sql.query",
    "add a record to a table": "sql.execute",
    "give me the data as a spreadsheet": "sql.export",
    "numeric representation of a sentence": "ane.embed",
    "which notes resemble this one": "vector.query",
    "pop up a message on my desktop": "notify.send",
    "what did I just copy": "clipboard.read",
    "make this ready to paste": "clipboard.write",
    "snap a picture of my monitor": "perception.screenshot",
    "which application is in front": "perception.observe",
    "post JSON to a REST endpoint": "network.connect",
    "who last changed this line": "git_blame_context",
    "when was this function introduced": "git_log_search",
    "show uncommitted changes": "git_diff",
    "delegate part of the job to another agent": "spawn_agent",
    "do this every morning at nine": "cron_create",
    "what is scheduled": "cron_list",
    "stop the nightly job from recurring": "cron_delete",
    "how many tokens do I have left": "context_status",
    "what did we discuss about the outage before": "search_conversations",
    "execute a saved workflow": "run_recipe",
    "find every use of a function in the code": "grep",
    "locate files by name pattern": "glob",
    "replace a string in a source file": "edit",
    "read the documentation at this web address": "fetch",
    "kill the dev server I started": "job_kill",
    "check with the person before going on": "AskUserQuestion",
    "track my checklist": "todos",
    "abort the agent": "cancel_run",
    "revert what the agent changed": "undo_run",
    "kick off a coding task in the background": "start_run",
    "branch off this chat": "fork_conversation",
}


async def score(tools, cases):
    """The share of queries whose tool comes first, the share among five, and the p95 in milliseconds."""
    await embed("")  # Waits for the model's download.
    await tool_search("first", tools, 5)
    first = among_five = 0
    milliseconds = []
    for query, right in cases:
        started = time.perf_counter()
        found = [tool.name for tool, _ in await tool_search(query, tools, 5)]
        milliseconds.append((time.perf_counter() - started) * 1000)
        first += found[:1] == [right]
        among_five += right in found
    return first / len(cases), among_five / len(cases), p95(milliseconds)


async def finding():
    os.environ["DJANGO_SETTINGS_MODULE"] = "tests.support.settings"
    django.setup()
    own = list(registry.built_in().values())
    first, among_five, _ = await score(own, BUILT_IN_QUERIES.items())
    work = f"The right tool among Harness's own {len(own)}, {len(BUILT_IN_QUERIES)} queries: first / among five"
    yield Row(work, f"{first:.2f} / {among_five:.2f}")

    folder = Path(os.environ.get("BENCH_TOOL_SEARCH") or shared("data/tool-search"))
    tools = tools_of(json.loads((folder / "tools.json").read_text()))
    rows = map(json.loads, (folder / "queries.jsonl").read_bytes().splitlines())
    cases = [(row["query"], row["tool"]) for row in rows]
    first, among_five, _ = await score(tools, cases[::2])
    yield Row(
        "The right tool among 199, on the queries tuned on: first / among five", f"{first:.3f} / {among_five:.3f}"
    )
    first, among_five, ms = await score(tools, cases[1::2])
    yield Row("On the held-out queries, it comes first", "", "", first, 0.6, unit="")
    yield Row("On the held-out queries, it is among five", "", "", among_five, 0.82, unit="")
    yield Row("That search, p95", "", "", ms, 40, True, " ms")
