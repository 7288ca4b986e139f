"""Read a repository's state and history. These change nothing, so they need no approval where `bash` does."""

import asyncio
from typing import Annotated, Literal

from msgspec import Meta

from harness_site.errors import Invalid
from runs.toolkit import registry, truncate
from runs.toolkit.tool import Args, Call, Tier
from runs.workspace.paths import Root
from runs.workspace.sandbox import git

MAX_BLAME_LINES = 400
MAX_BLAME_COMMITS = 20

Revision = Annotated[str, Meta(max_length=200, pattern=r"^([^-\s]\S*)?$")]
Offset = Annotated[int, Meta(ge=1, description="The first line of the answer to show.")]

_FOLDERS_UNEXPANDED = ("--directory", "--no-empty-directory")
_PLAIN_DIFF = ("--no-ext-diff", "--no-textconv", "--no-color")
_reads_git = {"tier": Tier.SAFE, "workspace": True, "read_only": True, "deferred": True}


async def _git(call: Call, *arguments: str) -> str:
    done = await git(call.caller, "--literal-pathspecs", *arguments)
    if done.truncated:
        return f"{done.text}\n[Git's output was too long, and ends here. Ask for less.]"
    if done.ok:
        return done.text
    if "not a git repository" in done.error.lower():
        raise Invalid("The workspace is not in a git repository. Use ls, glob and grep.", code="not_a_repository")
    raise Invalid(f"git failed: {done.error}", code="git_failed")


async def _path(call: Call, name: str) -> str:
    root = Root.of(call.caller)
    return root.show(await asyncio.to_thread(root.resolve, name))


def _page(text: str, offset: int) -> str:
    lines = text.removesuffix("\n").split("\n")
    if offset > len(lines):
        raise Invalid(f"The answer has {len(lines):,} lines. Give an offset up to that.")
    kept = truncate.head("\n".join(lines[offset - 1 :]))
    if not kept.omitted_bytes:
        return kept.text
    last = offset + kept.lines - 1
    rest = f"Continue with offset {last + 1}, or ask for less." if last < len(lines) else "The last was cut."
    return kept.text.removesuffix("\n") + f"\n[Lines {offset:,}-{last:,} of {len(lines):,}. {rest}]"


class StatusArgs(Args):
    offset: Offset = 1


@registry.tool(tags=("git", "status"), **_reads_git)
async def git_status(call: Call, args: StatusArgs) -> str:
    """Show the branch and the changed files. The first column is what is staged, the second what is not; ?? is new."""
    text = await _git(call, "status", "--short", "--branch", "--untracked-files=normal", "--", ".")
    return _page(text if text.count("\n") > 1 else text + "Nothing has changed.", args.offset)


class DiffArgs(Args):
    path: Annotated[str, Meta(description="Only this file or folder.")] = "."
    staged: Annotated[bool, Meta(description="Only what is staged.")] = False
    target: Annotated[Revision, Meta(description="A commit to compare with, or a range like main...HEAD.")] = ""
    stat: Annotated[bool, Meta(description="Only count each file's changed lines.")] = False
    offset: Offset = 1


@registry.tool(
    tags=("git", "diff"),
    description=f"Show uncommitted changes, staged or not, or those since a commit. {truncate.LIMITS} at a time.",
    **_reads_git,
)
async def git_diff(call: Call, args: DiffArgs) -> str:
    path = await _path(call, args.path)
    untracked = await _git(call, "ls-files", "--others", "--exclude-standard", *_FOLDERS_UNEXPANDED, "--", path)
    # Before the first commit there is no HEAD, and everything is new.
    base = args.target or (await _git(call, "rev-parse", "--revs-only", "HEAD")).strip()
    base = base or (await _git(call, "hash-object", "-t", "tree", "--stdin")).strip()
    options = [*_PLAIN_DIFF, "--relative", *["--cached"] * args.staged, *["--stat=160"] * args.stat]
    text = await _git(call, "diff", *options, base, "--", path) or "No changes.\n"
    if (new := untracked.splitlines()) and not args.staged and ".." not in args.target:
        others = f" and {len(new) - 20:,} more" if len(new) > 20 else ""
        text += f"[Untracked, and so not shown: {', '.join(new[:20])}{others}]"
    return _page(text, args.offset)


