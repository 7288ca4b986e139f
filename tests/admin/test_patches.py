from runs.admin.patches import arguments_html, diff_files


def test_a_diffs_lines_that_look_like_headers_are_lines():
    patch = "diff --git a/a b.md b/a b.md\n--- a/a b.md\n+++ b/a b.md\n@@ -7,2 +7,2 @@\n--- rule\n+++ more\n same\n"
    [file] = diff_files(patch)
    assert (file.path, file.added, file.removed) == ("a b.md", 1, 1)
    assert 'data-lines="    8     8"><b> </b>same' in file.html


def test_an_approval_shows_every_argument_and_spells_out_what_could_hide_one():
    shown = arguments_html("harness.bash", {"command": "ls \u202e; rm x\r", "unsandboxed": True})
    assert r"ls \u202e; rm x\r" in shown
    assert "unsandboxed <code>true</code>" in shown
