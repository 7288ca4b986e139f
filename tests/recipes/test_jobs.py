"""Consent, waiting, cancelling, and what survives a crash."""

import asyncio
import json

import psutil
import pytest

from tests.support import model_server as turns
from tests.support.daemon import eventually
from tests.support.gateway import Gateway, step, unique
from tests.support.hosts import HANDSHAKE, STATELESS, connect_to

pytestmark = pytest.mark.anyio


class Tally:
    """A step that counts how often it runs."""

    def __init__(self, folder):
        self.file = folder / unique()
        self.step = step("harness.bash", command=f"echo ran >> {self.file.name}; echo counted")

    def count(self):
        return len(self.file.read_text().split()) if self.file.exists() else 0


@pytest.fixture
def tally(own):
    return Tally(own.workspace)


async def test_prompt_says_how_to_answer_and_the_job_continues_once_a_person_has(own, wh, tally):
    asked = await wh.call(**tally.step, consent="prompt")
    requires = asked["requires"]
    assert (asked["ok"], asked["status"]) == (False, "requires_consent")
    assert (requires["bundleId"], requires["capability"], requires["tier"]) == ("harness", "bash", "dangerous")
    assert requires["adminUrl"].startswith(own.url)
    assert requires["command"].endswith(f"approve {requires['approvalId']}")
    assert (await wh.cortex("job.wait", id=asked["jobId"], timeoutMs=20))["status"] == "consent_pending"
    assert (await wh.cortex("health"))["jobs"]["pending"] == 1
    assert own.http.post(f"/v1/approvals/{asked['jobId']}/approve").status_code == 403
    assert tally.count() == 0
    wh.answer(asked["jobId"])
    ended = await wh.cortex("job.wait", id=asked["jobId"])
    assert (ended["status"], ended["result"].strip(), tally.count()) == ("completed", "counted", 1)


async def test_auto_waits_for_the_answer_and_reports_a_denial(wh, tally):
    waiting = asyncio.create_task(wh.call(**tally.step))
    wh.answer((await wh.asked())["id"], "deny", reason="Not today.")
    error = (await waiting)["error"]
    assert (error["code"], "Not today." in error["reason"], tally.count()) == ("consent_denied", True, 0)


async def test_indirect_calls_need_consent_too(own, wh, tally):
    name = await wh.add(tally.step)
    relayed = step("mcp.call", server="harness", tool="bash", args=tally.step["args"])
    for route in (tally.step, relayed, {"steps": [tally.step]}, {"recipe": name}):
        assert (await wh.call(**route, consent="deny"))["error"]["code"] == "consent_denied"
        assert not wh.pending()
        job = await wh.call(**route, sync=False)
        wh.answer((await wh.asked())["id"], "deny")
        assert (await wh.cortex("job.wait", id=job["jobId"]))["error"]["code"] == "consent_denied"
    assert tally.count() == 0


@pytest.mark.parametrize("era", [HANDSHAKE, STATELESS])
@pytest.mark.parametrize("action", ["accept", "decline"])
async def test_a_hosts_dialog_answers_for_a_key_that_may_approve(own, wh, tally, era, action):
    from mcp.types import ElicitResult

    async def dialog(context, params):
        assert "echo counted" in params.message
        return ElicitResult(action=action, content={"allow": True} if action == "accept" else None)

    options = {"official": True, "era": era, "key": own.approver_key, "elicitation_callback": dialog}
    async with connect_to(own, "/mcp/gateway", **options) as client:
        gateway = Gateway(client, wh.approver)
        answer = await gateway.call(steps=[tally.step, tally.step])
        if action == "decline":
            assert answer["status"] == "requires_consent"
            await gateway.cortex("job.cancel", id=answer["jobId"])
    assert (answer["ok"], tally.count()) == ((True, 2) if action == "accept" else (False, 0))


async def test_a_call_that_takes_longer_than_the_wait_limit_continues_as_a_job(own, wh, model):
    hold = turns.Hold()
    run_id = own.start_run(model.script(turns.say("At last.", hold=hold)))
    async with connect_to(own, "gateway bridge", variables={"HARNESS_MAX_WAIT_SECONDS": "0.1"}) as host:
        impatient = Gateway(host, wh.approver)
        slow = await impatient.call(**step("wait_for_run", run_id=run_id))
        assert (slow["ok"], slow["status"]) == (False, "pending")
        assert (await impatient.cortex("job.wait", id=slow["jobId"]))["status"] == "pending"
        unanswered = await impatient.call(**step("bash", command="echo yes"))
        latest = unanswered
        while latest["status"] == "pending":  # On a busy machine, asking takes longer than the limit.
            latest = await impatient.cortex("job.wait", id=unanswered["jobId"])
        assert "requires" in latest
    hold.release()
    wh.answer(unanswered["jobId"])
    assert (await wh.cortex("job.wait", id=slow["jobId"]))["result"]["output"] == "At last."
    assert (await wh.cortex("job.wait", id=unanswered["jobId"]))["result"].strip() == "yes"


