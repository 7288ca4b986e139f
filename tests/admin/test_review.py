"""Reading an ended run's work, and taking or rejecting it, over HTTP."""

import html
import re
import shutil
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import psutil
import pytest

from tests.admin.conftest import Visitor, buttons, problems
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


@pytest.fixture
def work(site, owner, model, tmp_path):
    """A checked branch that adds `b` and `c`, in a repository with a remote."""
    remote = with_remote(folder := site.folder(), tmp_path)
    script = model.script(call("bash", command="touch b c"), say("Done."))
    status = site.run(script, workspace=folder, workspace_type="worktree", check="test -f b")
    path = f"runs/run/{status['run_id']}/"
    version = version_on(owner.text(f"{path}delivery/"))
    return SimpleNamespace(
        id=status["run_id"], branch=status["branch"], path=path, version=version, folder=folder, remote=remote
    )


def test_pushed_work_is_no_longer_ready_for_review(site, owner, work):
    assert work.id in ready(owner)
    page = owner.text(owner.submit(f"{work.path}push/", version=work.version))

    assert refs(work.remote) == [work.branch, "main"]
    assert f"origin/{work.branch}" in page.replace("<wbr>", "")
    assert work.id not in ready(owner)


def test_a_colleague_who_may_not_approve_cannot_push(staff_with, work):
    assert "approve" in problems(staff_with("*_run").post(f"{work.path}push/", version=work.version))
    assert refs(work.remote) == ["main"]


@pytest.mark.parametrize("changed", ["remote", "commit"])
def test_only_what_the_page_showed_is_pushed(owner, work, changed):
    if changed == "remote":
        sh(work.folder, f"git remote set-url origin {work.remote}/elsewhere")
    else:
        owner.submit(f"{work.path}undo/", path="c")
    assert "has changed since this page" in problems(owner.post(f"{work.path}push/", version=work.version))
    assert refs(work.remote) == ["main"]


def test_after_an_undo_no_page_says_that_the_check_passed(owner, work):
    owner.submit(f"{work.path}undo/", path="c")
    for path in (f"{work.path}change/", f"{work.path}delivery/", f"runs/run/?q={work.id}"):
        assert set(re.findall(">(check [a-z ]+)</span>", owner.text(path))) == {"check out of date"}, path
    assert "<b>Check passed before the work changed</b>" in owner.text(f"{work.path}change/")


def test_the_result_marks_the_files_that_were_undone(owner, work):
    owner.submit(f"{work.path}undo/", path="c")
    assert re.findall(r"<code>(\w+)</code><span[^>]*>undone<", owner.text(f"{work.path}change/")) == ["c"]


def test_undoing_a_moved_file_moves_it_back(site, owner, model):
    folder = repository(site.folder(), {"old": "same\n", "gone": "other\n", "empty": ""})
    script = model.script(call("bash", command="mv old new; rm gone; mv empty blank; echo text > added"), say("Done."))
    path = f"runs/run/{site.run(script, workspace=folder)['run_id']}/"
    page = owner.text(f"{path}changes/")
    assert re.findall(r"<span>(\w+)</span><i[^>]*>moved<", page) == ["new", "old"]

    form = page.partition('data-path="new"')[2].partition("</form>")[0]
    owner.submit(f"{path}undo/", path=re.findall('name="path" value="([^"]+)"', form))
    assert sh(folder, "ls").split() == ["added", "blank", "old"]


def test_after_the_user_has_moved_the_branch_the_runs_pages_call_the_check_out_of_date(owner, work):
    sh(work.folder, f"git switch -q {work.branch}; git rm -q b; git commit -qm Mine; git switch -q main")
    for page in ("change", "changes", "delivery"):
        assert set(re.findall(">(check [a-z ]+)</span>", owner.text(f"{work.path}{page}/"))) == {"check out of date"}
    assert "Check again" in buttons(owner.text(f"{work.path}change/"))


