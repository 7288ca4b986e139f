"""Find files by name and by content. Git does the walking, in a repository or not, so ignore files count."""

import asyncio
import os
import re
from collections.abc import Iterator
from fnmatch import fnmatchcase
from itertools import islice
from pathlib import Path
from typing import Annotated

from msgspec import Meta

from harness_site import home
from harness_site.auth.caller import Caller
from harness_site.config import MIB, config
from harness_site.errors import Invalid, NotFound, TooLarge
from harness_site.text import excerpt
from runs.toolkit import registry, truncate
from runs.toolkit.tool import Args, Call, Tier
from runs.workspace import paths, textfile
from runs.workspace.paths import Root
from runs.workspace.sandbox import Finished, git

MAX_FILES = 500
MAX_LINE_CHARACTERS = 500
MAX_ALTERNATIVES = 64

Folder = Annotated[str, Meta(description="Where to search. Default: the whole workspace.")]
IncludeIgnored = Annotated[bool, Meta(description="Also search what .gitignore leaves out, such as dependencies.")]

_BRACES = re.compile(r"\{([^{}]*,[^{}]*)\}")
_WILDCARD = re.compile(r"[*?\[{\\]")
# With --column, only a matching line has the third field. A line of context has two.
_GREP_LINE = re.compile(rb"(--\n)?([^\0]+)\0(\d+)\0(?:(\d+)\0)?(.*)\n")
_IGNORED_HINT = " Ignored files were left out; include_ignored searches them too."


class GlobArgs(Args):
    pattern: Annotated[
        str, Meta(min_length=1, max_length=1000, description="Like src/**/*.{ts,tsx}. With no slash, at any depth.")
    ]
    path: Folder = "."
    include_ignored: IncludeIgnored = False


@registry.tool(
    tier=Tier.SAFE,
    tags=("files", "search", "find"),
    workspace=True,
    read_only=True,
    description=f"Find files whose path matches a glob. Lists up to {MAX_FILES}, sorted, and respects .gitignore.",
)
async def glob(call: Call, args: GlobArgs) -> str:
    root = Root.of(call.caller)
    pattern = f"{args.pattern}**" if args.pattern.endswith("/") else args.pattern
    # The folders before the first wildcard are a path like any other, which may be absolute.
    start, slash, _ = _WILDCARD.split(pattern)[0].rpartition("/")
    folder = await asyncio.to_thread(_existing, root, os.path.join(args.path, start + slash))
    if not await asyncio.to_thread(folder.is_dir):
        raise Invalid(f"{root.show(folder)} is a file. Give a folder, or read the file.")
    patterns = _alternatives(pattern[len(start + slash) :] if "/" in pattern else f"**/{pattern}")
    names = await _files(call.caller, folder, patterns, include_ignored=args.include_ignored)

    def choose() -> list[str]:
        split = [each.split("/") for each in patterns]
        matching = (name for name in sorted(names) if any(_matches(name.split("/"), parts) for parts in split))
        return [root.show(folder / name) for name in islice(matching, MAX_FILES + 1)]

    if not (found := await asyncio.to_thread(choose)):
        return f"No files match {args.pattern}." + _IGNORED_HINT * (not args.include_ignored)
    return _listing(found, MAX_FILES, more=False, advice="Narrow the pattern or the path.")


async def _files(caller: Caller, folder: Path, patterns: list[str], *, include_ignored: bool) -> list[str]:
    """The files under a folder whose name may match. Git stops at a nested repository, so this goes on there."""
    wanted = {f":(glob)**/{pattern.rpartition('/')[2]}" for pattern in patterns}
    listing = [
        "ls-files",
        "-z",
        "--others",
        *["--exclude-standard"] * (not include_ignored),
        "--",
        ":(glob)**/",
        *wanted,
    ]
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
        raise _failure(done)
    names = os.fsdecode(done.stdout).split("\0")[:-1]
    files = [name for name in names if name[-1] != "/"]
    for nested in (name for name in names if name[-1] == "/" and name != "./"):
        files += [
            nested + name for name in await _files(caller, folder / nested, patterns, include_ignored=include_ignored)
        ]
    return files


def _empty_repository() -> Path:
    """`git ls-files` insists on a repository."""
    folder = home.path("cache") / "empty.git"
    if not (folder / "HEAD").exists():
        for name in ("objects", "refs"):
            (folder / name).mkdir(parents=True, exist_ok=True)
        home.write_private(folder / "HEAD", "ref: refs/heads/main\n")
    return folder


def _alternatives(pattern: str) -> list[str]:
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


class GrepArgs(Args):
    pattern: Annotated[
        str, Meta(min_length=1, max_length=10_000, description="A Perl-style regular expression, within one line.")
    ]
    path: Annotated[str, Meta(description="A file or folder. Default: the whole workspace.")] = "."
    glob: Annotated[str, Meta(max_length=1000, description="Only files that match, like *.{c,h} or tests/**.")] = ""
    ignore_case: bool = False
    context: Annotated[int, Meta(ge=0, le=50, description="Lines to show before and after each match.")] = 0
    files_only: Annotated[bool, Meta(description="List the files that match, not the lines.")] = False
    include_ignored: IncludeIgnored = False
    limit: Annotated[int, Meta(ge=1, le=truncate.MAX_LINES, description="The most lines to show.")] = 200


