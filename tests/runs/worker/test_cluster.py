"""Several servers and workers on one database."""

import signal
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.runs.worker.test_resume import assert_log_is_whole
from tests.support.daemon import Daemon, eventually, read_events
from tests.support.model_server import TURN_COST, Hold, call, calls, say
from tests.support.needs import only_scaled_out


@pytest.fixture(scope="module")
def pair(model, tmp_path_factory):
    """Two servers that execute nothing, in front of two workers."""
    one = Daemon(tmp_path_factory.mktemp("cluster"), model, HARNESS_MAX_CONCURRENT_RUNS=4).start(None, "--web-only")
    processes = [one, one.twin().start(None, "--web-only"), one.twin().work(), one.twin().work()]
    yield processes[:2]
    assert [process.stop() for process in processes] == [0] * 4
    for process in processes:
        assert "Traceback" not in process.log, process.log.partition("Traceback")[2][:5000]


def together(count, function):
    with ThreadPoolExecutor(count) as threads:
        return list(threads.map(function, range(count)))


def test_a_worker_says_which_setting_it_lacks(new_daemon):
    done = new_daemon(DATABASE_URL=None, REDIS_URL="redis://127.0.0.1:1").harness("worker", check=False)
    assert (done.returncode, "set DATABASE_URL." in done.stderr) == (1, True)


@only_scaled_out
def test_a_machine_with_another_vault_key_is_refused(pair, new_daemon):
    done = new_daemon(**{name: pair[0].env[name] for name in ("DATABASE_URL", "REDIS_URL")}).harness(
        "worker", check=False
    )
    assert (done.returncode, "same HARNESS_HOME" in done.stderr) == (1, True)


@only_scaled_out
def test_a_run_started_on_one_server_is_streamed_steered_approved_and_cancelled_through_another(pair, model):
    one, other = pair
    folder, hold = one.folder(), Hold()
    script = model.script(call("write", path="a", content="x"), say("Never.", hold=hold))
    run_id = one.start_run(script, workspace=folder, permissions={"approval": "destructive"})
    with other.http.stream("GET", f"/v1/runs/{run_id}/events") as stream:
        approval = other.wait(run_id)["approval"]
        other.post(f"/v1/runs/{run_id}/steer", prompt="Be brief.")
        assert other.client(one.key("approve")).post(f"/v1/approvals/{approval['id']}/approve").is_success
        assert hold.reached.wait(20)
        other.post(f"/v1/runs/{run_id}/cancel")
        events = list(read_events(stream))

    assert_log_is_whole(events)
    assert (events[-1]["type"], script.requests[-1].prompts[-1]) == ("run.cancelled", "Be brief.")
    assert "+x" in other.get(f"/v1/runs/{run_id}/diff")["diff"]


@only_scaled_out
def test_workers_share_the_runs_within_their_slots_and_a_waiting_run_holds_none(pair, model):
    one, _ = pair
    asking = call("AskUserQuestion", questions=[{"question": "On?"}])
    waiting = [one.start_run(model.script(asking)) for _ in range(12)]
    assert {one.wait(run_id)["status"] for run_id in waiting} == {"waiting_for_user"}
    hold = Hold()
    runs = [one.start_run(model.script(say("Done.", hold=hold))) for _ in range(12)]
    running = "SELECT COUNT(*) FROM runs_run WHERE status = 'running' GROUP BY owner"
    eventually(lambda: one.sql(running) == [(4,), (4,)])
    hold.release()

    assert {one.wait(run_id)["output"] for run_id in runs} == {"Done."}
    for run_id in waiting:
        one.post(f"/v1/runs/{run_id}/cancel")
        assert one.wait(run_id)["status"] == "cancelled"


@only_scaled_out
def test_of_requests_that_race_through_two_servers_one_wins(pair, model):
    script = model.script(call("write", path="a", content="x"), say("Done."))
    request = {"workspace": pair[0].folder(), "permissions": {"approval": "all"}, "idempotency_key": "race"}
    [run_id] = set(together(12, lambda number: pair[number % 2].start_run(script, **request)))
    path, key = f"/v1/approvals/{pair[0].wait(run_id)['approval']['id']}", pair[0].key("approve")
    clients = [server.client(key) for server in pair]

    answers = together(12, lambda number: clients[number % 2].post(f"{path}/{'deny' if number % 3 else 'approve'}"))
    assert sorted(answer.status_code for answer in answers) == [200] + [409] * 11


