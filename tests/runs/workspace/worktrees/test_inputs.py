"""Which commits a kept install serves."""

import sys

import pytest

from runs.workspace.worktrees.git import Change
from runs.workspace.worktrees.inputs import Sources
from tests.runs.workspace.worktrees.conftest import REPOSITORY
from tests.support.trees import sh

pytestmark = [
    pytest.mark.anyio,
    pytest.mark.skipif(sys.platform != "linux", reason="Only Linux reports what setup opens."),
]


def sources_of(folder):
    rows = map(str.split, sh(folder, "git ls-tree -r HEAD").split("\n"))
    return Sources(folder, sh(folder, "git rev-parse HEAD"), [Change(path, mode, blob) for mode, _, blob, path in rows])


@pytest.mark.parametrize(
    ("setup", "change", "is_served"),
    [
        ("cat list", "echo 2 > src/a.py; mkdir src/new; touch src/new/b.py", True),
        ("cat list", "git rm -q src/deep/b.py", True),
        ("ls -R src", "echo 2 > src/a.py", True),
        ("cat list", "echo 2 > list", False),
        ("cat list", "touch setup.py", False),
        ("cat list", "touch src/.npmrc", False),
        ("cat list", "ln -s a.py src/link.py", False),
        ("cp -r src out", "echo 2 > src/deep/b.py", False),
        ("ls src", "mkdir src/new; touch src/new/b.py", False),
        ("ln src/a.py out", "echo 2 > src/a.py", False),
        ("mv src out", "echo 2 > src/deep/b.py", False),
        ("mkdir src/made", "mkdir src/made; touch src/made/a.py", False),
        ("git describe --always", "true", False),
    ],
)
async def test_an_install_serves_only_commits_that_its_setup_cannot_tell_apart(tmp_path, setup, change, is_served):
    sh(tmp_path, f"mkdir -p src/deep; echo 1 | tee list src/a.py src/deep/b.py; {REPOSITORY}")
    before = sources_of(tmp_path)
    async with before.watched() as used:
        sh(tmp_path, setup)
    sh(tmp_path, f"git clean -qfd; git reset -q --hard; {change}; git add -A; git commit -qm Later --allow-empty")

    assert (sources_of(tmp_path).digest(used) == before.digest(used)) == is_served
