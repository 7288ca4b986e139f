"""Commit what the agent left in a clone, and remove what a check left there."""

from pathlib import PurePosixPath

from runs.models import Run
from runs.workspace.worktrees.clones import Clone
from runs.workspace.worktrees.git import Git, listing

DEPENDENCY_FOLDERS = (
    *("node_modules", ".venv", "venv", "site-packages", ".tox", ".nox", ".gradle", ".terraform", ".next"),
    *("__pycache__", ".pytest_cache", ".mypy_cache", ".ruff_cache"),
)
_WANTED = (".", *(f":(exclude,glob)**/{name}/**" for name in DEPENDENCY_FOLDERS))


async def _stage(git: Git) -> None:
    # Of a repository that the agent made in the clone, git would deliver a bare link and none of the files.
    entered: set[str] = set()
    while True:
        new = await git.names("ls-files", "--others", "--exclude-standard", *_WANTED)
        if not (nested := {path for path in new if path.endswith("/")} - entered):
            break
        entered |= nested
        # Git enters a nested repository only if it has an entry inside. These then show as deleted.
        entries = listing(f"100644 {'1' * 40}\t{path}.harness-placeholder" for path in nested)
        await git("update-index", "--replace", "-z", "--index-info", stdin=entries)
    await git("add", "--all", *_WANTED)
    await git("add", "--update", ".")
    # Git lists what is inside a folder only if it tracks something there, and then that is source, whatever its name.
    rest = await git.names("ls-files", "--others", "--exclude-standard", "--directory")
    if source := [
        path
        for path in rest
        if PurePosixPath(path).name not in DEPENDENCY_FOLDERS and set(path.split("/")) & set(DEPENDENCY_FOLDERS)
    ]:
        await git("--literal-pathspecs", "add", "--", *source)


async def commit_rest(run: Run, message: str) -> str:
    clone = Clone.of(run)
    git = Git.at(run, clone.path, origin=run.workspace)
    await _stage(git)
    if await git("diff", "--cached", "--name-only"):
        await git("commit", "--quiet", "--no-gpg-sign", "--cleanup=whitespace", "--file=-", stdin=message.encode())
    clone.state.commit = await git("rev-parse", "HEAD")
    clone.save()
    return clone.state.commit


def check_begin(run: Run) -> None:
    clone = Clone.of(run)
    clone.state.is_checking = True
    clone.save()


async def check_clean_up(run: Run) -> list[str]:
    """Go back to the commit on which a check began, if one did. Returns the tracked files that it changed."""
    clone = Clone.of(run)
    if not clone.state.is_checking:
        return []
    git = Git.at(run, clone.path, origin=run.workspace)
    changed = await git.names("diff", "--name-only", "--no-renames", "--diff-filter=a", clone.state.commit, "--")
    await git("reset", "--quiet", "--hard", clone.state.commit)
    await git("clean", "--quiet", "-ffd", *(f"--exclude={name}" for name in DEPENDENCY_FOLDERS))
    clone.state.is_checking = False
    clone.save()
    return changed
