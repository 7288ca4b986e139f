"""Reading an ended run's work, and taking or rejecting it, over HTTP."""

import html
import re
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from tests.admin.conftest import Visitor, problems
from tests.runs.agent.test_attempts import CHECK, LARGE, SMALL, WRONG, racing
from tests.runs.workspace.worktrees.test_publishing import refs, with_remote
from tests.support.daemon import eventually
from tests.support.model_server import TURN_COST, Hold, call, say
from tests.support.trees import repository, sh

NO_PUSH = """
from django.dispatch import receiver
from harness_site.errors import Forbidden
from runs.signals import tool_call_starting

@receiver(tool_call_starting)
def refuse(tool, arguments, **_):
    if tool.name == "push":
        raise Forbidden(f"Not {arguments['branch']}.")
"""


@pytest.fixture
def project(site):
    return repository(site.folder(), {"sum": "3\n", "tests/test_sum.sh": "grep -x 4 sum\n"})


def ready(owner):
    return owner.text("runs/run/", stage="review")


def version_on(page):
    return re.search('name="version" value="([^"]+)"', page)[1]


def test_only_the_commit_that_was_shown_is_pushed(site, owner, staff_with, model, tmp_path):
    remote = with_remote(folder := site.folder(), tmp_path)
    script = model.script(call("bash", command="touch b c"), say("Done."))
    form = {"prompt": script.prompt, "folder": folder, "in_a_clone": "on", "check": "test -f b"}
    path = owner.submit("runs/run/add/", **form).removesuffix("change/")
    status = site.wait(path.split("/")[2])
    branch, version = status["branch"], version_on(owner.text(f"{path}delivery/"))
    assert status["run_id"] in ready(owner)

    assert "approve" in problems(staff_with("*_run").post(f"{path}push/", version=version))
    sh(folder, f"git remote set-url origin {remote}/elsewhere")
    assert "has changed since this page" in problems(owner.post(f"{path}push/", version=version))
    assert refs(remote) == ["main"]

    sh(folder, f"git remote set-url origin {remote}")
    assert f"origin/{branch}" in owner.text(owner.submit(f"{path}push/", version=version)).replace("<wbr>", "")
    assert site.wait(status["run_id"])["pushed_to"] == f"origin/{branch}"
    assert status["run_id"] not in ready(owner)
    for _ in range(2):
        assert 'href="https://forge.test/pull/1"' in owner.post(f"{path}push/", version=version, open="").text
    assert (remote / "requests").read_text().count("\n") == 1

    assert "undone since this check" in owner.post(f"{path}undo/", path="b").text
    assert "has changed since this page" in problems(owner.post(f"{path}push/", version=version))
    assert "The check has not run since" in owner.text(f"{path}delivery/")
    assert sh(remote, f"git ls-tree --name-only {branch}").split() == ["a", "b", "c"]


def test_the_terminal_shows_and_pushes_the_whole_branch_of_a_follow_up(site, model, tmp_path):
    remote = with_remote(folder := site.folder(), tmp_path)
    script = model.script(call("write", path="first.txt", content="x"), say("Done."), say("Nothing more."))
    first = site.run(script, workspace=folder, workspace_type="worktree")
    site.wait(later := site.post(f"/v1/runs/{first['run_id']}/continue", prompt="More?")["run_id"])

    report = site.harness("show", later).stdout
    assert [
        text for text in ("first.txt", f"diff {later[-8:]} --all", f"push {later[-8:]}") if text not in report
    ] == []
    assert "first.txt" in site.harness("diff", later, "--all").stdout
    assert site.harness("push", later, "--pull-request").stdout.endswith("\nhttps://forge.test/pull/1\n")
    assert sh(remote, f"git ls-tree --name-only {first['branch']}").split() == ["a", "first.txt"]


def test_a_plugin_can_refuse_a_persons_push(new_daemon, model, tmp_path):
    info = tmp_path / "plugin/no_push-1.dist-info"
    info.mkdir(parents=True)
    (info / "METADATA").write_text("Name: no-push\nVersion: 1\n")
    (info / "entry_points.txt").write_text("[harness.plugins]\nno_push = no_push\n")
    (info.parent / "no_push").mkdir()
    (info.parent / "no_push/__init__.py").write_text(NO_PUSH)
    site = new_daemon(PYTHONPATH=info.parent).start()
    owner = Visitor(site).signed_in_as_owner()
    (remote := tmp_path / "remote").mkdir()
    with_remote(folder := site.folder(), remote)
    script = model.script(call("write", path="b", content=""), say("Done."))
    status = site.run(script, workspace=folder, workspace_type="worktree")
    path = f"runs/run/{status['run_id']}/"

    refused = owner.post(f"{path}push/", version=version_on(owner.text(f"{path}delivery/")))
    assert (problems(refused), refs(remote)) == (f"Not {status['branch']}.", ["main"])
    assert site.sql("SELECT decision FROM runs_auditentry WHERE tool = 'harness.push'") == [("refused",)]