@pytest.mark.parametrize(("undone", "passes"), [("c", True), ("b", False)])
def test_the_check_is_run_again_after_an_undo(site, owner, work, undone, passes):
    assert "Check again" not in buttons(owner.text(f"{work.path}changes/"))
    assert "Check again" in buttons(owner.post(f"{work.path}undo/", path=undone).text)

    status = site.wait(owner.submit(f"{work.path}recheck/").split("/")[2])
    assert (status["check"]["passed"], status["branch"]) == (passes, work.branch)


def follow_up(site, model, run_id):
    """The path of the pages of a follow-up that adds `d`."""
    script = model.script(call("write", path="d", content=""), say("Done."))
    site.wait(later := site.post(f"/v1/runs/{run_id}/continue", prompt=script.prompt)["run_id"])
    return f"runs/run/{later}/"


@pytest.mark.parametrize(("is_applied", "shown"), [(False, ["b", "c", "d"]), (True, ["d"])])
def test_a_follow_ups_changes_are_those_that_apply_would_merge(site, owner, model, work, is_applied, shown):
    if is_applied:
        owner.submit(f"{work.path}apply/")
    assert re.findall('data-path="(.)"', owner.text(f"{follow_up(site, model, work.id)}changes/")) == shown


def test_an_earlier_runs_file_is_undone_from_the_follow_ups_page(site, owner, model, work):
    path = follow_up(site, model, work.id)
    scope = re.search('name="scope" value="([a-z]+)"', owner.text(f"{path}changes/"))[1]
    owner.submit(f"{path}undo/", path="c", scope=scope)
    assert sh(work.folder, f"git ls-tree --name-only {work.branch}").split() == ["a", "b", "d"]


def test_a_repeated_request_opens_one_pull_request(owner, work):
    for _ in range(2):
        assert 'href="https://forge.test/pull/1"' in owner.post(f"{work.path}push/", version=work.version, open="").text
    assert (work.remote / "requests").read_text().count("\n") == 1


@pytest.mark.skipif(bool(shutil.which("glab")), reason="needs a machine without glab")
def test_a_pull_request_is_offered_first_only_for_a_forge_whose_program_is_installed(owner, work):
    def offered(address):  # The page does not connect to it.
        sh(work.folder, f"git remote set-url origin {address}")
        return buttons(owner.text(f"{work.path}delivery/"))

    assert offered(work.remote) == ["Push"]
    assert offered("git@github.test:shop") == ["Push and open a pull request", "Push only"]
    assert offered("git@code.test:shop") == ["Push", "Push and open a pull request"]
    assert offered("git@gitlab.test:shop") == ["Push"]
    assert "A pull request needs glab" in owner.text(f"{work.path}delivery/")


def test_a_pushs_approval_is_a_sentence_with_a_link_to_the_changes(site, owner, model, tmp_path):
    with_remote(folder := site.folder(), tmp_path)
    status = site.run(model.script(call("write", path="b", content=""), say("Done.")), workspace=folder, deliver="push")
    page = owner.text(f"runs/approval/{status['approval']['id']}/change/")
    site.post(f"/v1/runs/{status['run_id']}/cancel")

    assert ("Push this work?" in page, page.count(f"origin ({tmp_path})")) == (True, 1)
    assert f'{status["run_id"]}/changes/">Read the changes' in page
    assert buttons(page) == ["Allow once", "Always", "Deny"]


def test_an_approval_that_cannot_be_remembered_does_not_mention_always(site, owner, model, tmp_path):
    with_remote(folder := site.folder(), tmp_path)
    sh(folder, "git commit -q --allow-empty -m Mine")
    status = site.run(model.script(call("write", path="b", content=""), say("Done.")), workspace=folder, deliver="push")
    page = owner.text(f"runs/approval/{status['approval']['id']}/change/")
    site.post(f"/v1/runs/{status['run_id']}/cancel")

    assert (buttons(page), "Always" in page) == (["Allow once", "Deny"], False)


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


