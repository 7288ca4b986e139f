"""Make a conversation's clone."""

import asyncio
import shutil
from pathlib import Path

from harness_site.auth.caller import Caller
from harness_site.db import db
from harness_site.errors import Invalid
from runs.models import Run
from runs.workspace.changes import storage
from runs.workspace.sandbox.programs import Options
from runs.workspace.sandbox.repository import repository_of
from runs.workspace.worktrees.clones import Clone, latest_branch
from runs.workspace.worktrees.git import Git


async def clone_enter(run: Run) -> Caller:
    """The run's caller, moved into the clone, which is made if this is the first time."""
    git, clone = Git.at(run, run.workspace), Clone.of(run)
    repository = await asyncio.to_thread(repository_of, run.workspace)
    if not repository or not await git("rev-parse", "--revs-only", "HEAD"):
        raise Invalid(
            f"workspace_type worktree needs a git repository with a commit, and {run.workspace} is not in one. "
            "Commit there first, or leave workspace_type out.",
            code="not_a_repository",
        )
    inside = Path(run.workspace).relative_to(repository.top)
    if not clone.path.exists():
        # Made under another name, so that a crash leaves no half of a clone.
        draft = await asyncio.to_thread(storage.folder_of, run.conversation_id) / "draft"
        await asyncio.to_thread(shutil.rmtree, draft, ignore_errors=True)
        draft.mkdir()
        branch = await db(latest_branch, run) or f"harness/{run.id}"
        delivered = await git("for-each-ref", "--format=%(objectname)", f"refs/heads/{branch}")
        there: Options = {"write_paths": [draft], "folder": draft}
        await git("clone", "--quiet", "--shared", "--no-checkout", "--template=", repository.top, ".", **there)
        await git("checkout", "--quiet", "--force", "-B", branch, delivered or "HEAD", **there)
        clone.state.start = await git("rev-parse", "HEAD", **there)
        clone.save()
        draft.rename(clone.path)
    if (workspace := clone.path / inside) != workspace.resolve():
        raise Invalid(f"{inside} is a link in the repository's commit. Start the run at {repository.top}.")
    workspace.mkdir(parents=True, exist_ok=True)
    return run.caller.replace(workspace=str(workspace), origin=run.workspace)
