import asyncio
import base64
import io
import os
import random
import re
from concurrent.futures import ThreadPoolExecutor

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

from harness_site import home
from harness_site.config import config
from harness_site.errors import Forbidden, HarnessError, Invalid, NotFound
from runs.toolkit import truncate
from runs.workspace import paths
from tests.support.file_tools import tools_in
from tests.support.model_server import call, say

pytestmark = pytest.mark.anyio


@pytest.fixture
def root(tmp_path):
    (tmp_path / "work").mkdir()
    (tmp_path / "work-other").mkdir()
    (tmp_path / "work-other/note").write_text("outside")
    return tmp_path / "work"


@pytest.fixture
def use(root):
    return tools_in(root)


def png(image):
    image.save(data := io.BytesIO(), "PNG", compress_level=0)
    return data.getvalue()


async def test_what_is_written_is_listed_and_read_back(use, root):
    assert await use("write", path="a/b.txt", content="é\n") == "Created a/b.txt (3 bytes)."
    await use("write", path=str(root / "a/b.txt"), content="two\n", append=True)
    assert await use("read", path="a/b.txt") == "1\té\n2\ttwo"
    assert (await use("ls"), await use("ls", path="a")) == ("a/", "b.txt (7 bytes)")


async def test_following_the_offsets_reads_a_long_file_exactly_once(use, root):
    lines = [f"{number}\t{'é' * (number % 50)}" for number in range(1, 5001)]
    (root / "long").write_text("\n".join(line.partition("\t")[2] for line in lines) + "\n")
    seen, offset = [], 1
    while offset:
        page, _, note = (await use("read", path="long", offset=offset)).partition("\n[")
        assert len(page.encode()) <= truncate.MAX_BYTES
        seen += page.split("\n")
        offset = note and int(re.search(r"offset=(\d+)", note)[1])
    assert seen == lines


async def test_a_long_listing_says_how_to_continue(use, root):
    for number in range(502):
        (root / f"{number:03}").touch()
    assert (await use("ls")).endswith("499 (0 bytes)\n[2 more entries. Continue with offset=500.]")
    assert await use("ls", offset=500) == "500 (0 bytes)\n501 (0 bytes)"


async def test_any_text_comes_back_short_and_storable(use, root):
    (root / "odd").write_bytes(b"\xef\xbb\xbfa\r\n" + b"x" * 3_000_000 + b"\n\0\xed\xa0\x80\n")
    first, second, third = (await use("read", path="odd")).split("\n")
    assert (first, third) == ("1\ta", "3\t" + "\ufffd" * 4)
    assert len(second) < 2100
    assert "line cut" in second


@pytest.mark.parametrize(
    ("tool", "arguments", "message"),
    [
        ("read", {"path": "missing"}, "does not exist"),
        ("read", {"path": "."}, "is a folder"),
        ("read", {"path": "pipe"}, "not a regular file"),
        ("read", {"path": "loop"}, "loops"),
        ("read", {"path": "binary"}, "binary"),
        ("read", {"path": "text", "offset": 9}, "has 2 lines"),
        ("read", {"path": "a\0b"}, "NUL"),
        ("read", {"path": "x" * 5000}, "too long"),
        ("write", {"path": "pipe", "content": ""}, "not a regular file"),
        ("write", {"path": "text/a", "content": ""}, "not a folder"),
        ("write", {"path": "new/", "content": ""}, "names a folder"),
        ("edit", {"path": "text", "old_text": "= 1", "new_text": "x"}, "2 times in text, first on lines 1 and 2"),
        ("edit", {"path": "text", "old_text": "second  = 1", "new_text": "x"}, "line 2: 'second = 1'"),
        ("edit", {"path": "text", "old_text": "first", "new_text": "first"}, "the same"),
        ("edit", {"path": "text", "old_text": "", "new_text": "x"}, "empty"),
    ],
)
async def test_a_bad_call_says_what_is_wrong_and_changes_nothing(use, root, tool, arguments, message):
    os.mkfifo(root / "pipe")
    (root / "loop").symlink_to("loop")
    (root / "binary").write_bytes(b"a\0b")
    (root / "text").write_text("first = 1\nsecond = 1\n")
    with pytest.raises(HarnessError, match=message):
        await use(tool, **arguments)
    assert sorted(os.listdir(root)) == ["binary", "loop", "pipe", "text"]
    assert (root / "text").read_text() == "first = 1\nsecond = 1\n"


