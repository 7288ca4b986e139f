from tests.runs.workspace.worktrees.conftest import DONE, REPOSITORY, bash
from tests.support.model_server import call
from tests.support.trees import sh


def test_a_follow_up_that_names_no_check_does_not_push_work_that_failed_one(folder, run):
    sh(folder, f"touch a; {REPOSITORY}")
    gives_up = call("give_up", reason="Stuck.")
    first = run(bash("touch b"), DONE, gives_up, check="false", ends="failed")
    second = run(DONE, gives_up, conversation_id=first["conversation_id"], deliver="push", ends="failed")

    assert (second["stop_reason"], second["check"]["command"]) == ("gave_up", "false")