@pytest.fixture
def raced(site, model, project):
    """A run with three attempts: the `winner`, an `other` that passed, and one that `failed`."""
    status = site.run(racing(model, LARGE, WRONG, SMALL), workspace=project, check=CHECK, attempts=3)
    [winner] = [each["run_id"] for each in status["attempts"] if each["branch"] == status["branch"]]
    [other] = [each["run_id"] for each in status["attempts"] if each["passed"] and each["run_id"] != winner]
    [failed] = [each for each in status["attempts"] if not each["passed"]]
    id = status["run_id"]
    return SimpleNamespace(
        id=id,
        path=f"runs/run/{id}/",
        winner=winner,
        other=other,
        failed=failed["run_id"],
        failed_branch=failed["branch"],
    )


def test_apply_merges_the_attempt_that_was_taken(owner, project, raced):
    assert re.findall('name="attempt" value="([^"]+)"', owner.text(f"{raced.path}change/")) == [raced.other]
    owner.submit(f"{raced.path}take/", attempt=raced.other)

    assert "Another attempt" in problems(owner.post(f"{raced.path}apply/", winner=raced.winner))
    assert "Merged 2 files" in owner.post(f"{raced.path}apply/", winner=raced.other).text
    assert (project / "extra").exists()
    assert raced.id not in ready(owner)


def test_an_attempt_that_is_applied_in_the_terminal_becomes_the_winner(site, owner, raced):
    site.harness("apply", raced.other)

    assert site.get(f"/v1/runs/{raced.id}")["branch"].endswith(raced.other[-8:])
    assert raced.id not in ready(owner)
    assert "already been applied" in site.harness("discard", raced.id, check=False).stderr


def test_a_failed_attempt_is_neither_taken_nor_pushed(owner, raced):
    assert "that passed" in problems(owner.post(f"{raced.path}take/", attempt=raced.failed))
    assert "can be pushed" in owner.text(f"runs/run/{raced.failed}/delivery/")


def test_an_attempts_page_offers_to_take_it_in_place_of_applying_it(owner, raced):
    page = owner.text(f"runs/run/{raced.other}/changes/")
    assert re.search(rf'Attempt \d of 3 · <a class="link" href="/admin/{raced.path}change/"', page)
    assert {"Take this one", "Apply", "Discard"} & set(buttons(page)) == {"Take this one"}


def test_a_run_with_attempts_is_listed_once(site, owner, model, project):
    script = model.script(call("ls"), call("ls"))
    run_id = site.start_run(script, workspace=project, check="true", attempts=2, permissions={"approval": "all"})
    attempts = [each["run_id"] for each in site.wait(run_id)["attempts"]]
    pages = owner.text("").partition("Live runs")[2], owner.text("runs/run/")
    site.post(f"/v1/runs/{run_id}/cancel")

    assert [[id in page for id in (run_id, *attempts)] for page in pages] == [[True, False, False]] * 2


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


def test_discarding_deletes_the_attempts_branches_and_clones_but_not_a_branch_in_use(site, owner, project, raced):
    sh(project, f"git switch -q {raced.failed_branch}")

    page = owner.post(f"{raced.path}discard/").text
    assert (page.count("To get it back"), f"Kept {raced.failed_branch}" in page) == (2, True)
    assert sh(project, "git branch --format='%(refname:short)'").split() == [raced.failed_branch, "main"]
    with_clone = {file.read_text() for file in site.home.glob("conversations/*/id")}
    assert with_clone & {raced.winner, raced.other, raced.failed} == {raced.failed}
    assert "Undo file" not in owner.text(f"{raced.path}changes/")


def test_every_page_of_a_large_diff_has_whole_files_with_their_undo_buttons(site, owner, model):
    command = """for n in $(seq 10 69); do echo $n > f$n; done; seq 5000 > 'z "long"'"""
    run_id = site.run(model.script(call("bash", command=command), say("Done.")), workspace=site.folder())["run_id"]
    path = f"runs/run/{run_id}/changes/"

    assert 'href="?scope=run&amp;from=60#file-60"' in owner.text(path)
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
