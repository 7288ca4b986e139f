import json
import secrets

import pytest

from tests.support.history import history_lengthen
from tests.support.model_server import Hold, call, say


@pytest.mark.parametrize("term", ["a-b", "x.py", "it's", "note: x", 'say "hi', "NOT", "(a*"])
def test_search_takes_punctuation_as_text(daemon, term):
    word = f"w{secrets.token_hex(6)}"
    run_id = daemon.run(f"About {term} and {word}.")["run_id"]

    [hit] = daemon.get("/v1/conversations/search", q=f"{term} {word}")["results"]
    assert hit["conversation_id"] == run_id
    assert word in hit["snippet"]


def test_compaction_shortens_what_the_model_gets_and_loses_no_message(daemon, model):
    word = f"w{secrets.token_hex(6)}"
    script = model.script(say(f"The word is {word}."), call("ls"), call("todos"), say("Two."), say("Three."))
    first = daemon.run(script, workspace=daemon.folder())["run_id"]
    assert daemon.post(f"/v1/conversations/{first}/compact")["compacted"] is False
    daemon.run(script, conversation_id=first)
    compacted = daemon.post(f"/v1/conversations/{first}/compact")
    daemon.run(script, conversation_id=first)

    assert compacted["messages_after"] < compacted["messages_before"] == 8
    assert word not in json.dumps(script.requests[-1].messages)
    assert len(daemon.get(f"/v1/conversations/{first}/messages")["messages"]) == 11
    assert daemon.get("/v1/conversations/search", q=word)["results"]


def test_a_fork_has_its_own_history_and_outlasts_the_original(daemon, model):
    folder = daemon.folder()
    script = model.script(say("One."), say("Two."))
    original = daemon.run(script, workspace=folder)["conversation_id"]
    fork = daemon.post(f"/v1/conversations/{original}/fork")
    assert (fork["forked_from"], fork["message_count"]) == (original, 2)
    assert daemon.run("Another way.", conversation_id=fork["conversation_id"])["workspace"] == str(folder)

    assert len(daemon.http.get(f"/v1/conversations/{original}/export").text.splitlines()) == 2
    assert daemon.http.delete(f"/v1/conversations/{original}").is_success
    assert daemon.http.get(f"/v1/runs/{original}/status").status_code == 404
    exported = daemon.http.get(f"/v1/conversations/{fork['conversation_id']}/export").text.splitlines()
    assert [json.loads(line)["content"] for line in exported] == [script.prompt, "One.", "Another way.", "Two."]


def test_a_conversation_with_an_active_run_is_not_deleted(daemon, model):
    hold = Hold()
    run_id = daemon.start_run(model.script(say("Done.", hold=hold)))

    assert daemon.http.delete(f"/v1/conversations/{run_id}").status_code == 409
    hold.release()
    assert daemon.wait(run_id)["status"] == "completed"


def test_lists_page_newest_first(daemon):
    conversation = secrets.token_hex(6)
    run_ids = [daemon.run("Hello.", conversation_id=conversation)["run_id"] for _ in range(3)]
    first = daemon.get("/v1/runs", conversation_id=conversation, limit=2)
    second = daemon.get(f"/v1/conversations/{conversation}/runs", cursor=first["next_cursor"])

    assert [run["run_id"] for run in first["runs"] + second["runs"]] == run_ids[::-1]
    assert second["next_cursor"] is None
    assert daemon.get("/v1/runs", conversation_id=conversation, status="failed", cursor="")["runs"] == []
    assert conversation in [row["id"] for row in daemon.get("/v1/conversations")["conversations"]]


@pytest.mark.parametrize("length", [12, 128])
def test_two_tenants_use_one_conversation_id_and_each_sees_only_its_own(daemon, outsider, length):
    name, word = secrets.token_hex(length // 2), f"w{secrets.token_hex(6)}"
    theirs = outsider.post("/v1/runs", json={"prompt": "Theirs.", "conversation_id": name}).json()
    started = daemon.post("/v1/runs", prompt=f"Mine, {word}.", conversation_id=name)
    first = daemon.wait(started["run_id"])
    second = daemon.wait(daemon.post(f"/v1/runs/{first['run_id']}/continue", prompt="More.")["run_id"])
    runs = daemon.get(f"/v1/conversations/{name}/runs")["runs"]
    messages = daemon.get(f"/v1/conversations/{name}/messages")["messages"]
    fork = daemon.post(f"/v1/conversations/{name}/fork")["conversation_id"]

    assert [run["run_id"] for run in runs] == [second["run_id"], first["run_id"]]
    assert [each["content"] for each in messages if each["role"] == "user"] == [f"Mine, {word}.", "More."]
    assert daemon.get(f"/v1/conversations/{fork}")["forked_from"] == name
    shown = [
        *(theirs, started, first, second, *runs),
        daemon.get(f"/v1/runs/{first['run_id']}"),
        daemon.get(f"/v1/conversations/{name}"),
        daemon.post(f"/v1/runs/{first['run_id']}/compact"),
        daemon.get("/v1/conversations/search", q=word)["results"][-1],
        *(event["payload"] for event in daemon.events(second["run_id"])),
    ]
    assert {each["conversation_id"] for each in shown} == {name}

    assert daemon.http.delete(f"/v1/conversations/{name}").is_success
    assert [run["run_id"] for run in outsider.get(f"/v1/conversations/{name}/runs").json()["runs"]] == [
        theirs["run_id"]
    ]


def test_a_long_conversation_is_deleted_with_all_of_its_rows(daemon):
    run_id = daemon.run("Hello.")["run_id"]
    history_lengthen(daemon, run_id, events=4500, messages=120)

    assert daemon.http.delete(f"/v1/conversations/{run_id}").is_success
    for table, column in [("runs_event", "run_id"), ("conversations_message", "conversation_id")]:
        assert daemon.sql(f"SELECT COUNT(*) FROM {table} WHERE {column} = %s", run_id) == [(0,)]
    assert daemon.sql("SELECT id FROM conversations_conversation WHERE id = %s", run_id) == []


def test_the_id_of_a_conversation_that_is_being_deleted_starts_a_new_one(daemon):
    name = secrets.token_hex(6)
    old = daemon.run("Old.", conversation_id=name)["run_id"]
    daemon.sql("UPDATE conversations_conversation SET delete_at = '2999-01-01 00:00:00' WHERE id = %s", name)

    assert daemon.http.get(f"/v1/conversations/{name}").status_code == 404
    assert daemon.http.post(f"/v1/runs/{old}/continue", json={"prompt": "More."}).status_code == 404
    assert daemon.run("New.", conversation_id=name)["conversation_id"] == name
    assert daemon.get(f"/v1/conversations/{name}/messages")["messages"][0]["content"] == "New."