@only_scaled_out
def test_a_conversations_runs_execute_one_at_a_time_while_others_are_added_and_cancelled(pair):
    def start(number):
        run_id = pair[number % 2].start_run("Hello.", conversation_id="crowded")
        assert number % 3 or pair[0].http.post(f"/v1/runs/{run_id}/cancel").status_code in (200, 409)
        return run_id

    runs = sorted(together(24, start))
    assert {pair[0].wait(run_id)["status"] for run_id in runs} <= {"completed", "cancelled"}
    said = pair[0].sql("SELECT run_id FROM conversations_message WHERE conversation_id = 'crowded' ORDER BY id")
    assert said == sorted(said)


@only_scaled_out
def test_a_tree_of_subagents_on_two_workers_charges_each_ancestor_without_deadlock(pair, model):
    def parent_of(children):
        return model.script(calls(*(call("spawn_agent", prompt=child.prompt) for child in children)), say("Done."))

    def leaf():
        return model.script(*[call("glob", pattern=f"{number}") for number in range(5)], say("Done."))

    status = pair[0].run(parent_of(parent_of(leaf() for _ in range(4)) for _ in range(4)))

    assert status["cost_usd"] == pytest.approx((2 + 4 * 2 + 16 * 6) * TURN_COST)
    assert pair[0].sql("SELECT deadlocks FROM pg_stat_database WHERE datname = current_database()") == [(0,)]


@only_scaled_out
def test_schedules_fire_once_and_pass_to_another_worker_when_theirs_dies(new_daemon):
    server = new_daemon(HARNESS_LEASE_SECONDS=2).start(None, "--web-only")
    first = server.twin().work()
    schedule = server.post("/v1/schedules", cron="0 0 1 1 *", prompt="Hello.")["id"]

    def fire(year):
        server.sql("UPDATE runs_schedule SET next_at = %s", f"{year}-01-01")
        eventually(lambda: server.sql("SELECT 1 FROM runs_schedule WHERE next_at > now()"))
        assert server.wait(server.get(f"/v1/schedules/{schedule}")["last_id"])["output"] == "Done."

    fire(2001)
    server.twin().work(), server.twin().work()
    first.stop(signal.SIGKILL)
    fire(2002)
    assert len(server.get("/v1/runs")["runs"]) == 2


def entries(server, run_id):
    return server.sql("SELECT status::text, worker_id FROM procrastinate_jobs WHERE args->>'id' = %s", run_id)


@only_scaled_out
def test_a_run_is_a_procrastinate_job_that_its_worker_holds_until_it_ends(pair, model):
    one, hold = pair[0], Hold()
    run_id = one.start_run(model.script(say("Done.", hold=hold)))
    assert hold.reached.wait(20)
    assert [status for status, _ in entries(one, run_id)] == ["doing"]

    hold.release()
    assert one.wait(run_id)["output"] == "Done."
    eventually(lambda: not entries(one, run_id))


@only_scaled_out
def test_a_run_does_not_start_until_procrastinate_hands_out_its_job(new_daemon):
    server = new_daemon().start(None, "--web-only")
    first, second = server.start_run("Hello."), server.start_run("Hello.")
    schedule = "UPDATE procrastinate_jobs SET scheduled_at = %s WHERE args->>'id' = %s"
    server.sql(schedule, "2999-01-01", first)
    server.twin().work()

    assert server.wait(second)["output"] == "Done."
    assert server.get(f"/v1/runs/{first}")["status"] == "queued"
    server.sql(schedule, "2001-01-01", first)
    assert server.wait(first)["output"] == "Done."


@only_scaled_out
def test_a_dead_workers_run_moves_when_procrastinate_finds_its_heartbeat_too_old(new_daemon, model):
    server, hold = new_daemon(HARNESS_LEASE_SECONDS=3600).start(None, "--web-only"), Hold()
    first = server.twin().work()
    run_id = server.start_run(model.script(say("Done.", hold=hold)))
    assert hold.reached.wait(20)
    [(_, worker_id)] = entries(server, run_id)
    first.kill()
    hold.release()
    server.twin().work()

    server.sql("UPDATE procrastinate_workers SET last_heartbeat = now() - interval '2 h' WHERE id = %s", worker_id)
    assert server.wait(run_id)["output"] == "Done."


@only_scaled_out
def test_the_job_of_a_run_that_was_cancelled_in_the_queue_is_deleted(new_daemon):
    server = new_daemon().start(None, "--web-only")
    run_id = server.start_run("Hello.")
    server.post(f"/v1/runs/{run_id}/cancel")
    assert entries(server, run_id) == [("todo", None)]

    server.twin().work()
    eventually(lambda: not entries(server, run_id))
