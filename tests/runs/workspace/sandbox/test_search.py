import pytest

from harness_site.errors import Forbidden, Invalid, NotFound, TooLarge
from tests.runs.workspace.sandbox.conftest import git, repository, write

pytestmark = [pytest.mark.anyio, pytest.mark.django_db]

FILES = {
    ".gitignore": "build/\n*.log\n",
    "app.py": "import os\nneedle = 1\nprint(needle)\n",
    "src/empty.py": "",
    "src/a b/é.ts": "Needle\r\n",
    "src/[id]/page.tsx": "needle\n",
    "src/noise.log": "needle\n",
    "build/out.py": "needle\n",
    "image.bin": b"\0needle",
}


@pytest.fixture(params=["repository", "folder"])
def tree(request, workspace):
    write(workspace, FILES | {"deleted.py": "needle\n"})
    if request.param == "repository":
        repository(workspace, {})
    (workspace / "deleted.py").unlink()
    write(workspace, {"new.py": "needle\n"})
    repository(workspace / "vendor/nested", {"inner.py": "needle\n"})


async def test_glob_finds_what_is_on_disk_and_not_ignored(agent, tree, workspace):
    for arguments, expected in [
        ({"pattern": "*.py"}, ["app.py", "new.py", "src/empty.py", "vendor/nested/inner.py"]),
        ({"pattern": "./*.py"}, ["app.py", "new.py"]),
        ({"pattern": "src/**/*.{ts,tsx}"}, ["src/[id]/page.tsx", "src/a b/é.ts"]),
        ({"pattern": f"{workspace}/src/*"}, ["src/empty.py"]),
        ({"pattern": "*/*/inner.py"}, ["vendor/nested/inner.py"]),
        ({"pattern": "vendor/"}, ["vendor/nested/inner.py"]),
        ({"pattern": "src/empty.py"}, ["src/empty.py"]),
        ({"pattern": "*", "path": "src/[id]"}, ["src/[id]/page.tsx"]),
        ({"pattern": "out.py", "include_ignored": True}, ["build/out.py"]),
    ]:
        assert (await agent.text("glob", **arguments)).splitlines() == expected, arguments
    assert "include_ignored" in await agent.text("glob", pattern="build/*.py")


async def test_grep_finds_a_line_after_a_bom_and_in_text_that_is_not_utf_8(agent, workspace):
    files = {"a.cs": "\ufeffusing A;\r\n".encode(), "latin": b"using \xe9;\n", "image": b"\0using"}
    repository(workspace, files)
    assert await agent.text("grep", pattern="^using.*;$", glob="*.cs") == "a.cs:1:using A;"
    assert await agent.text("grep", pattern="^using", files_only=True) == "a.cs\nlatin"


async def test_grep_reads_a_named_file_that_git_does_not_diff(agent, workspace):
    repository(workspace, {"image": b"\0using", ".gitattributes": "*.lock -diff\n", "a.lock": "pinned\n"})
    assert await agent.text("grep", pattern="pinned", path="a.lock") == "a.lock:1:pinned"
    assert await agent.text("grep", pattern="using", path="image") == "image:1:\ufffdusing"


async def test_grep_searches_what_is_on_disk_and_not_ignored(agent, tree):
    everywhere = ["app.py", "new.py", "src/[id]/page.tsx", "vendor/nested/inner.py"]
    for arguments, expected in [
        ({"pattern": "needle", "files_only": True}, everywhere),
        ({"pattern": r"needle\s=\s\d"}, ["app.py:2:needle = 1"]),
        ({"pattern": "^needle$", "ignore_case": True, "glob": "*.{ts,c}"}, ["src/a b/é.ts:1:Needle"]),
        ({"pattern": "needle", "path": "src/[id]", "glob": "*.tsx"}, ["src/[id]/page.tsx:1:needle"]),
        ({"pattern": "needle", "path": "src"}, ["src/[id]/page.tsx:1:needle"]),
        ({"pattern": "needle", "glob": "!*.py"}, ["src/[id]/page.tsx:1:needle"]),
        ({"pattern": "needle", "path": "vendor/nested"}, ["vendor/nested/inner.py:1:needle"]),
        ({"pattern": "needle", "path": "build/out.py"}, ["build/out.py:1:needle"]),
        ({"pattern": "needle", "path": "build", "include_ignored": True}, ["build/out.py:1:needle"]),
        ({"pattern": "import", "context": 1}, ["app.py", "1:import os", "2-needle = 1"]),
    ]:
        assert (await agent.text("grep", **arguments)).splitlines() == expected, arguments
    assert (await agent.text("grep", pattern="--version")).startswith("No matches")


async def test_long_answers_are_cut_and_say_so(agent, workspace):
    write(workspace, {f"{number:03}.txt": "hit\n" for number in range(501)})
    assert "first 500 lines, and there are more" in await agent.text("glob", pattern="*.txt")
    assert (await agent.text("grep", pattern="hit", limit=2)).startswith("000.txt:1:hit\n001.txt:1:hit\n[These are")


async def test_a_long_line_is_cut_around_its_match(agent, workspace):
    write(workspace, {"min.js": "x" * 9000 + "pin" + "y" * 9000})
    line = await agent.text("grep", pattern="pin")
    assert "xpiny" in line
    assert len(line) < 600