async def test_cancelling_stops_the_step_and_those_after_it(own, wh, tally):
    folder = own.folder()
    endless = step("bash", command=f"echo $$$$ > {folder}/new; mv {folder}/new {folder}/pid; exec sleep 300")
    job = await wh.call(steps=[endless, tally.step], consent="prompt")
    wh.answer(job["jobId"], remember="run")
    eventually((folder / "pid").exists)

    cancelled = await wh.cortex("job.cancel", id=job["jobId"])

    assert (cancelled["status"], cancelled["error"]["code"]) == ("failed", "cancelled")
    assert "may have had some effect" in cancelled["error"]["message"]
    eventually(lambda: not psutil.pid_exists(int((folder / "pid").read_text())))
    assert tally.count() == 0


async def test_a_job_that_has_ended_cannot_be_cancelled(wh):
    job_id = (await wh.call(**step("sql.query", sql="SELECT 1"), sync=False))["jobId"]
    await wh.cortex("job.wait", id=job_id)

    assert (await wh.cortex("job.cancel", id=job_id))["error"]["code"] == "job_not_active"


async def test_a_host_that_cancels_its_call_withdraws_the_question(own, wh, tally):
    request = await wh.host.begin("tools/call", {"name": "wh_call", "arguments": tally.step})
    job_id = (await wh.asked())["asked_by"]
    await wh.host.cancel(request)
    assert (await wh.cortex("job.wait", id=job_id))["error"]["code"] == "cancelled"
    assert not wh.pending()


async def test_an_idempotency_key_does_the_work_once(own, wh, tally):
    key = unique()
    first = await wh.approving(wh.call(**tally.step, idempotencyKey=key))
    assert await wh.call(**tally.step, idempotencyKey=key) == first
    assert tally.count() == 1


async def test_an_idempotency_key_is_refused_for_a_different_call(wh):
    key = unique()
    await wh.call(**step("sql.query", sql="SELECT 1"), idempotencyKey=key)

    answer = await wh.call(**step("sql.query", sql="SELECT 2"), idempotencyKey=key)

    assert answer["error"]["code"] == "idempotency_key_reused"


async def test_more_jobs_can_wait_for_a_person_than_there_are_slots(wh, tally):
    waiting = [(await wh.call(**tally.step, consent="prompt"))["jobId"] for _ in range(65)]
    quick = await wh.call(**step("sql.query", sql="SELECT 1"), sync=False)
    assert quick == {"ok": True, "jobId": quick["jobId"], "status": "pending"}
    assert (await wh.cortex("job.wait", id=quick["jobId"], timeoutMs=30_000))["status"] == "completed"
    for job_id in waiting:
        await wh.cortex("job.cancel", id=job_id)


async def test_a_vault_value_is_in_no_file_and_reaches_no_other_key_or_run(own, wh, model):
    secret = unique("s3cr3t")
    reading = step("vault.read", "secret", key="api")
    await wh.approving(wh.call(**step("vault.write", key="api", value=secret)))
    job = await wh.call(steps=[reading, step("bash", command="echo ${secret|shell}; exit 1")], sync=False)
    ended = await wh.approving(wh.cortex("job.wait", id=job["jobId"]))
    assert (ended["results"], "[vault value]" in ended["error"]["body"]) == ({"secret": secret}, True)
    assert secret not in json.dumps(ended["error"])

    others = wh.approver.get(f"/v1/jobs/{job['jobId']}")
    assert (others.json()["status"], secret in others.text) == ("failed", False)
    prompt = {"prompt": "Use ${secret}."}
    for telling in (step("start_run", **prompt), step("mcp.call", server="harness", tool="start_run", args=prompt)):
        assert (await wh.call(steps=[reading, telling]))["error"]["code"] == "vault_value_refused"
    tries = [turns.call("run_recipe", name=await wh.add(reading)), turns.call("run_recipe", job_id=job["jobId"])]
    by_recipe, by_job = own.outputs(own.run(model.script(*tries, turns.say("Done.")))["run_id"])
    assert "cannot read a vault" in by_recipe
    assert "was not started by run_recipe" in by_job
    assert secret.encode() not in own.log_file.read_bytes() + own.stored()


async def test_a_run_can_list_the_recipes(own, wh, model):
    name = await wh.add(step("canary.shell.run", command="echo ${word|shell}"), description="Says a word.")

    [listed] = own.outputs(own.start_run(model.script(turns.call("run_recipe"), turns.say("Done."))))

    assert f"{name}(word) Says a word." in listed


async def test_a_run_waits_for_its_recipes_approval_and_gets_the_result(own, wh, model):
    name = await wh.add(step("canary.shell.run", command="echo ${word|shell}"))
    status = own.run(model.script(turns.call("run_recipe", name=name, params={"word": "hello"}), turns.say("Done.")))
    assert status["status"] == "waiting_for_approval"

    wh.answer(status["run_id"])

    assert "hello" in own.outputs(status["run_id"])[0]