async def test_an_edit_keeps_every_other_byte_the_mode_and_the_link(use, root):
    (script := root / "script").write_bytes(b"\xef\xbb\xbfone\r\ntwo\nthree\r\ncaf\xe9")
    script.chmod(0o751)
    (root / "link").symlink_to("script")
    await use("edit", path="link", old_text="one\ntwo\nthree\n", new_text="1\n\\1\ntwo\nthree\n")
    assert script.read_bytes() == b"\xef\xbb\xbf1\r\n\\1\r\ntwo\nthree\r\ncaf\xe9"
    assert (script.stat().st_mode & 0o777, (root / "link").is_symlink()) == (0o751, True)


async def test_replace_all_counts_its_replacements(use, root):
    (root / "a").write_text("x\ny\ny\n")
    assert "2 places" in await use("edit", path="a", old_text="y", new_text="z", replace_all=True)
    assert (root / "a").read_text() == "x\nz\nz\n"


async def test_parallel_edits_to_one_file_all_survive(root):
    (root / "a").write_text("".join(f"<{number}>\n" for number in range(30)) + "filler\n" * 20_000)
    (root / "link").symlink_to("a")
    await asyncio.gather(
        *(tools_in(root)("edit", path=("a", "link")[n % 2], old_text=f"<{n}>", new_text="done") for n in range(30))
    )
    assert (root / "a").read_text().count("done") == 30


@pytest.mark.parametrize("path", ["../work-other/note", "out/note", "out/new/file", "dangling", "~/note"])
async def test_no_path_or_link_leads_out_of_the_workspace(use, root, path):
    (root / "out").symlink_to(root.parent / "work-other")
    (root / "dangling").symlink_to(root.parent / "work-other/new")
    for tool, arguments in (("read", {}), ("ls", {}), ("write", {"content": "x"})):
        with pytest.raises(Forbidden, match="outside"):
            await use(tool, path=path, **arguments)
    assert [(file.name, file.read_text()) for file in (root.parent / "work-other").iterdir()] == [("note", "outside")]


async def test_a_workspace_is_reached_through_a_link_to_it(use, root):
    (root.parent / "alias").symlink_to(root)
    assert await use("write", path=str(root.parent / "alias/new/a"), content="") == "Created new/a (0 bytes)."


def test_a_folder_that_becomes_a_link_after_the_check_is_not_followed(root):
    path = paths.Root(root).resolve("folder/note")
    (root / "folder").symlink_to(root.parent / "work-other")
    with pytest.raises(Invalid):
        paths.read_bytes(path, max_bytes=100)
    with pytest.raises(Invalid):
        paths.write_bytes(path, b"")


async def test_unrestricted_reaches_everything_but_the_homes(root):
    use = tools_in(root, sandbox="unrestricted")
    assert await use("read", path="../work-other/note") == "1\toutside"
    for path in (config.home / "note", config.webharness_home / "apps/a.json", str(config.home / "note").upper()):
        with pytest.raises(Forbidden, match="own files"):
            await use("read", path=str(path))


async def test_a_workspace_inside_the_home_reaches_only_itself():
    use = tools_in(config.home / "clones/one", sandbox="unrestricted")
    await use("write", path="a", content="x")
    with pytest.raises(Forbidden):
        await use("ls", path="..")


@pytest.mark.parametrize(
    "path",
    [".git/config", ".GIT/Hooks/x", "lib/.git", "a/.git/modules/b/config", "hooks/x", "bare/config", ".g\u200cit/x"],
)
async def test_gits_own_files_cannot_be_written(use, root, path):
    for folder in (".git/hooks", "bare/objects", "bare/refs"):
        (root / folder).mkdir(parents=True)
    (root / "bare/HEAD").touch()
    (root / "hooks").symlink_to(".git/hooks")
    with pytest.raises(Forbidden, match="git's own"):
        await use("write", path=path, content="x")
    with pytest.raises(Forbidden, match="git's own"):
        await use("apply_patch", patch=f"*** Begin Patch\n*** Add File: {path}\n+x\n*** End Patch")
    await use("write", path=".github/config", content="x")


async def test_a_small_image_is_shown_as_it_is_whatever_its_name(use, root):
    (root / "shot.jpg").write_bytes(data := png(Image.new("RGB", (3, 2))))
    result = await use("read", path="shot.jpg")
    assert result.value == "shot.jpg: PNG image, 3x2."
    assert result.blocks == ({"type": "image", "mimeType": "image/png", "data": base64.b64encode(data).decode()},)


