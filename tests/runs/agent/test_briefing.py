"""What the model is told of its workspace, at the start and later."""

import pytest

from tests.support.model_server import call, calls, say
from tests.support.trees import sh


def project(daemon, files):
    folder = daemon.folder()
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    sh(folder, "git init -qb trunk; git add .; git commit -qm start --allow-empty")
    return folder


def first_request(daemon, model, folder, **request):
    script = model.script(say("Done."))
    status = daemon.run(script, workspace=folder, **request)
    return script.requests[0], status


def test_the_first_request_in_an_empty_repository_is_within_8000_bytes(daemon, model):
    request, _ = first_request(daemon, model, project(daemon, {}))

    assert int(request.headers["Content-Length"]) <= 8000
    assert "servers too, end with your last message" in request.system


def test_the_first_request_has_the_branch_the_dirty_files_a_map_and_the_check(daemon, model):
    files = {"setup.py": "", "src/shop/cart.py": "", ".harness.toml": 'check = "make test"', ".gitignore": "out"}
    folder = project(daemon, files)
    sh(folder, "echo 1 > setup.py; touch new.txt out")
    system = first_request(daemon, model, folder)[0].system

    assert "trunk, with uncommitted changes:\n M setup.py\n?? new.txt\n" in system
    assert "./: src/shop/ (1), setup.py, .gitignore, .harness.toml\nsrc/shop/: cart.py" in system
    assert "only if it passes: make test" in system


def test_a_later_conversation_gets_a_map_with_the_files_added_since(daemon, model):
    first_request(daemon, model, folder := project(daemon, {"setup.py": ""}))
    sh(folder, "touch added.py && git add added.py")

    assert "./: added.py, setup.py" in first_request(daemon, model, folder)[0].system


def test_the_map_and_the_dirty_files_of_a_large_project_are_bounded(daemon, model):
    folder = project(daemon, {"Makefile": ""} | {f"package{n}/module{m}.py": "" for n in range(70) for m in range(9)})
    sh(folder, "rm */module1.py")
    system = first_request(daemon, model, folder)[0].system

    assert "Makefile" in system
    assert "and 50 more" in system
    assert len(system) < 4500


def test_instructions_come_from_the_user_and_then_from_the_top_down_each_once(daemon, model, request):
    (users := daemon.user_home / ".claude/CLAUDE.md").parent.mkdir(exist_ok=True)
    users.write_text("RULE 1")
    request.addfinalizer(users.unlink)
    files = {
        "AGENTS.md": "RULE 2",
        "CLAUDE.md": "RULE 3. See @AGENTS.md, @docs/style.md. Ask @someone. Not `@docs/other.md`.",
        "docs/style.md": "\ufeffRULE 4\r\n@../CLAUDE.md",
        "docs/other.md": "RULE 0",
        "packages/web/AGENTS.md": "RULE 0",
        "packages/api/Claude.md": "RULE 5",
        "packages/api/.claude/CLAUDE.md": "RULE 6",
    }
    system = first_request(daemon, model, project(daemon, files) / "packages/api")[0].system

    assert [each[0] for each in system.split("RULE ")[1:]] == list("123456")


@pytest.mark.parametrize(
    "work", [call("read", path="tests/unit/a.py"), call("bash", command="cd tests && true"), call("ls", path="tests")]
)
def test_nested_instructions_arrive_once_when_the_model_works_there(daemon, model, work):
    files = {"tests/AGENTS.md": "NESTED", "tests/unit/a.py": "", "a.py": "", "node_modules/a/AGENTS.md": "FOREIGN"}
    elsewhere = calls(call("read", path="a.py"), call("ls", path="node_modules/a"))
    script = model.script(elsewhere, work, work, say("Done."))
    daemon.run(script, workspace=project(daemon, files))

    assert [(each.system + each.text).count("NESTED") for each in script.requests] == [0, 0, 1, 1]
    assert "FOREIGN" not in script.requests[-1].text


def test_a_later_run_starts_the_same_and_is_told_what_has_changed(daemon, model):
    folder = project(daemon, {"AGENTS.md": "Use tabs."})
    first, status = first_request(daemon, model, folder)
    second, _ = first_request(daemon, model, folder, conversation_id=status["run_id"])
    sh(folder, "git switch -qc other; echo Use spaces. > AGENTS.md")
    third, fourth = (first_request(daemon, model, folder, conversation_id=status["run_id"])[0] for _ in range(2))

    assert (first.system, first.body["tools"]) == (fourth.system, fourth.body["tools"])
    assert len(second.prompts) == 2
    assert fourth.messages[: len(third.messages)] == third.messages
    assert (fourth.text.count("Git branch: other"), fourth.text.count("Use spaces.")) == (1, 1)


