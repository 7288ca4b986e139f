"""Reading `.harness.toml`."""

import pytest

from harness_site.errors import HarnessError, Invalid
from runs.shapes import Project
from runs.workspace.project import project_read
from tests.support.trees import sh

CLEAN = '# Für Harness\nsetup = """\nnpm ci\nmake\n"""\ncheck = "npm test"\ncopy = [\n  ".env.test",\n]\n'


@pytest.mark.parametrize(
    "saved", [CLEAN, "\ufeff" + CLEAN, CLEAN.replace("\n", "\r\n"), "\ufeff" + CLEAN.replace("\n", "\r\n").rstrip()]
)
def test_a_bom_and_crlf_read_like_a_clean_file(tmp_path, saved):
    (tmp_path / ".harness.toml").write_bytes(saved.encode())
    assert project_read(str(tmp_path)) == Project("npm ci\nmake", "npm test", (".env.test",))


def test_the_file_is_read_from_the_top_of_the_repository(tmp_path):
    sh(tmp_path, "git init -q; mkdir app")
    assert project_read(str(tmp_path / "app")) == Project()
    (tmp_path / ".harness.toml").write_text('check = "make"')
    assert project_read(str(tmp_path / "app")).check == "make"


@pytest.mark.parametrize("ending", [b"\n", b"\r\n"])
@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (b'setup = """\nchek = 1\n"""\n\nchek = "x"\n', "line 5: unknown key 'chek'"),
        (b'check = "x"\n[sandbox]\nnetwork = true\n', "line 2: unknown key 'sandbox'"),
        (b'# A list\ncheck = [\n"a",\n]\n', "line 2: check must be a command in quotes"),
        (b'\ncopy = ".env"', "line 2: copy must be a list"),
        (b'check = "npm\xc2\xa0test"', "line 1: check has a no-break space"),
        (b'copy = ["a", "../b"]', "line 1: copy takes paths inside the repository"),
        (b'copy = ["/etc/passwd"]', "line 1: copy takes paths inside the repository"),
        (b'copy = [".GIT/config"]', "line 1: copy takes paths inside the repository"),
        (b'setup = "a"\ncheck = npm test\n', "line 2: this is not valid TOML"),
        (b'setup = "a"\ncopy = [\n', "line 2: this is not valid TOML"),
        (b'setup = "a"\n# caf\xe9\n', "line 2: this is not UTF-8"),
    ],
)
def test_a_mistake_is_named_with_its_line(tmp_path, text, expected, ending):
    (tmp_path / ".harness.toml").write_bytes(text.replace(b"\n", ending))
    with pytest.raises(Invalid, match=expected):
        project_read(str(tmp_path))


def test_a_link_to_a_file_outside_is_not_read(tmp_path):
    sh(tmp_path, "mkdir app; echo 'check = \"x\"' > other; ln -s ../other app/.harness.toml")
    with pytest.raises(HarnessError, match="leads outside"):
        project_read(str(tmp_path / "app"))
