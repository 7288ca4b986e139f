"""How often tool search finds the right tool among 199, and how fast. Run: python -m tests.benchmarks.tool_search

The data is a sample of MetaTool (Huang et al., 2023). The ranking was tuned on the even queries, so the odd ones are
what is reported.
"""

import asyncio
import json
import statistics
import time

import tests.support.settings  # noqa: F401 (It moves this process to a temporary home.)
from runs.embedding import embed
from runs.search import tool_search
from runs.tool import Tier, Tool
from tests.support.needs import shared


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


if __name__ == "__main__":
    print(json.dumps(measure(), indent=2))