def test_a_run_in_another_workspace_is_told_of_that_one(daemon, model):
    _, status = first_request(daemon, model, project(daemon, {"AGENTS.md": "Use tabs."}))
    later, _ = first_request(daemon, model, project(daemon, {"other.py": ""}), conversation_id=status["run_id"])

    assert "# Files\n./: other.py" in later.text
    assert "# Instructions\nNone." in later.text


def test_changed_instructions_outlast_a_summary(daemon, model):
    _, status = first_request(daemon, model, folder := project(daemon, {"AGENTS.md": "Use tabs."}))
    (folder / "AGENTS.md").write_text("Use spaces.")
    script = model.script(
        *(call("bash", command=f"seq {n}") for n in (900, 901)), call("compact_history"), say("Done.")
    )
    daemon.run(script, conversation_id=status["run_id"])

    assert script.summary_requests
    assert [each.text.count("Use spaces.") for each in script.requests] == [1] * 4


def test_instructions_that_cannot_be_given_are_named_in_the_notices(daemon, model, tmp_path):
    (tmp_path / "private.md").write_text("hunter2")
    files = {
        "AGENTS.md": "Use tabs.".encode("utf-16"),
        "CLAUDE.md": f"@{tmp_path}/private.md @.env\n" + "A long line.\n" * 5000,
        ".agents/skills/ship/SKILL.md": "Ship it.".encode("utf-16"),
    }
    (folder := project(daemon, files)).joinpath(".env").write_text("TOKEN=x8Kq2LmZ7")
    request, status = first_request(daemon, model, folder)

    for name in ("AGENTS.md is UTF-16", "private.md was not given", "CLAUDE.md is too long", "SKILL.md is UTF-16"):
        assert name in " ".join(status["notices"])
    for unwanted in ("\ufffd", "hunter2", "x8Kq2LmZ7"):
        assert unwanted not in request.system


def test_a_skill_is_offered_unless_it_is_for_people_only(daemon, model):
    files = {
        ".claude/skills/a/SKILL.md": "\n\n---\nname: lint\ndescription: Tidy up\n---\nText",
        ".claude/skills/b/SKILL.md": "---\nname: deploy\ndescription: a: b\ndisable-model-invocation: true\n---",
        "api/a.py": "",
    }
    script = model.script(call("skill", name="deploy"), say("Done."))
    status = daemon.run(script, workspace=project(daemon, files) / "api")

    assert script.requests[0].system.endswith("first:\n- lint: Tidy up")
    assert "skill" in script.requests[0].tools
    assert "No skill is named" in daemon.outputs(status["run_id"])[0]


def test_the_owners_personal_skills_are_not_given_to_another_tenant(daemon, model, outsider, request):
    (skill := daemon.user_home / ".agents/skills/private/SKILL.md").parent.mkdir(parents=True, exist_ok=True)
    skill.write_text("PERSONAL")
    request.addfinalizer(skill.unlink)
    script = model.script(call("skill"), call("skill", name="private"), say("Done."))

    run_id = outsider.post("/v1/runs", json={"prompt": script.prompt}).json()["run_id"]

    assert outsider.get(f"/v1/runs/{run_id}/status?wait_seconds=20").json()["output"] == "Done."
    assert "PERSONAL" not in script.requests[-1].system + repr(script.requests[-1].results)
    assert "PERSONAL" in first_request(daemon, model, daemon.folder())[0].system


def test_a_deferred_tool_can_be_called_without_finding_it(daemon, model):
    script = model.script(call("git_status"), say("Done."))
    status = daemon.run(script, workspace=project(daemon, {}))

    assert "trunk" in daemon.outputs(status["run_id"])[0]
    assert "git_status" not in script.requests[-1].tools


def test_find_tool_loads_nothing_for_a_subject_that_no_tool_has(daemon, model):
    looks = (call("find_tool", query=words) for words in ("web search", "send an email", "search issues"))
    script = model.script(calls(*looks), call("find_tool", query="search git history"), say("Done."))
    status = daemon.run(script, workspace=daemon.folder())

    assert [each.startswith("There is no such tool") for each in daemon.outputs(status["run_id"])] == [
        *[True] * 3,
        False,
    ]
    assert script.requests[1].tools == script.requests[0].tools
    assert "git_log_search" in script.requests[2].tools


def test_an_earlier_output_can_be_read_again_with_its_long_lines_whole(daemon, model):
    def again(seen):
        return call("read", path=f"output:{seen.body['messages'][-1]['tool_call_id']}")

    script = model.script(call("bash", command="printf %04100d 7"), again, say("Done."))
    first, second = daemon.outputs(daemon.run(script, workspace=daemon.folder())["run_id"])

    assert "".join(line.partition("\t")[2] for line in second.split("\n")) == first
