import html
import math
import re

from hypothesis import given
from hypothesis import strategies as st

from harness_site.text import printable
from runs.admin.diffs import Line, diff_files, lines_html
from runs.admin.patches import arguments_html


def test_a_diffs_lines_that_look_like_headers_are_lines():
    patch = "diff --git a/a b.md b/a b.md\n--- a/a b.md\n+++ b/a b.md\n@@ -7,2 +7,2 @@\n--- rule\n+++ more\n same\n"
    [file] = diff_files(patch)
    assert (file.path, file.added, file.removed, file.lines[-1]) == ("a b.md", 1, 1, Line(" ", "same", 8, 8))


def test_a_name_that_git_quotes_is_shown_plainly():
    assert diff_files(r'diff --git "a/é \"b\"\\.txt" "b/é \"b\"\\.txt"')[0].path == 'é "b"\\.txt'


def test_a_carriage_return_is_shown_only_where_lines_differ_in_it():
    assert r"<mark>\r</mark>" in lines_html("a", [Line("-", "one two"), Line("+", "one two\r")], math.inf)
    assert r"\r" not in lines_html("a", [Line("-", "one\r"), Line("+", "two\r")], math.inf)


@given(
    st.sampled_from(["a.py", "a.html", "a.md", "a.yaml", "Makefile"]),
    st.lists(st.builds(Line, st.sampled_from("+- "), st.text("ab \t\"'<>&#=:\x1b\u202e\ufeff`", max_size=12))),
    st.sampled_from([0, math.inf]),
)
def test_colours_and_marks_never_change_a_lines_text(path, lines, deadline):
    shown = re.findall("<code>(.*?)</code>", lines_html(path, lines, deadline))
    assert [html.unescape(re.sub("<.*?>", "", each)) for each in shown] == [printable(line.text) for line in lines]


def test_an_approval_shows_every_argument_and_escapes_control_characters():
    shown = arguments_html("harness.bash", {"command": "ls \u202e; rm x\r", "unsandboxed": True})
    assert r"ls \u202e; rm x\r" in shown
    assert "unsandboxed <code>true</code>" in shown