class LogSearchArgs(Args):
    query: Annotated[str, Meta(min_length=1, max_length=1000, description="Literal text.")]
    mode: Annotated[
        Literal["both", "message", "content"],
        Meta(description="Look in commit messages, in any case, or for commits that added or removed the text."),
    ] = "both"
    path: Annotated[str, Meta(description="Only commits that touch this file or folder.")] = "."
    limit: Annotated[int, Meta(ge=1, le=200, description="The most commits of each kind.")] = 20


@registry.tool(tags=("git", "history", "log", "search", "introduced"), **_reads_git)
async def git_log_search(call: Call, args: LogSearchArgs) -> str:
    """Search git history for commits by their message, or for when a piece of code was added or removed."""
    path = await _path(call, args.path)
    # A pathspec would leave out empty commits and merges.
    scope = [] if path == "." else [path]
    searches = {
        "message": ("Commits whose message has it", "--fixed-strings", "--regexp-ignore-case", f"--grep={args.query}"),
        "content": ("Commits that added or removed it", f"-S{args.query}"),
    }
    log = ("log", *_PLAIN_DIFF, "--no-show-signature", "--format=%h %as %an: %s", f"--max-count={args.limit + 1}")
    sections = []
    for mode, (title, *options) in searches.items():
        if args.mode in (mode, "both"):
            commits = (await _git(call, *log, *options, "--", *scope)).split("\n")[:-1]
            if len(commits) > args.limit:
                commits[-1] = "[There are older ones. Raise limit, or give a path.]"
            sections.append("\n".join([f"{title}:", *(commits or ["(none)"])]))
    return _cut("\n\n".join(sections))


class BlameArgs(Args):
    path: str
    start_line: Annotated[int, Meta(ge=1)] = 1
    end_line: Annotated[int, Meta(ge=1, description=f"At most {MAX_BLAME_LINES} lines are shown.")] | None = None


@registry.tool(tags=("git", "history", "blame", "author", "wrote"), **_reads_git)
async def git_blame_context(call: Call, args: BlameArgs) -> str:
    """Show who last changed each line of a file and when, with those commits' messages, which say why."""
    if args.end_line and args.end_line < args.start_line:
        raise Invalid("end_line is before start_line. Swap them.")
    last = args.start_line + MAX_BLAME_LINES - 1
    span = f"-L{args.start_line},{min(args.end_line or last, last)}"
    blame = await _git(
        call, "blame", "--no-textconv", "--root", "--date=short", span, "--", await _path(call, args.path)
    )
    lines = blame.split("\n")[:-1]
    if len(lines) == MAX_BLAME_LINES and args.end_line != last:
        blame += f"[For more, continue with start_line {last + 1}.]\n"
    # Lines that are not committed yet have a hash of zeros.
    commits = [commit for commit in dict.fromkeys(line.split()[0].lstrip("^?*") for line in lines) if commit.strip("0")]
    if not commits:
        return _cut(blame)
    show = ("show", "--no-patch", "--no-show-signature", "--format=%h %as %an%n%w(0,4,4)%B")
    messages = await _git(call, *show, *commits[:MAX_BLAME_COMMITS], "--")
    if others := commits[MAX_BLAME_COMMITS:]:
        messages += f"[{len(others)} more commits. Ask for fewer lines.]"
    return _cut(f"{blame}\n{messages}")


def _cut(text: str) -> str:
    kept = truncate.head(text)
    note = f"\n[Cut at {truncate.LIMITS}. Ask for less.]" if kept.omitted_bytes else ""
    return kept.text.rstrip("\n") + note
