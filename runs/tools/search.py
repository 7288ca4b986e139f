"""`glob`, and what `grep` shares with it. Git does the walking, in a repository or not, so ignore files count."""

import asyncio
import os
import re
from fnmatch import fnmatchcase
from itertools import islice
from pathlib import Path
from typing import Annotated

from msgspec import Meta

from harness_site import home
from harness_site.auth.caller import Caller
from harness_site.config import MIB, config
from harness_site.errors import Invalid, NotFound, TooLarge
from harness_site.text import clean
from runs.toolkit import registry, truncate
from runs.toolkit.tool import Args, Call, Tier
from runs.workspace.paths import Root
from runs.workspace.sandbox import Finished, git

MAX_FILES = 500
MAX_ALTERNATIVES = 64

_BRACES = re.compile(r"\{([^{}]*,[^{}]*)\}")
WILDCARD = re.compile(r"[*?\[{\\]")
IGNORED_HINT = " Ignored files were left out; include_ignored searches them too."


class GlobArgs(Args):
    pattern: Annotated[
        str, Meta(min_length=1, max_length=1000, description="Like src/**/*.{ts,tsx}. With no slash, at any depth.")
    ]
    path: str = "."
    include_ignored: bool = False


@registry.tool(
    tier=Tier.SAFE,
    tags=("files", "search", "find"),
    workspace=True,
    read_only=True,
    description="Find files by name. Respects .gitignore.",
)
async def glob(call: Call, args: GlobArgs) -> str:
    root = Root.of(call.caller)
    pattern = f"{args.pattern}**" if args.pattern.endswith("/") else args.pattern
    # The folders before the first wildcard are a path like any other, which may be absolute.
    start, slash, _ = WILDCARD.split(pattern)[0].rpartition("/")
    folder = await asyncio.to_thread(existing_path, root, os.path.join(args.path, start + slash))
    if not await asyncio.to_thread(folder.is_dir):
        raise Invalid(f"{root.show(folder)} is a file. Give a folder, or read the file.")
    patterns = alternatives(pattern[len(start + slash) :] if "/" in pattern else f"**/{pattern}")
    names = await _files(call.caller, folder, patterns, include_ignored=args.include_ignored)

    def choose() -> list[str]:
        split = [each.split("/") for each in patterns]
        matching = (name for name in sorted(names) if any(_matches(name.split("/"), parts) for parts in split))
        prefix = f"{root.show(folder).rstrip('/')}/".removeprefix("./")
        return [prefix + clean(name) for name in islice(matching, MAX_FILES + 1)]

    if not (found := await asyncio.to_thread(choose)):
        return f"No files match {args.pattern}." + IGNORED_HINT * (not args.include_ignored)
    return listing_of(found, MAX_FILES, more=False, advice="Narrow the pattern or the path.")


async def _files(caller: Caller, folder: Path, patterns: list[str], *, include_ignored: bool) -> list[str]:
    """The files under a folder whose name may match. Git stops at a nested repository, so this recurses into it."""
    wanted = {f":(glob)**/{pattern.rpartition('/')[2]}" for pattern in patterns}
    ignoring = [] if include_ignored else ["--exclude-standard"]
    listing = ["ls-files", "-z", "--others", *ignoring, "--", ":(glob)**/", *wanted]
    # With an empty index every file counts as untracked, and what is on the disk is all that is listed.
    variables = {"GIT_INDEX_FILE": str(config.home / "cache/no-index")}
    done = await git(caller, *listing, folder=folder, variables=variables, max_output_bytes=64 * MIB)
    if done.exit_code == 128:
        empty = await asyncio.to_thread(_empty_repository)
        top = caller.workspace if folder.is_relative_to(caller.workspace) else str(folder)
        variables |= {"GIT_DIR": str(empty), "GIT_WORK_TREE": top}
        done = await git(
            caller, *listing, folder=folder, variables=variables, read_paths=[empty], max_output_bytes=64 * MIB
        )
    if not done.ok:
        raise search_failure(done)
    names = os.fsdecode(done.stdout).split("\0")[:-1]
    files = [name for name in names if name[-1] != "/"]
    for nested in (name for name in names if name[-1] == "/" and name != "./"):
        files += [
            nested + name for name in await _files(caller, folder / nested, patterns, include_ignored=include_ignored)
        ]
    return files


def _empty_repository() -> Path:
    """`git ls-files` requires a repository."""
    folder = home.path("cache") / "empty.git"
    if not (folder / "HEAD").exists():
        for name in ("objects", "refs"):
            (folder / name).mkdir(parents=True, exist_ok=True)
        home.write_private(folder / "HEAD", "ref: refs/heads/main\n")
    return folder


def alternatives(pattern: str) -> list[str]:
    patterns = [pattern]
    while braces := next(filter(None, map(_BRACES.search, patterns)), None):
        patterns.remove(whole := braces.string)
        patterns += [whole[: braces.start()] + choice + whole[braces.end() :] for choice in braces[1].split(",")]
        if len(patterns) > MAX_ALTERNATIVES:
            raise TooLarge(f"A glob's braces may give {MAX_ALTERNATIVES} alternatives. Use a wildcard.")
    if any(".." in each.split("/") for each in patterns):
        raise Invalid("A glob cannot go up with .. here. Name the folder in path.")
    return patterns


def _matches(names: list[str], parts: list[str]) -> bool:
    reached = {0}  # How many of the names the parts so far can have matched.
    for part in parts:
        if part == "**":
            reached = set(range(min(reached), len(names) + 1))
        elif not (reached := {at + 1 for at in reached if at < len(names) and fnmatchcase(names[at], part)}):
            return False
    return len(names) in reached


def existing_path(root: Root, name: str) -> Path:
    path = root.resolve(name)
    if not os.path.exists(path):
        raise NotFound(f"{root.show(path)} does not exist. List its folder to see what does.", code="file_not_found")
    return path


def search_failure(done: Finished) -> Invalid:
    reason = "there are too many files" if done.truncated else done.error
    return Invalid(f"The search failed: {reason}. Try a narrower path.", code="search_failed")


def listing_of(lines: list[str], limit: int, *, more: bool, advice: str) -> str:
    kept = truncate.head("\n".join(lines[:limit]))
    text = kept.text.removesuffix("\n")
    if more or kept.omitted_bytes or len(lines) > limit:
        return f"{text}\n[These are the first {kept.lines:,} lines, and there are more. {advice}]"
    return text
