"""`kill -9` at random moments. `TEST_KILLS` says how often, in rounds of 25."""

import os
import random
import time

import pytest

from tests.faults.team import SETTINGS, busy_team
from tests.support import servers
from tests.support.daemon import eventually
from tests.support.needs import only_scaled_out

KILLS = int(os.environ.get("TEST_KILLS", 4 if servers.IS_SCALED_OUT else 2))
ROUNDS = [(seed, min(KILLS - done, 25)) for seed, done in enumerate(range(0, KILLS, 25))]


def wait_for_work(daemon, events):
    """A lone daemon would mostly be killed before it had taken its work up again."""
    count = "SELECT COUNT(*) FROM runs_event"
    [(before,)] = daemon.sql(count)
    eventually(lambda: daemon.sql(count)[0][0] >= before + events, 90)


def survive(first, model, seed, kills):
    fronts, starts = [first.start()], {first: first.start}
    if "REDIS_URL" in first.env:
        fronts.append(second := first.twin().start())
        worker = first.twin().work()
        starts |= {second: second.start, worker: worker.work}
    chance = random.Random(seed)
    with busy_team(fronts, model, seed) as team:
        for _ in range(kills):
            if len(starts) == 1:
                wait_for_work(first, chance.randint(5, 80))
            time.sleep(chance.uniform(0, 1.5 if len(starts) > 1 else 0.2))
            victim = chance.choice(list(starts))
            victim.kill()
            starts[victim]()
    for process in starts:
        assert "Traceback" not in process.log, process.log.partition("Traceback")[2][:5000]
    print(f"\n{kills} kills: {team}")


@pytest.mark.timeout(900)
@pytest.mark.parametrize(("seed", "kills"), ROUNDS)
def test_all_that_was_acknowledged_ends_exactly_once(new_daemon, model, mode, seed, kills):
    survive(new_daemon(**SETTINGS, **mode), model, seed, kills)


@only_scaled_out
def test_acknowledged_work_ends_exactly_once_on_postgresql_without_redis(new_daemon, model):
    survive(new_daemon(**SETTINGS, DATABASE_URL=servers.database_create(servers.POSTGRES_URL)), model, 0, 2)
