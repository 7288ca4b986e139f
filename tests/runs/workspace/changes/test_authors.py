"""Whose change it is, when the user, other runs, subagents and background shells work in one tree."""

import os
import random
import time
from pathlib import Path

import pytest

from runs.workspace.changes.scan import POLL_SECONDS
from tests.runs.workspace.changes.helpers import DONE, REPOSITORY, SCANNING, bash, both, certain, diff, names, undo
from tests.support.daemon import eventually
from tests.support.model_server import Hold, call, calls, say
from tests.support.trees import sh, tree


@both
def test_what_the_user_saves_during_a_command_stays_theirs(server, listens, folder, paused_command):
    sh(folder, f"for name in runs saved removed read; do echo 0 > $name; done; {REPOSITORY}")
    finish = paused_command("echo 1 >> runs; cat read", "echo 1 > made")
    sh(folder, "echo user | tee -a saved read > created; rm removed; mkdir empty")
    run_id = finish()

    shown = diff(server, run_id)
    assert certain(shown) == ["made", "runs"]
    guessed = [] if listens else ["created", "read", "removed", "saved"]
    assert [file["path"] for file in shown["files"] if file.get("uncertain")] == guessed
    undone = undo(server, run_id)
    assert (undone["restored"], names(undone["skipped"])) == (["made", "runs"], guessed)
    assert (
        sh(folder, "paste -sd ' ' runs saved read created; ls -d empty removed || true")
        == "0\n0 user\n0 user\nuser\nempty"
    )


@both
@pytest.mark.parametrize("save", ["echo user >> a", "(cat a; echo user) > a.new; mv a.new a"], ids=["in place", "anew"])
def test_a_file_that_the_user_saves_after_the_command_wrote_it_is_not_undone(
    server, listens, folder, paused_command, save
):
    sh(folder, "echo 0 > a")
    finish = paused_command("echo run >> a")
    time.sleep(0 if listens else 10 * POLL_SECONDS)  # A scan tells two writes apart only by looking in between.
    sh(folder, save)
    run_id = finish()

    assert ("+user" in diff(server, run_id)["diff"]) != listens
    assert names(undo(server, run_id)["skipped"]) == ["a"]
    assert sh(folder, "cat a") == "0\nrun\nuser"


def test_a_file_that_the_user_replaces_while_the_command_has_it_open_is_uncertain(server, folder, paused_command):
    finish = paused_command("exec 3> a; echo run >&3")
    sh(folder, "echo user > a.new; mv a.new a")
    assert diff(server, finish())["files"] == [{"path": "a", "status": "added", "uncertain": True}]


def test_a_file_stays_the_commands_for_as_long_as_any_of_its_processes_has_it_open(server, folder, run):
    mapping = (
        "import mmap, os; m = mmap.mmap(f := os.open('b', os.O_RDWR), 0); os.close(f); os.mkdir('d'); m[:1] = b'1'"
    )
    sh(folder, "echo 0 > b")
    before = tree(folder)
    run_id = run(bash(f"""exec 3> a; (touch c; echo late >&3) & exec 3>&-; wait; python3 -c "{mapping}" """))
    assert "+late" in diff(server, run_id)["diff"]
    assert (undo(server, run_id)["restored"], tree(folder)) == (["a", "b", "c"], before)


@both
def test_parallel_subagents_work_is_all_their_parents(server, model, folder, gate):
    sh(folder, f"mkdir one two; echo 0 | tee one/a > two/a; {REPOSITORY}")
    gates = {name: gate() for name in ("one", "two")}
    before = tree(folder)
    scripts = [
        model.script(bash(f"echo 1 >> {name}/a; {pause.command}; cd {name} && touch b"), DONE)
        for name, pause in gates.items()
    ]
    parent = model.script(calls(*(call("spawn_agent", prompt=each.prompt) for each in scripts)), DONE)
    run_id = server.start_run(parent, workspace=folder)
    for step in ("wait", "open"):
        for pause in gates.values():
            getattr(pause, step)()

    assert server.wait(run_id)["files_changed"] == certain(diff(server, run_id)) == ["one/a", "one/b", "two/a", "two/b"]
    assert not undo(server, run_id).get("incomplete")
    assert {name: entry for name, entry in tree(folder).items() if "__pycache__/" not in name} == before


