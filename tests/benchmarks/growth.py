"""What must not cost more as the data, the history or the number of runs grows."""

import asyncio
import statistics
import time
from contextlib import ExitStack
from datetime import datetime
from functools import partial
from itertools import pairwise

from tests.benchmarks import rig
from tests.benchmarks.rig import Row
from tests.benchmarks.seed import ADMIN_PAGES, COMMON_WORD, RUN, seed_home
from tests.benchmarks.throughput import PROMPT, harness_run

ROUNDS = 7
LISTS = ("runs", "runs?status=failed", f"runs?conversation_id={RUN}", "conversations", "jobs", "approvals")
SEARCHES = (COMMON_WORD, "ticket4321", "absent", f"{COMMON_WORD} ticket4321", "last-row", "row-last")
GROUPS = {
    "lists": [f"/v1/{path}" for path in LISTS],
    "searches": [f"/v1/conversations/search?q={words}" for words in SEARCHES],
    "reads of one run": [f"/v1/runs/{RUN}{view}" for view in ("", "/status", "/summary")],
    "admin pages": [f"/admin/{page}" for page in ADMIN_PAGES],
}


def get_ms(daemon, path):
    started = time.perf_counter()
    daemon.http.get(path).raise_for_status()
    return (time.perf_counter() - started) * 1000


async def growth():
    with ExitStack() as stack:
        daemons = [stack.enter_context(rig.harness(prepare=partial(seed_home, runs=runs))) for runs in (10**4, 10**5)]
        for daemon in daemons:
            daemon.http.get(daemon.harness("login").stdout.strip())
        for group, paths in GROUPS.items():
            found = {}
            for path in paths:
                rounds = [[get_ms(daemon, path) for daemon in daemons] for _ in range(ROUNDS)]
                small, large = map(statistics.median, zip(*rounds, strict=True))
                found[large / small, path] = f"{large:.1f} ms", f"With 10,000: {small:.1f} ms"
            # Each that misses the target, or else the one that comes nearest to missing it.
            for ratio, path in [each for each in found if each[0] > 2] or [max(found)]:
                yield Row(f"100,000 runs, worst of {len(paths)} {group}: `{path}`", *found[ratio, path], ratio, 2, True)


async def history():
    """One conversation, to which each run adds ten messages."""
    with rig.scripted_model() as model, rig.harness(model) as daemon:
        steps = []
        for _ in range(205):
            events = daemon.events(daemon.start_run(PROMPT, conversation_id="long"))
            assert events[-1]["payload"]["stop_reason"] == "finished"
            assert not any(event["type"].startswith("auto_compact") for event in events)
            starts = [datetime.fromisoformat(e["timestamp"]) for e in events if e["type"] == "run.step.started"]
            steps.append([(after - before).total_seconds() * 1000 for before, after in pairwise(starts)])
    short, long = (statistics.median(ms for run in steps[at - 5 : at + 5] for ms in run) for at in (20, 200))
    yield Row("One step at 2,000 messages", f"{long:.1f} ms", f"At 200: {short:.1f} ms", long / short, 10, True)


async def memory():
    with rig.scripted_model() as model, rig.harness(model) as daemon:

        async def megabytes_after(runs):
            left = iter(range(runs))

            async def work():
                connection = await rig.Connection.to(daemon)
                for _ in left:
                    await harness_run(connection)
                connection.transport.close()

            await asyncio.gather(*(work() for _ in range(16)))
            return rig.megabytes(daemon)

        early, late = await megabytes_after(1_000), await megabytes_after(9_000)
    yield Row("Memory after 10,000 runs", f"{late:.0f} MB", f"After 1,000: {early:.0f} MB", late / early, 1.1, True)
