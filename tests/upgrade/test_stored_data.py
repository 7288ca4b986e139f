"""All that release 1.0.0 stored opens whole with today's code. Every new migration must pass this."""

from tests.support.daemon import eventually
from tests.support.gateway import canary_use
from tests.support.model_server import call, say
from tests.support.trees import sh
from tests.upgrade.conftest import FILES, SECRET, empty_database

# A waiting run notes the restart, and a command names the installation that printed it.
MAY_DIFFER = {"updated_at", "command"}


def differences(old, new, where=""):
    """Where an old answer is not part of the new one. New fields are allowed."""
    if isinstance(old, dict) and isinstance(new, dict):
        for name in old.keys() - MAY_DIFFER:
            yield from differences(old[name], new.get(name, "(missing)"), f"{where}.{name}")
    elif isinstance(old, list) and isinstance(new, list) and len(old) == len(new):
        for index, pair in enumerate(zip(old, new, strict=True)):
            yield from differences(*pair, f"{where}[{index}]")
    elif old != new:
        yield where, old, new


def texts_in(folder):
    return {file.name: file.read_text() for file in folder.iterdir() if file.is_file()}


def test_every_route_answers_what_it_did_before(upgraded):
    assert all(upgraded.before[f"/v1/{name}"][name] for name in ("runs", "approvals", "grants", "schedules", "jobs"))
    assert list(differences(upgraded.before, upgraded.after)) == []


def test_events_replay_and_messages_are_found(upgraded):
    assert upgraded.events(upgraded.made.changed) == upgraded.events_before
    assert len(upgraded.get("/v1/conversations/search", q="zanzibar")["results"]) == 3


def test_keys_keep_their_scopes_and_tenants(upgraded):
    other = upgraded.client(upgraded.made.other_key)

    assert other.get("/v1/runs").json()["runs"] == []
    assert other.post("/v1/runs", json={"prompt": "Hello."}).status_code == 403


def test_a_superusers_schedule_pauses_once_they_are_inactive(upgraded):
    upgraded.sql("UPDATE auth_user SET is_active = false WHERE username = 'leaver'")
    upgraded.sql("UPDATE runs_schedule SET next_at = '2020-01-01 00:00:00' WHERE id = %s", upgraded.made.schedule)

    note = eventually(lambda: upgraded.get(f"/v1/schedules/{upgraded.made.schedule}")["note"])
    assert note.startswith("Paused. leaver")


def test_a_deleted_superusers_schedule_is_paused(upgraded):
    assert not upgraded.orphan["enabled"]
    assert "was not found" in upgraded.orphan["note"]


def test_the_vault_and_an_apps_data_open(upgraded):
    assert canary_use(upgraded.http, "vault.read", key="word") == SECRET
    assert canary_use(upgraded.http, "sql.query", sql="SELECT text FROM notes") == [{"text": "kept"}]


def test_a_diff_is_undone(upgraded):
    undone = upgraded.post(f"/v1/runs/{upgraded.made.changed}/undo")

    assert sorted(undone["restored"]) == sorted([*FILES, "new.bin"])
    assert texts_in(upgraded.made.folder) == FILES


def test_a_waiting_question_is_answered(upgraded):
    upgraded.post(f"/v1/runs/{upgraded.made.asking}/input", answers={"Which?": "That."})

    assert upgraded.wait(upgraded.made.asking)["output"] == "Answered."


def test_a_waiting_approval_is_given(upgraded):
    upgraded.post(f"/v1/runs/{upgraded.made.guarded}/approve")

    assert upgraded.wait(upgraded.made.guarded)["output"] == "Written."
    assert texts_in(upgraded.made.guarded_folder) == {"allowed.txt": "yes"}


def test_a_worktree_is_continued_on_its_branch(upgraded, model):
    made, script = upgraded.made, model.script(call("bash", command="cat edited.txt > later.txt"), say("Done."))
    status = upgraded.wait(upgraded.post(f"/v1/runs/{made.worktree}/continue", prompt=script.prompt)["run_id"])

    assert (status["status"], status["branch"]) == ("completed", f"harness/{made.worktree}")
    assert sh(made.repository, f"git show {status['branch']}:later.txt") == "one\n2"


def test_a_live_worktree_run_delivers_the_branch_that_it_began(upgraded):
    upgraded.post(f"/v1/runs/{(run_id := upgraded.made.live_worktree)}/input", answers={"More?": "No."})

    assert upgraded.wait(run_id)["branch"] == f"harness/{run_id}"
    assert sh(upgraded.made.repository, f"git diff --name-only HEAD harness/{run_id}") == "live"


def test_a_fork_is_continued_with_its_history(upgraded, model):
    script = model.script(say("Done."))

    assert upgraded.run(script, conversation_id=upgraded.made.fork)["status"] == "completed"
    assert "zanzibar" in repr(script.requests[0].messages)


def test_a_job_still_cancels_the_run_that_it_started(upgraded):
    upgraded.post(f"/v1/jobs/{upgraded.made.job}/cancel")

    assert upgraded.wait(upgraded.made.jobs_run)["status"] == "cancelled"


def test_a_backup_is_restored(upgraded, new_daemon):
    restored = new_daemon(**empty_database())
    restored.harness("restore", upgraded.root / "backup.zip")
    restored.start().http.headers["Authorization"] = f"Bearer {upgraded.made.owner_key}"

    assert restored.events(upgraded.made.changed) == upgraded.events_before
    for route in (f"/v1/runs/{upgraded.made.changed}/diff", "/v1/recipes/kept", "/v1/grants"):
        assert list(differences(upgraded.before[route], restored.get(route))) == []
    assert canary_use(restored.http, "vault.read", key="word") == SECRET
