"""Two servers share one PostgreSQL, while clients direct the same runs through both."""

import random
from concurrent.futures import ThreadPoolExecutor

from tests.support.daemon import eventually
from tests.support.model_server import call, calls, say
from tests.support.needs import only_scaled_out

pytestmark = only_scaled_out


def test_starts_steers_cancels_and_deletes_at_once_leave_no_deadlock_and_no_stuck_run(new_daemon, model):
    first = new_daemon().start()
    both = (first, first.twin().start())

    def client(number):
        choose = random.Random(number)
        conversation = f"c{number % 3}"

        def send(method, path, **body):
            response = choose.choice(both).http.request(method, path, json=body or None)
            assert response.status_code in (200, 202, 404, 409), response.text
            return response.json()

        children = [call("spawn_agent", prompt=model.script(call("todos"), say("Done.")).prompt) for _ in range(2)]
        script = model.script(calls(*children), say("Done."), say("Steered."))
        run_id = send("POST", "/v1/runs", prompt=script.prompt, conversation_id=conversation).get("run_id")
        send("POST", f"/v1/runs/{run_id}/steer", prompt="Hurry.")
        send("GET", f"/v1/runs/{run_id}/status?wait_seconds={choose.choice([0, 1, 20])}")
        for (some_run,) in first.sql("SELECT id FROM runs_run WHERE ended_at IS NULL ORDER BY random() LIMIT 1"):
            send("POST", f"/v1/runs/{some_run}/cancel")
        send("DELETE", f"/v1/conversations/{conversation}")

    with ThreadPoolExecutor(6) as pool:
        list(pool.map(client, range(30)))

    eventually(lambda: not first.sql("SELECT id FROM runs_run WHERE ended_at IS NULL"))
    assert not first.sql("SELECT id, error FROM runs_run WHERE status = 'failed'")
    first.stop_all()  # A connection reports its counts when it ends.
    assert first.sql("SELECT deadlocks FROM pg_stat_database WHERE datname = current_database()") == [(0,)]
    assert not any("Traceback" in each.log for each in both)