def test_another_attempt_that_passed_is_taken_and_applied(site, owner, model, project):
    status = site.run(racing(model, LARGE, WRONG, SMALL), workspace=project, check=CHECK, attempts=3)
    path = f"runs/run/{status['run_id']}/"
    [other] = re.findall('name="attempt" value="([^"]+)"', page := owner.text(f"{path}change/"))
    [failed] = [each["run_id"] for each in status["attempts"] if not each["passed"]]

    assert "that passed" in problems(owner.post(f"{path}take/", attempt=failed))
    assert "can be pushed" in owner.text(f"runs/run/{failed}/delivery/")
    owner.submit(f"{path}take/", attempt=other)
    assert site.wait(status["run_id"])["files_changed"] == ["extra", "sum"]
    shown_before = re.search('name="winner" value="([^"]+)"', page)[1]
    assert "Another attempt" in problems(owner.post(f"{path}apply/", winner=shown_before))
    assert "Merged 2 files" in owner.post(f"{path}apply/", winner=other).text
    assert (project / "extra").exists()
    assert status["run_id"] not in ready(owner)


def test_a_discarded_branch_is_deleted_unless_it_holds_the_users_commits(site, owner, model, project):
    status = site.run(
        model.script(call("bash", command=SMALL), say("Done.")), workspace=project, workspace_type="worktree"
    )
    path, branch = f"runs/run/{status['run_id']}/discard/", status["branch"]
    tip = sh(project, f"git rev-parse {branch}")

    sh(project, f"git branch -f {branch} $(git commit-tree -m Mine -p {tip} main^{{tree}})")
    assert "not this run's" in problems(owner.post(path))
    sh(project, f"git branch -f {branch} {tip}")
    assert f"git branch {branch} {tip}" in owner.post(path).text
    assert sh(project, "git branch --format='%(refname:short)'") == "main"

    later = site.post(f"/v1/runs/{status['run_id']}/continue", prompt=model.script(say("Done.")).prompt)
    assert sh(project, f"git show {site.wait(later['run_id'])['branch']}:sum") == "3"


def test_a_follow_up_that_starts_during_a_discard_keeps_its_clone(site, owner, model, project):
    status = site.run(
        model.script(call("bash", command=SMALL), say("Done.")), workspace=project, workspace_type="worktree"
    )
    hold = Hold()
    script = model.script(call("write", path="new", content="1\n"), say("Done.", hold=hold))
    # Git waits for this lock, so the discard has made its checks and has not yet deleted the branch.
    sh(project, "git config core.filesRefLockTimeout 20000")
    (lock := project / f".git/refs/heads/{status['branch']}.lock").touch()
    deleting = {"update-ref", f"refs/heads/{status['branch']}"}
    with ThreadPoolExecutor() as pool:
        discarding = pool.submit(owner.post, f"runs/run/{status['run_id']}/discard/")
        eventually(lambda: any(deleting <= set(p.info["cmdline"] or ()) for p in psutil.process_iter(["cmdline"])))
        later = site.post(f"/v1/runs/{status['run_id']}/continue", prompt=script.prompt)
        assert hold.reached.wait(20)
        lock.unlink()
        assert "To get it back" in discarding.result().text
    hold.release()
    assert sh(project, f"git show {site.wait(later['run_id'])['branch']}:new") == "1"


def test_discarding_deletes_the_attempts_branches_and_clones_but_not_a_branch_in_use(site, owner, model, project):
    status = site.run(racing(model, LARGE, WRONG, SMALL), workspace=project, check=CHECK, attempts=3)
    [failed] = [each for each in status["attempts"] if not each["passed"]]
    sh(project, f"git switch -q {failed['branch']}")
    path = f"runs/run/{status['run_id']}/"

    page = owner.post(f"{path}discard/").text
    assert (page.count("To get it back"), f"Kept {failed['branch']}" in page) == (2, True)
    assert sh(project, "git branch --format='%(refname:short)'").split() == [failed["branch"], "main"]
    with_clone = {file.read_text() for file in site.home.glob("conversations/*/id")}
    assert with_clone & {each["run_id"] for each in status["attempts"]} == {failed["run_id"]}
    assert "Undo file" not in owner.text(f"{path}changes/")


def test_every_page_of_a_large_diff_has_whole_files_that_can_be_undone(site, owner, model):
    command = """for n in $(seq 10 69); do echo $n > f$n; done; seq 5000 > 'z "long"'"""
    run_id = site.run(model.script(call("bash", command=command), say("Done.")), workspace=site.folder())["run_id"]
    path = f"runs/run/{run_id}/changes/"

    assert 'href="?from=60#file-60"' in owner.text(path)
    later = html.unescape(owner.text(path, **{"from": 50}))
    assert (later.count(">added<"), later.count("Undo file")) == (11, 11)
    assert '<code>z "long"</code>' in later
    assert "Show its 5001 lines" in later
    assert "<code>5000</code>" in owner.text(path, file=60, line=4000)


def test_a_run_at_its_cost_limit_is_not_shown_as_completed(site, owner, model):
    run_id = site.run(model.script(call("ls"), call("ls", path="."), say("Done.")), max_cost_usd=TURN_COST)["run_id"]

    for page in (owner.text(f"runs/run/{run_id}/change/"), owner.text("runs/run/", q=run_id)):
        assert '<span class="pill wait">cost limit</span>' in page
        assert "pill good" not in page
