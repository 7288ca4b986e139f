"""How long the commands about runs take, from the prompt back to the prompt."""

import statistics
import time
from functools import partial

from tests.benchmarks import rig
from tests.benchmarks.rig import Row
from tests.benchmarks.seed import seed_home

ROUNDS = 7
FLOOR = ("workspace", "list")


def command_ms(daemon, arguments):
    started = time.perf_counter()
    daemon.harness(*arguments, cwd=daemon.workspace)
    return (time.perf_counter() - started) * 1000


async def commands():
    with rig.harness(prepare=partial(seed_home, runs=10**5), HARNESS_PROVIDER="fake") as daemon:
        part = daemon.run("Hello.")["run_id"][-8:]
        for arguments in (("runs",), ("show", part), ("cost",), ("run", "--detach", "Hello.")):
            rounds = [[command_ms(daemon, each) for each in (arguments, FLOOR)] for _ in range(ROUNDS)]
            ours, floor = map(statistics.median, zip(*rounds, strict=True))
            work = f"100,000 runs: `harness {' '.join(arguments[:2]).replace(part, 'RUN')}`"
            yield Row(work, f"{ours:.0f} ms", f"A command that reads one table: {floor:.0f} ms", ours / floor, 2, True)
