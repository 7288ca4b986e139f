import difflib
import shutil
import subprocess
from contextlib import suppress

import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from harness_site.errors import HarnessError
from runs.workspace.patch.apply import patched
from runs.workspace.patch.parse import parse
from runs.workspace.textfile import split_lines
from tests.support.file_tools import tools_in
from tests.support.trees import tree

pytestmark = pytest.mark.anyio
quick = settings(derandomize=True, deadline=None, database=None, max_examples=200)


def envelope(*lines):
    return "\n".join(["*** Begin Patch", *lines, "*** End Patch"])


def result_of(text, patch):
    (file,) = parse(patch)
    return patched(text, file.hunks, "f")


async def test_the_envelope_form_adds_moves_updates_and_deletes(tmp_path):
    (tmp_path / "app.py").write_bytes(b"\xef\xbb\xbfdef a():\r\n    pass\r\n\r\ndef b():\r\n    pass\r\n")
    (tmp_path / "app.py").chmod(0o755)
    (tmp_path / "old").touch()
    patch = envelope(
        *("*** Update File: app.py", "*** Move to: src/main.py", "@@ def b():", "-    pass", "+    return 1", ""),
        *("*** Add File: notes", "+one", "", "+two", "*** Delete File: old"),
    )
    answer = await tools_in(tmp_path)("apply_patch", patch=patch)
    assert answer == "Applied the patch:\nmoved app.py to src/main.py\nadded notes\ndeleted old"
    after = tree(tmp_path)
    assert set(after) == {"src", "src/main.py", "notes"}
    assert after["src/main.py"] == (b"\xef\xbb\xbfdef a():\r\n    pass\r\n\r\ndef b():\r\n    return 1\r\n", 0o100755)
    assert after["notes"][0] == b"one\n\ntwo\n"


async def test_what_git_diff_prints_is_applied_exactly(tmp_path):
    (ours := tmp_path / "ours").mkdir()
    for name in ("edited", "gone", "moved", "run me", "café"):
        (ours / name).write_text(f"{name}\n" * 9)
    shutil.copytree(ours, theirs := tmp_path / "theirs")
    script = """git init -q; git add -A; before=$(git write-tree); printf end >> edited; rm gone; mv moved 'new name'
        chmod +x 'run me'; echo more >> café; touch empty; printf 'a\\r\\n' > dos
        git add -A; git diff --cached $before"""
    patch = subprocess.check_output(["sh", "-c", script], cwd=theirs).decode()
    await tools_in(ours)("apply_patch", patch=patch)
    assert tree(ours) == tree(theirs)


@pytest.mark.parametrize(
    ("last", "message"),
    [
        (["*** Update File: b", "-nope", "+x"], "does not match"),
        (["*** Update File: b", "-same", "+x"], "line 1 and at line 2"),
        (["*** Update File: b", "@@ def f():", "-same"], "not a line"),
        (["*** Update File: b", " same", "lost its space", "+x"], "Line 10"),
        (["*** Update File: missing", "+x"], "does not exist"),
        (["*** Add File: b", "+x"], "already exists"),
        (["*** Update File: a", "*** Move to: b"], "already exists"),
        (["*** Delete File: link"], "is a link"),
        (["*** Add File: ../out", "+x"], "outside"),
        (["*** Add File: new/file/under", "+found only while writing"], "not a folder"),
    ],
)
async def test_one_bad_part_leaves_every_file_as_it_was(tmp_path, last, message):
    (tmp_path / "a").write_text("one\n")
    (tmp_path / "b").write_text("same\nsame\n")
    (tmp_path / "link").symlink_to("b")
    before = tree(tmp_path)
    patch = envelope("*** Update File: a", "@@", "-one", "+two", "*** Add File: new/file", "+x", *last)
    with pytest.raises(HarnessError, match=f"{message}.*No file was changed"):
        await tools_in(tmp_path)("apply_patch", patch=patch)
    assert tree(tmp_path) == before


@pytest.mark.parametrize(
    "patch", ["", "fix it", "*** Begin Patch\n*** Add File: a\n+cut o", "--- a\n+++ a\n@@\n x\ny\n+z"]
)
def test_a_patch_that_is_cut_off_or_is_not_a_patch_is_refused(patch):
    with pytest.raises(HarnessError) as refusal:
        parse(patch)
    assert refusal.value.code == "invalid_patch"


def test_wrong_numbers_fences_crlf_and_lost_spaces_are_accepted():
    patch = "```diff\n--- f\n+++ f\n@@ -40,1 +40,9 @@\n a\n\n-b\n+c\n```\n".replace("\n", "\r\n")
    assert result_of("x\na  \n\nb", patch) == "x\na  \n\nc"


LINES = st.lists(st.sampled_from(["a", "b", "", " a", "-- x", "++ y", "@@", "- ", "\\", "\f\u2028", "*** End Patch"]))


@quick
@given(LINES, LINES, st.sampled_from(["\n", "\r\n"]), st.integers(0, 3))
def test_a_diff_of_two_texts_turns_one_into_the_other(old, new, ending, context):
    old, new = ending.join(old), ending.join(new)
    assume(old != new)
    lines = difflib.unified_diff(split_lines(old), split_lines(new), "a/f", "b/f", n=context)
    patch = "".join(line if line.endswith("\n") else f"{line}\n\\ No newline at end of file\n" for line in lines)
    assert result_of(old, patch) == new


@quick
@given(st.lists(st.sampled_from(" -+"), min_size=1), st.sampled_from(["\n", "\r\n"]))
def test_an_envelope_changes_only_the_lines_that_it_marks(signs, ending):
    lines = [" first", *(f"{sign}line {number}" for number, sign in enumerate(signs))]
    old, new = ("".join(line[1:] + ending for line in [" top", *lines, " end"] if line[0] != out) for out in "+-")
    assert result_of(old, envelope("*** Update File: f", "@@", *lines)) == new


PIECES = ["*** Begin Patch", "*** End Patch", "*** Update File: f", "*** End of File", "--- a/f\n+++ b/f\n@@ -1 +1 @@"]
PIECES += ["diff --git a/f b/f", 'rename to "\\377"', "@@", "@@ a", "@@ -9,0 +1 @@", " a", "-a", "+b", "", "\\", "x"]


@quick
@given(st.lists(st.sampled_from(PIECES)), st.sampled_from(["", "a", "a\na\n"]), st.booleans())
def test_any_malformed_patch_is_applied_or_refused_with_a_message(pieces, text, wrap):
    with suppress(HarnessError):
        for file in parse(envelope("*** Update File: f", *pieces) if wrap else "\n".join(pieces)):
            assert set(patched(text, file.hunks, "f").splitlines()) <= {"a", "b", "", "-- a/f", "++ b/f"}
