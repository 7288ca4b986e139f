"""The record's reading of ignore files, against git's own; and the files that a command's text names."""

import os
import random

import pytest

from runs.workspace.changes.naming import in_command
from runs.workspace.sandbox.keeper.ignores import Ignores, Tree
from tests.support.trees import sh

NAMES = ["a", "b", "ab", "a.o", "b c", "#a", "!a", "[a]", "A1"]
PIECES = [*NAMES, "*", "**", "a*", "*.o", "?", "[ab]", "[!a]*", r"\#a", r"\!a", r"\[a]", "[[:upper:]][0-9]", "a**b"]


def test_the_files_that_count_are_those_that_git_does_not_ignore(tmp_path):
    chance = random.Random(1)
    folders = ["", *(f"{a}/" for a in NAMES[:3]), *(f"{a}/{b}/" for a in NAMES[:3] for b in NAMES[:2])]
    for folder in folders:
        (tmp_path / folder).mkdir(exist_ok=True)
    for path in (tmp_path / folder / name for folder in folders for name in NAMES):
        path.touch()
    sh(tmp_path, "git init -q; git add a/a/a.o b/A1")
    top = str(tmp_path)
    tree = Tree(workspace=top, top=top, git_dir="", users_rules="", hidden=[], git="git")

    def rule():
        body = "/".join(chance.choices(PIECES, k=chance.choice([1, 1, 1, 2, 2, 3])))
        return chance.choice(["", "", "!", "/", "!/"]) + body + chance.choice(["", "", "/", "  ", "\r"])

    for _ in range(40 * int(os.environ.get("TEST_SEEDS", "1"))):
        rules = {
            file: "\n".join(rule() for _ in range(4)) for file in (".gitignore", "a/.gitignore", ".git/info/exclude")
        }
        for file, text in rules.items():
            (tmp_path / file).write_text(chance.choice(["", "\ufeff"]) + text)
        gits = sh(tmp_path, "git -c core.excludesFile= ls-files -z --cached --others --exclude-standard").split("\0")[
            :-1
        ]
        ours = [path for path, _, left_out in Ignores(tree).walk(top) if left_out == ""]
        assert {path[len(top) + 1 :] for path in ours} - {folder[:-1] for folder in folders} == set(gits), rules


@pytest.mark.parametrize(
    ("command", "written", "others"),
    [
        ("cat a | sort > b 2>&1; pytest c", ["b"], ["a", "c", "1"]),
        ("cd src && sed -i 's/a/b/' *.py; sed s/a/b/ x", ["src/m.py"], ["m.py", "src/x", "src/deep/m.py"]),
        ("rm -rf build 'my file'; cp -r a b", ["build/x/y", "my file", "b/z"], ["a", "builds"]),
        ("cat > a <<'END'\nrm b; it's > c\nEND\ntouch d", ["a", "d"], ["b", "c"]),
        ("for n in 1 2; do echo > out/f$n.txt; rm $n; done", ["out/f1.txt"], ["1", "out/g"]),
        ("echo 'a > b' \">\" c; grep -r x . # > d", [], ["b", "c", "d"]),
        ("[[ a > b ]]; rm -rf . $(ls)", [], ["b", "x"]),
    ],
)
def test_a_command_names_only_the_files_that_it_writes(command, written, others):
    named = in_command("/w", command)
    assert [name for name in (*written, *others) if named.has(f"/w/{name}")] == written
