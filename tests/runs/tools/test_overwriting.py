"""A file that someone else has changed since the model saw it is not overwritten."""

import pytest

from harness_site.errors import Conflict, Invalid
from tests.support.daemon import eventually
from tests.support.file_tools import tools_in
from tests.support.hosts import COMMANDS, stdio_host
from tests.support.model_server import Hold, call, calls, say

pytestmark = pytest.mark.anyio

WRITE = call("write", path="a.txt", content="the model's\n")
READ = call("read", path="a.txt")
REFUSED = "has changed since you saw it"


@pytest.fixture
def file(daemon):
    (file := daemon.folder() / "a.txt").write_text("one\ntwo\n")
    return file


def after_saving(file, turn):
    def answer(_seen):
        file.write_text("one\nthe user's\n")
        return turn

    return answer


@pytest.mark.parametrize("look", [READ, call("bash", command="cat a.txt"), WRITE])
def test_a_write_is_refused_until_the_users_change_has_been_read(daemon, model, file, look):
    script = model.script(look, after_saving(file, WRITE), READ, WRITE, say("Done."))
    _, refusal, read, written = daemon.outputs(daemon.run(script, workspace=file.parent)["run_id"])

    assert REFUSED in refusal
    assert "the user's" in read
    assert written.startswith("Replaced")


def test_the_models_own_edits_and_commands_need_no_new_read(daemon, model, file):
    (file.parent / "change.sh").write_text("echo more >> a.txt")
    (file.parent / "back.sh").write_text("printf 'one\\ntwo\\n' > a.txt")
    own = (
        call("edit", path="a.txt", old_text="the", new_text="a"),
        *(call("bash", command=f"sh {name}.sh") for name in ("change", "back")),
    )
    script = model.script(calls(READ, WRITE, *(each for change in own for each in (change, WRITE))), say("Done."))

    assert not [each for each in daemon.outputs(daemon.run(script, workspace=file.parent)["run_id"]) if "Error" in each]


def test_what_its_background_shell_wrote_needs_no_new_read(daemon, model, file):
    def once_written(_seen):
        (file.parent / "go").touch()
        eventually((file.parent / "done").exists)
        return calls(call("bash", command="sleep 0.1"), WRITE)

    later = "until test -e go; do sleep 0.02; done; echo 3 >> a.txt; touch done"
    script = model.script(READ, call("bash", command=later, run_in_background=True), once_written, say("Done."))

    assert daemon.outputs(daemon.run(script, workspace=file.parent)["run_id"])[-1].startswith("Replaced")


def test_a_save_during_a_command_is_not_taken_for_the_commands(daemon, model, file):
    waiting = call("bash", command="touch begun; until test -e saved; do sleep 0.02; done")
    run_id = daemon.start_run(model.script(READ, waiting, WRITE, say("Done.")), workspace=file.parent)
    eventually((file.parent / "begun").exists)
    file.write_text("the user's\n")
    (file.parent / "saved").touch()

    assert REFUSED in daemon.outputs(run_id)[-1]
    assert file.read_text() == "the user's\n"


def test_an_edit_or_a_command_elsewhere_in_the_file_does_not_count_as_reading_it(daemon, model, file):
    own = calls(call("edit", path="a.txt", old_text="one", new_text="1"), call("bash", command="echo 3 >> a.txt"))
    delete = call("apply_patch", patch="*** Begin Patch\n*** Delete File: a.txt\n*** End Patch")
    daemon.run(model.script(READ, after_saving(file, own), calls(WRITE, delete), say("Done.")), workspace=file.parent)

    assert file.read_text() == "1\nthe user's\n3\n"


def test_a_change_between_two_runs_of_a_conversation_is_kept(daemon, model, file):
    first = daemon.run(model.script(READ, say("Read.")), workspace=file.parent)
    second = daemon.run(model.script(after_saving(file, WRITE), say("Done.")), conversation_id=first["run_id"])

    assert REFUSED in daemon.outputs(second["run_id"])[0]


def test_after_a_restart_the_change_is_still_noticed_and_the_request_starts_the_same(new_daemon, model):
    daemon, hold = new_daemon(HARNESS_LEASE_SECONDS=1).start(), Hold()
    (file := daemon.folder() / "a.txt").write_text("one\n")
    script = model.script(READ, calls(WRITE, hold=hold), say("Done."))
    run_id = daemon.start_run(script, workspace=file.parent)
    assert hold.reached.wait(30)
    daemon.kill()
    file.write_text("the user's\n")
    (file.parent / "AGENTS.md").write_text("New rules.")
    hold.release()
    daemon.start()

    assert REFUSED in daemon.outputs(run_id)[-1]
    assert len({request.system for request in script.requests}) == 1


async def test_a_host_of_the_catalog_is_refused_too(daemon, file):
    async with stdio_host([*COMMANDS["catalog"], "--mcp-workspace", str(file.parent)], daemon.env) as host:
        await host.call("read", path="a.txt")
        await host.call("bash", command="echo 3 >> a.*")
        await host.call("write", path="a.txt", content="the model's\n")
        file.write_text("the user's\n")

        assert (await host.failure("write", path="a.txt", content=""))["code"] == "changed_since_read"


async def test_a_file_that_is_saved_again_unchanged_may_be_replaced(tmp_path):
    use, file = tools_in(tmp_path), tmp_path / "a.txt"
    file.write_text("one")
    await use("read", path="a.txt")
    file.write_text("one")
    await use("write", path="a.txt", content="two")
    file.write_text("ten")

    with pytest.raises(Conflict):
        await use("write", path="./a.txt", content="three")


@pytest.mark.parametrize(
    ("tool", "arguments"),
    [
        ("edit", {"path": "a.txt", "old_text": "end", "new_text": "mañana"}),
        ("edit", {"path": "a.txt", "old_text": "caf\ufffd", "new_text": "bar"}),
        ("write", {"path": "a.txt", "content": "ñ", "append": True}),
        ("write", {"path": "a.txt", "content": "caf\ufffd\nmore\n"}),
        ("apply_patch", {"patch": "*** Begin Patch\n*** Update File: a.txt\n end\n+ñ\n*** End Patch"}),
    ],
)
async def test_utf_8_is_not_added_to_a_file_in_another_encoding(tmp_path, tool, arguments):
    use, file = tools_in(tmp_path), tmp_path / "a.txt"
    file.write_bytes("café\nend\n".encode("cp1252"))

    with pytest.raises(Invalid, match="not UTF-8"):
        await use(tool, **arguments)
    await use("edit", path="a.txt", old_text="end", new_text="ASCII")
    assert file.read_bytes() == "café\nASCII\n".encode("cp1252")