async def test_searches_stay_in_the_workspace_unless_the_run_is_unrestricted(agent, workspace, tmp_path):
    outside = write(tmp_path / "outside", {"a.txt": "hush\n"})
    (workspace / "link").symlink_to(outside)
    (workspace / "file").symlink_to(outside / "a.txt")
    agent.permit(sandbox="local")
    assert (await agent.text("grep", pattern="hush")).startswith("No matches")
    for tool, arguments in [("grep", {"pattern": "hush", "path": "link"}), ("glob", {"pattern": "../outside/*"})]:
        with pytest.raises(Forbidden):
            await agent.use(tool, **arguments)
    with pytest.raises(Invalid, match=r"\.\."):
        await agent.use("grep", pattern="hush", glob="../outside/*")
    agent.permit(sandbox="unrestricted")
    assert await agent.text("grep", pattern="hush", path=str(outside)) == f"{outside}/a.txt:1:hush"
    assert await agent.text("glob", pattern=f"{outside}/*.txt") == f"{outside}/a.txt"


async def test_a_bad_search_says_what_to_do(agent):
    with pytest.raises(Invalid, match=r"closing parenthesis.*backslash"):
        await agent.use("grep", pattern="call(")
    with pytest.raises(NotFound, match="does not exist"):
        await agent.use("grep", pattern="a", path="nowhere")
    with pytest.raises(TooLarge):
        await agent.use("glob", pattern="{a,b}" * 100)
    for tool in ("git_status", "git_diff"):
        with pytest.raises(Invalid, match="not in a git repository"):
            await agent.use(tool)


async def test_status_and_diff_show_the_changes_and_leave_the_index_alone(agent, workspace):
    repository(workspace, {"staged": "old\n", "edited": "old\n"})
    git(write(workspace, {"staged": "one\n", "edited": "two\n", "new": ""}), "add", "staged")
    git(workspace, "config", "diff.external", "touch ran;")
    index = (workspace / ".git/index").stat()
    assert await agent.text("git_status") == "## main\n M edited\nM  staged\n?? new"
    everything, staged = await agent.text("git_diff"), await agent.text("git_diff", staged=True)
    assert ("+one" in everything, "+two" in everything, "not shown: new" in everything) == (True, True, True)
    assert ("+one" in staged, "+two" in staged) == (True, False)
    assert (workspace / ".git/index").stat().st_ino == index.st_ino
    assert not (workspace / "ran").exists()


async def test_diff_refuses_a_target_that_is_no_revision(agent, workspace):
    repository(workspace, {"a": "old\n"})
    for target in ("--output=x", "nowhere"):
        with pytest.raises(Invalid):
            await agent.use("git_diff", target=target)


async def test_a_long_diff_before_the_first_commit_is_paged(agent, workspace):
    git(write(workspace, {"a": "".join(f"{number}\n" for number in range(3000))}), "init")
    git(workspace, "add", "a")
    assert "with offset 2001" in await agent.text("git_diff")
    assert (await agent.text("git_diff", offset=2001)).endswith("+2999")


@pytest.fixture
def history(workspace):
    repository(workspace, {"a.py": "x = 1\ny = 1\n"})
    git(
        write(workspace, {"a.py": "x = 1\ny = retry()\n"}), "commit", "-am", "Survive (flaky) hosts\n\nThey drop calls."
    )


async def test_history_is_searched_by_message_and_by_content(agent, history):
    assert "Survive" in await agent.text("git_log_search", query="(FLAKY", mode="message")
    assert (await agent.text("git_log_search", query="retry()")).count("Survive") == 1


async def test_blame_gives_the_message_of_the_commit_that_changed_a_line(agent, history):
    blame = await agent.text("git_blame_context", path="a.py", start_line=2)
    assert "y = retry()" in blame
    assert "They drop calls." in blame
    assert "First" not in blame
    with pytest.raises(Invalid, match="has only 2 lines"):
        await agent.use("git_blame_context", path="a.py", start_line=9)


async def test_grep_finds_source_that_holds_a_nul(agent, workspace):
    write(workspace, {"a.py": 'END = "\0"\ndef parse(): pass\n', "image": b"\0pixel"})
    for arguments in ({}, {"path": "a.py"}, {"glob": "*.py"}):
        assert await agent.text("grep", pattern="def", **arguments) == "a.py:2:def parse(): pass"
    assert await agent.text("grep", pattern="def", files_only=True) == "a.py"


async def test_grep_names_the_files_that_it_cannot_read_as_text(agent, workspace):
    write(workspace, {"image": b"\0pixel", "wide.txt": "wide".encode("utf-16")})
    assert "were left out: image." in await agent.text("grep", pattern="pixel")
    assert "UTF-16" in await agent.text("grep", pattern="wide", path="wide.txt")


async def test_grep_follows_a_link_only_when_it_is_the_path(agent, workspace):
    write(workspace, {"a.py": "", ".gitignore": "real", "real/b.py": "linked\n"})
    (workspace / "link").symlink_to("real")
    assert "Links were not followed: link." in await agent.text("grep", pattern="linked", glob="link/**")
    assert await agent.text("grep", pattern="linked", path="link", include_ignored=True) == "real/b.py:1:linked"


async def test_grep_with_context_names_each_file_once(agent, workspace):
    write(workspace, {"a": "hit\n2\n3\n4\nhit\n", "b": "1\nhit\n"})

    assert await agent.text("grep", pattern="hit", context=1) == "a\n1:hit\n2-2\n--\n4-4\n5:hit\nb\n1-1\n2:hit"