@both
def test_runs_in_one_tree_each_have_only_their_own_changes(server, folder, run, paused_command):
    (folder / "inner").mkdir()
    finish = paused_command("echo 1 > slow")
    edits = run(call("write", path="edited", content="1"))
    commands = run(bash("touch made"), workspace=folder / "inner")
    slow = finish()
    assert [names(diff(server, each)["files"]) for each in (slow, edits, commands)] == [["slow"], ["edited"], ["made"]]


def test_a_file_that_two_runs_write_at_once_is_uncertain_for_both(server, folder, run, paused_command):
    finish = paused_command("exec 3>> a; echo slow >&3")
    quick = run(bash("echo quick >> a"))
    assert [names(undo(server, each)["skipped"]) for each in (finish(), quick)] == [["a"], ["a"]]


def test_a_file_that_a_runs_shell_and_its_tools_write_at_once_is_the_runs(server, folder, gate, run):
    sh(folder, "echo 0 > a")
    pause = gate()
    background = bash(f"exec 3>> a; echo 1 >&3; {pause.command}", run_in_background=True)
    run_id = run(background, lambda _: pause.wait() or bash("echo 2 >> a"), bash("echo 3 >> a"))
    assert (undo(server, run_id)["restored"], sh(folder, "cat a")) == (["a"], "0")


@both
def test_a_background_shells_writes_are_the_runs_and_the_users_meanwhile_are_not(server, listens, model, folder, gate):
    hold, first, second = Hold(), gate(), gate()
    background = bash(f"{first.command}; touch late; {second.command}", run_in_background=True)
    run_id = server.start_run(model.script(background, say("Done.", hold=hold)), workspace=folder)
    assert hold.reached.wait(20)
    sh(folder, "touch users")
    first.open()
    second.wait()
    hold.release()
    server.wait(run_id)
    shown, exact = diff(server, run_id), ["late"] if listens else []
    assert names(shown["files"]) == (exact or ["late", "users"])
    assert certain(shown) == undo(server, run_id)["restored"] == exact
    assert (folder / "users").exists()


@pytest.mark.parametrize("listens", [False], indirect=True)
def test_an_uncertain_change_is_undone_when_asked_for(server, folder, run):
    sh(folder, "echo 0 > a; echo 'echo 1 > a; mkdir out; touch out/b' > build")
    before, run_id = tree(folder), run(bash("sh build"))
    refused = server.harness("undo", run_id, check=False)
    assert (refused.returncode, refused.stdout.count("--include-uncertain")) == (1, 2)
    assert (undo(server, run_id, include_uncertain=True)["restored"], tree(folder)) == (["a", "out/b"], before)


@pytest.mark.parametrize("listens", [False], indirect=True)
def test_in_a_clone_of_its_own_every_change_is_the_runs(server, folder, run):
    sh(folder, f"echo 'touch made' > build; {REPOSITORY}")
    assert certain(diff(server, run(bash("sh build"), workspace_type="worktree"))) == ["made"]


@pytest.mark.parametrize("listens", [False], indirect=True)
def test_another_servers_tool_surely_changed_only_the_files_that_its_arguments_name(server, run):
    (served := server.workspace / "served").mkdir()
    tool = "mcp_up_count_and_die"
    runs = [run(call(tool, **given), workspace=served, allowed_tools=[tool]) for given in ({"file": "count"}, {})]
    assert [file for each in runs for file in diff(server, each)["files"]] == [
        {"path": "count", "status": "added"},
        {"path": "count", "status": "modified", "uncertain": True},
    ]


@both
def test_changes_survive_a_crash_in_the_middle_of_a_command(new_daemon, model, listens):
    daemon = new_daemon(HARNESS_LEASE_SECONDS=1, **{} if listens else SCANNING).start()
    sh(folder := daemon.workspace, "echo 1 > a")
    run_id = daemon.start_run(model.script(bash("echo 2 > a; exec 3> open; touch b; sleep 60"), DONE))
    eventually((folder / "b").exists)
    daemon.kill()
    sh(folder, "touch users")

    daemon.start().wait(run_id)
    shown = diff(daemon, run_id)
    assert (certain(shown), shown["not_captured"]) == (["a", "b", "open"] if listens else [], [])
    undo(daemon, run_id, paths=["a", "b", "open"], include_uncertain=not listens)
    assert sh(folder, "ls; cat a") == "a\nusers\n1"


