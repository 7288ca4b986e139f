import json
import secrets

import pytest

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


def test_a_fork_goes_its_own_way_and_outlives_the_original(daemon, model):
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