async def test_cancelling_a_run_cancels_the_job_that_it_waits_for(own, wh, model):
    name = await wh.add(step("canary.shell.run", command="true"))
    status = own.run(model.script(turns.call("run_recipe", name=name)))
    own.wait_for_event(status["run_id"], "tool.approval_required")

    own.post(f"/v1/runs/{status['run_id']}/cancel")

    assert (await wh.cortex("job.wait", id=status["approval"]["asked_by"]))["error"]["code"] == "cancelled"


async def test_a_run_is_told_that_its_recipe_was_denied(own, wh, model):
    script = model.script(turns.call("run_recipe", name=await wh.add(step("vault.delete", key="a"))), turns.say("Oh."))
    run_id = own.run(script)["run_id"]
    own.wait_for_event(run_id, "tool.approval_required")
    wh.answer(run_id, "deny", reason="Keep it.")
    assert "Keep it." in own.outputs(run_id)[0]
    assert (len(own.events(run_id, "tool.approval_denied")), own.events(run_id, "tool.approval_granted")) == (1, [])


async def test_run_recipe_returns_a_job_id_at_the_hosts_time_limit(own, wh):
    name = await wh.add(step("canary.shell.run", command="echo hello"))
    async with connect_to(own, "catalog", variables={"HARNESS_MAX_WAIT_SECONDS": "0.3"}) as host:
        said = await host.call("run_recipe", name=name)
        job_id = said.split()[-1].rstrip(".")
        wh.answer((await wh.asked())["id"])
        await wh.cortex("job.wait", id=job_id)
        assert "hello" in await host.call("run_recipe", job_id=job_id)


async def test_after_a_crash_a_job_continues_and_repeats_nothing(new_daemon, model):
    daemon = new_daemon(HARNESS_LEASE_SECONDS=1).start()
    key, hold = daemon.key("approve"), turns.Hold()
    run_id = daemon.start_run(model.script(turns.say("At last.", hold=hold)))
    log = daemon.workspace / "log"

    def note(word, then="true"):
        return step("bash", command=f"echo {word} >> log; {then}")

    async with connect_to(daemon, "/mcp/gateway") as host:
        wh = Gateway(host, daemon.client(key))
        steps = [
            note("first", "echo second") | {"resultKey": "word"},
            step("bash", command="echo ${word|shell} >> log"),
        ]
        asking = (await wh.call(steps=steps, consent="prompt"))["jobId"]
        wh.answer(asking)
        await wh.asked()
        changing = (await wh.call(**note("begun", "sleep 300"), consent="prompt"))["jobId"]
        wh.answer(changing)
        reading = (await wh.call(**step("wait_for_run", run_id=run_id), sync=False))["jobId"]
        eventually(lambda: "begun" in log.read_text())
    daemon.kill()
    hold.release()
    async with connect_to(daemon.start(), "/mcp/gateway") as host:
        wh = Gateway(host, daemon.client(key))
        wh.answer(asking)
        assert (await wh.cortex("job.wait", id=asking))["status"] == "completed"
        assert (await wh.cortex("job.wait", id=changing))["error"]["code"] == "outcome_unknown"
        assert (await wh.cortex("job.wait", id=reading))["result"]["output"] == "At last."
    assert log.read_text().split() == ["first", "begun", "second"]


def test_a_run_that_is_cancelled_while_the_daemon_is_stopped_cancels_its_job(new_daemon, model):
    daemon = new_daemon().start()
    daemon.post("/v1/recipes", name="asks", steps=[step("canary.shell.run", command="true")])
    status = daemon.run(model.script(turns.call("run_recipe", name="asks")))
    daemon.stop()

    daemon.harness("cancel", status["run_id"])
    daemon.start()

    job_url = f"/v1/jobs/{status['approval']['asked_by']}"
    assert eventually(lambda: daemon.get(job_url).get("error"))["code"] == "cancelled"


def test_a_cancel_stops_the_job_of_a_run_whose_worker_is_dead(new_daemon, model):
    daemon = new_daemon().start()
    daemon.post("/v1/recipes", name="asks", steps=[step("canary.shell.run", command="true")])
    status = daemon.run(model.script(turns.call("run_recipe", name="asks")))
    daemon.stop()
    daemon.sql("UPDATE runs_run SET due_at = NULL")  # So that only the job is resumed.
    daemon.sql("UPDATE recipes_job SET status = 'pending'")
    daemon.start()
    eventually(lambda: daemon.sql("SELECT 1 FROM recipes_job WHERE status = 'consent_pending'"))

    daemon.post(f"/v1/runs/{status['run_id']}/cancel")

    job_url = f"/v1/jobs/{status['approval']['asked_by']}"
    assert eventually(lambda: daemon.get(job_url).get("error"))["code"] == "cancelled"
