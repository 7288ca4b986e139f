"""How often tool search finds the right tool among 199, and how fast. Run: python -m tests.benchmarks.tool_search

The data is a sample of MetaTool (Huang et al., 2023). The ranking was tuned on the even queries, so the odd ones are
what is reported. `measure_built_in` checks it on other queries, among Harness's own tools.
"""

import asyncio
import json
import os
import statistics
import time

import django

from runs.embedding import embed
from runs.search import tool_search
from runs.tool import Tier, Tool
from tests.support.needs import shared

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


def tools_of(descriptions):
    return [
        Tool(name=name, description=text, schema={}, parse=dict, handler=None, tier=Tier.SAFE)
        for name, text in descriptions.items()
    ]


async def score(tools, cases):
    await embed("")  # Waits for the model's download.
    started = time.perf_counter()
    await tool_search("first", tools, 5)
    index_seconds = time.perf_counter() - started
    first = among_five = 0
    milliseconds = []
    for query, right in cases:
        started = time.perf_counter()
        found = [tool.name for tool, _ in await tool_search(query, tools, 5)]
        milliseconds.append((time.perf_counter() - started) * 1000)
        first += found[:1] == [right]
        among_five += right in found
    return {
        "queries": len(cases),
        "first": round(first / len(cases), 3),
        "among_five": round(among_five / len(cases), 3),
        "median_ms": round(statistics.median(milliseconds), 1),
        "p95_ms": round(statistics.quantiles(milliseconds, n=20)[-1], 1),
        "index_seconds": round(index_seconds, 2),
    }


def measure(*, tuning=False):
    folder = shared("data/tool-search")
    tools = tools_of(json.loads((folder / "tools.json").read_text()))
    rows = [json.loads(line) for line in (folder / "queries.jsonl").read_bytes().splitlines()]
    return asyncio.run(score(tools, [(row["query"], row["tool"]) for row in rows[0 if tuning else 1 :: 2]]))


def measure_built_in():
    from runs import registry

    return asyncio.run(score(list(registry.built_in().values()), list(BUILT_IN_QUERIES.items())))


if __name__ == "__main__":
    os.environ["DJANGO_SETTINGS_MODULE"] = "tests.support.settings"
    django.setup()
    print(
        json.dumps({"held_out": measure(), "tuned_on": measure(tuning=True), "built_in": measure_built_in()}, indent=2)
    )