@registry.tool(
    tier=Tier.SAFE,
    tags=("files", "search", "text"),
    workspace=True,
    read_only=True,
    description=(
        "Search the content of files, and get path:line:text. Respects .gitignore and skips binary files. "
        f"Lines are cut to {MAX_LINE_CHARACTERS} characters around the match."
    ),
)
async def grep(call: Call, args: GrepArgs) -> str:
    if "\n" in args.pattern:
        raise Invalid("grep matches within one line. Search for one of the lines, and ask for context.")
    root = Root.of(call.caller)
    target = await asyncio.to_thread(_existing, root, args.path)
    is_file = not await asyncio.to_thread(target.is_dir)
    folder = root.path if target.is_relative_to(root.path) else target.parent if is_file else target
    inside = str(target.relative_to(folder))
    wanted = [f":(literal){inside}"]
    if args.glob and not is_file:
        prefix, chosen = _WILDCARD.sub(r"\\\g<0>", inside), args.glob.removeprefix("!")
        magic = "glob,exclude" if args.glob.startswith("!") else "glob"
        if magic == "glob":  # It takes the folder's place, where an exclusion only takes from it.
            wanted = []
        wanted += [f":({magic}){prefix}/{'' if '/' in each else '**/'}{each}" for each in _alternatives(chosen)]
    ignoring = not (args.include_ignored or is_file)
    # Git also takes a file for binary when its attributes say `-diff`, as those of lock files often do.
    is_text = is_file and await asyncio.to_thread(_is_text, target)
    command = [
        *("-c", "grep.fullName=false", "grep", "--no-index", "--no-color", "--text" if is_text else "-I", "-z"),
        *["--exclude-standard"] * ignoring,
        *["--ignore-case"] * args.ignore_case,
        *(["--files-with-matches"] if args.files_only else ["--line-number", "--column", f"--context={args.context}"]),
    ]
    # Lets ^ match after a BOM, and $ before the CR of a CRLF.
    pattern = f"^(?:{textfile.BOM})?+{args.pattern[1:]}" if args.pattern.startswith("^") else args.pattern
    pattern = f"(*ANYCRLF){pattern}" if "$" in pattern else pattern
    done = await git(call.caller, *command, "-P", "-e", pattern, "--", *wanted, folder=folder, max_output_bytes=8 * MIB)
    if "USE_LIBPCRE" in done.error:
        done = await git(call.caller, *command, "-E", "-e", args.pattern, "--", *wanted, folder=folder)
    if done.exit_code == 128 and "-e option" in done.error:
        problem = done.error.rpartition("': ")[2]
        raise Invalid(f"That is not a valid pattern: {problem}. Put a backslash before a literal ( [ {{ * + ? or |.")
    if done.exit_code not in (0, 1) and not done.truncated:
        raise _failure(done)
    lines = list(islice(_found(root, folder, done.stdout, files_only=args.files_only), args.limit + 1))
    if not lines and not done.truncated:
        return f"No matches.{_IGNORED_HINT}" if ignoring else "No matches."
    return _listing(lines, args.limit, more=done.truncated, advice="Narrow the search, raise limit, or use files_only.")


def _is_text(path: Path) -> bool:
    with paths.opened(path) as file:
        return not textfile.is_binary(file.read(8000))


def _found(root: Root, folder: Path, output: bytes, *, files_only: bool) -> Iterator[str]:
    if files_only:
        yield from (root.show(folder / os.fsdecode(name)) for name in output.split(b"\0")[:-1])
        return
    position, output = 0, output if output.endswith(b"\n") else output + b"\n"
    while line := _GREP_LINE.match(output, position):
        gap, name, number, column, data = line.groups()
        position, mark = line.end(), ":" if column else "-"
        text = truncate.decode(data).removesuffix("\r").removeprefix("\ufeff")
        if len(text) > MAX_LINE_CHARACTERS:
            start = max(len(truncate.decode(data[: int(column or 0)])) - MAX_LINE_CHARACTERS // 4, 0)
            text = excerpt(text, start, MAX_LINE_CHARACTERS)
        shown = f"{root.show(folder / os.fsdecode(name))}{mark}{int(number)}{mark}{text}"
        yield f"--\n{shown}" if gap else shown


def _existing(root: Root, name: str) -> Path:
    path = root.resolve(name)
    if not os.path.exists(path):
        raise NotFound(f"{root.show(path)} does not exist. List its folder to see what does.", code="file_not_found")
    return path


def _failure(done: Finished) -> Invalid:
    reason = "there are too many files" if done.truncated else done.error
    return Invalid(f"The search failed: {reason}. Try a narrower path.", code="search_failed")


def _listing(lines: list[str], limit: int, *, more: bool, advice: str) -> str:
    kept = truncate.head("\n".join(lines[:limit]))
    text = kept.text.removesuffix("\n")
    if more or kept.omitted_bytes or len(lines) > limit:
        return f"{text}\n[These are the first {kept.lines:,} lines, and there are more. {advice}]"
    return text
