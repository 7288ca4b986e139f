"""How long each admin page takes, with 10,000 runs and then 100,000: `python -m tests.benchmarks.admin_pages`."""

import statistics
import tempfile
import time

from tests.benchmarks.seed import COMMON_WORD, LONG_RUN, row_id, seed_home
from tests.support.daemon import Daemon

TARGET_MS = 300
RUN = row_id("run", 1)
PAGES = [
    "",
    *(f"runs/run/{query}" for query in ("", "?status__exact=failed", "?model=gpt-4.1", "?p=2", "add/")),
    *(f"runs/run/?q={word}" for word in (COMMON_WORD, "ticket2", RUN)),
    *(f"runs/run/{run}/{view}/" for run in (RUN, LONG_RUN) for view in ("change", "changes", "history")),
    *(f"conversations/conversation/{query}" for query in ("", f"?q={COMMON_WORD}", f"{LONG_RUN}/change/")),
    *(f"runs/approval/{query}" for query in ("", "?status__exact=denied", "?q=fetch", f"{row_id('appr', 1)}/change/")),
    *(f"runs/auditentry/{query}" for query in ("", "?decision__exact=denied", f"?q={RUN}", "?q=fetch")),
    *(f"recipes/job/{query}" for query in ("", "?status__exact=failed", "?q=nightly", f"{row_id('job', 1)}/change/")),
    *(f"runs/delivery/{query}" for query in ("", "?status__exact=failed")),
    *("runs/grant/", "runs/schedule/", "runs/workspace/", "recipes/recipe/", "mcp_gateway/server/"),
    *("conversations/price/", "harness_site/apikey/"),
]


def _median_ms(client, page):
    times = []
    for _ in range(7):
        started = time.perf_counter()
        client.get(f"/admin/{page}").raise_for_status()
        times.append((time.perf_counter() - started) * 1000)
    return statistics.median(times)


def measure(sizes=(10_000, 100_000)):
    """For each page, its median milliseconds at each size, over HTTP from a real daemon."""
    found = {page: [] for page in PAGES}
    with tempfile.TemporaryDirectory() as folder:
        daemon = Daemon(folder)
        for runs in sizes:
            seed_home(daemon, runs)
            try:
                client = daemon.start().client()
                client.get(daemon.harness("login").stdout.strip())
                for page in PAGES:
                    found[page].append(_median_ms(client, page))
            finally:
                daemon.stop()
    return found


if __name__ == "__main__":
    print(f"| Page | 10,000 runs | 100,000 runs | Under {TARGET_MS} ms |\n|---|--:|--:|---|")
    for page, (small, large) in measure().items():
        print(f"| /admin/{page} | {small:.0f} ms | {large:.0f} ms | {'yes' if large < TARGET_MS else '**no**'} |")