@pytest.mark.parametrize("size", [(1450, 1450), (9000, 10)])
async def test_an_image_that_a_provider_would_refuse_is_made_smaller(use, root, size):
    (root / "big.png").write_bytes(png(Image.frombytes("RGB", size, random.Random(0).randbytes(size[0] * size[1] * 3))))
    (block,) = (await use("read", path="big.png")).blocks
    assert len(block["data"]) < 5_000_000
    assert max(Image.open(io.BytesIO(base64.b64decode(block["data"]))).size) <= 2000


async def test_a_damaged_image_is_refused(use, root):
    (root / "cut.png").write_bytes(png(Image.new("RGB", (50, 50)))[:200])
    with pytest.raises(Invalid, match="damaged"):
        await use("read", path="cut.png")


@pytest.fixture
def skills(root, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(user := tmp_path / "user"))
    from_windows = "\ufeff---\r\nname: ship\r\ndescription: >\r\n  Cut a\r\n  release\r\n---\r\nTag."
    for file, text in {
        root / ".claude/skills/a/SKILL.md": from_windows,
        root / ".agents/skills/plain/skill.md": "# No front matter",
        user / ".agents/skills/ship/SKILL.md": "Hidden",
        user / ".agents/skills/lint/SKILL.md": "---\ndescription: Use when: tidying\n---\nSee rules.md",
        user / ".agents/skills/lint/rules.md": "Be brief",
        tmp_path / "work-other/SKILL.md": "Outside",
    }.items():
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text(text)
    (root / ".agents/skills/out").symlink_to(tmp_path / "work-other")


async def test_skills_come_from_the_workspace_and_then_the_home(use, skills):
    assert await use("skill") == "- lint: Use when: tidying\n- plain: No front matter\n- ship: Cut a release"
    assert (await use("skill", name="ship")).endswith("---\nTag.")


async def test_a_skill_names_and_reads_its_other_files(use, skills):
    assert (await use("skill", name="lint")).endswith("reads: rules.md]")
    assert await use("skill", name="lint", file="rules.md") == "Be brief"


async def test_a_skill_reads_nothing_outside_its_folder(use, skills):
    with pytest.raises(Forbidden):
        await use("skill", name="lint", file="../ship/SKILL.md")
    with pytest.raises(NotFound, match="lint, plain, ship"):
        await use("skill", name="out")


def test_an_image_that_the_model_reads_is_sent_to_it(daemon, model):
    ((folder := daemon.folder()) / "shot.png").write_bytes(data := png(Image.new("RGB", (3, 2))))

    daemon.run(script := model.script(call("read", path="shot.png"), say("Done.")), workspace=folder)

    assert base64.b64encode(data).decode() in str(script.requests[-1].body)


def test_characters_that_cannot_be_stored_are_replaced_in_a_call(daemon, model):
    odd = call("write", r'{"path": "odd", "content": "a\ud800\u0000b"}')

    status = daemon.run(model.script(odd, call("read", path="odd"), say("Done.")), workspace=daemon.folder())

    assert (status["status"], daemon.outputs(status["run_id"])[1]) == ("completed", "1\ta\ufffd\ufffdb")


@settings(derandomize=True, deadline=None, database=None)
@given(st.text("aé\n", max_size=30), st.integers(1, 5), st.integers(2, 20))
def test_a_cap_keeps_one_end_within_both_limits_and_counts_the_rest(text, max_lines, max_bytes):
    for keep, is_end in ((truncate.head, text.startswith), (truncate.tail, text.endswith)):
        kept = keep(text, max_lines=max_lines, max_bytes=max_bytes)
        assert is_end(kept.text)
        assert bool(kept.text) == bool(text)
        assert kept.lines <= max_lines
        assert len(text.encode()) - kept.omitted_bytes == len(kept.text.encode()) <= max_bytes


async def test_writes_that_wait_for_another_process_delay_no_read(use, root):
    (root / "note").write_text("Hello.")
    asyncio.get_running_loop().set_default_executor(ThreadPoolExecutor(2))
    with home.locked("files"):
        writes = asyncio.gather(*(use("write", path=f"new{number}", content="x") for number in range(4)))
        for _ in range(10):  # By the last, every write has reached the lock.
            assert "Hello." in await asyncio.wait_for(use("read", path="note"), 10)
    await writes
    assert len(list(root.glob("new*"))) == 4