def test_changes_survive_the_death_of_the_commands_keeper(server, model, folder):
    sh(folder, "echo 1 > a")
    run_id = server.start_run(model.script(bash("exec 3> a; echo $PPID > pid; sleep 5"), DONE), workspace=folder)
    os.kill(int(eventually(lambda: (folder / "pid").exists() and (folder / "pid").read_text())), 9)

    assert "broke off" in server.wait(run_id)["notices"][0]
    undone = undo(server, run_id)
    assert (undone["restored"], undone["incomplete"], sh(folder, "cat a")) == (["a", "pid"], True, "1")


class Actor:
    """Makes up shell commands that change the files in one folder, and a few that all share."""

    def __init__(self, name, chance):
        self.name, self._chance, self._count = name, chance, 0

    def command(self):
        pick, own = self._chance.choice, self.name
        self._count += 1
        mark, file, new = f"{own}-{self._count}", f"{own}/{pick('abcd')}", f"{own}/new{self._count}"
        return pick(
            [
                f"echo {mark} >> {file}",
                f"echo {mark} >> shared/{pick('abcd')}",
                f"echo {mark} > {new}",
                f"mkdir -p {new}/deep; echo {mark} > {new}/deep/file",
                f"rm -f {file}",
                f"mv {file} {new} || true",
                f"mv {own}/sub {new} || true",
                f"rm -rf {own}/sub",
                f"chmod {pick(['600', '755'])} {file} || true",
                f"ln -s {mark} {new}",
                f"sed -i s/start/{mark}/ {file} || true",
                f"sh -c 'echo {mark} >> {file}'",
            ]
        )


@both
@pytest.mark.parametrize("seed", range(int(os.environ.get("TEST_SEEDS", "1"))))
def test_after_undo_the_users_changes_are_all_there_and_the_runs_are_gone_or_named(
    server, listens, model, folder, gate, seed
):
    chance = random.Random(seed)
    user, main, shell, *children = (Actor(name, chance) for name in ("user", "main", "shell", "one", "two"))
    sh(
        folder,
        "for d in user main shell one two shared; do mkdir -p $d/sub; (cd $d; echo start | tee a b c d sub/e); done",
    )
    sh(folder, "true" if seed % 2 else REPOSITORY)
    gates = {actor.name: [gate() for _ in range(3)] for actor in (shell, *children)}
    before = tree(folder)

    def work(actor):
        return "; ".join(f"{pause.command}; {actor.command()}; {actor.command()}" for pause in gates[actor.name])

    spawns = [call("spawn_agent", prompt=model.script(bash(work(child)), DONE).prompt) for child in children]
    hold, end = Hold(), gate()
    script = model.script(
        bash(f"{work(shell)}; {end.command}", run_in_background=True),
        bash(main.command()),
        call("write", path="main/d", content="main-written\n"),
        calls(*spawns),
        bash(main.command()),
        say("Done.", hold=hold),
    )
    run_id, saved = server.start_run(script, workspace=folder), []
    for step in range(3):
        for pauses in gates.values():
            pauses[step].wait()
        for pauses in gates.values():
            pauses[step].open()
        sh(folder, f"{user.command()}; {user.command()}".replace("shared/", "user/"))  # While the commands write.
    end.wait()
    assert hold.reached.wait(30)
    for name in chance.sample("abcd", 2):
        saved.append(sh(folder, f"echo user-saved >> shared/{name}; echo shared/{name}"))
    hold.release()
    server.wait(run_id)
    users = {name: entry for name, entry in tree(folder).items() if name.startswith("user/") or name in saved}

    undone, after = undo(server, run_id), tree(folder)
    assert {name: entry for name, entry in after.items() if name.startswith("user/") or name in saved} == users
    named = names(undone["skipped"])
    for name in (before.keys() | after.keys()) - users.keys():
        is_named = any(Path(each).is_relative_to(name) for each in named)
        assert name.startswith(("user/", "gates")) or is_named or after.get(name, 0) == before.get(name, 0), name
    if listens:
        assert all(name.startswith("shared/") for name in named), undone
