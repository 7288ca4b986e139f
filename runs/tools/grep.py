"""`grep`. Git does the searching, in a repository or not, so ignore files count."""

import asyncio
import itertools
import os
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Annotated, NamedTuple

from msgspec import Meta

from harness_site.auth.caller import Caller
from harness_site.config import MIB
from harness_site.errors import HarnessError, Invalid
from harness_site.text import excerpt, shorten
from runs.toolkit import registry, truncate
from runs.toolkit.tool import Args, Call, Tier
from runs.tools.search import IGNORED_HINT, WILDCARD, alternatives, existing_path, listing_of, search_failure
from runs.workspace import overview, paths, textfile
from runs.workspace.paths import Root
from runs.workspace.sandbox import Finished, git

MAX_LINE_CHARACTERS = 500
MAX_SKIPPED_FILES = 200
MAX_WALKED_ENTRIES = 20_000

# With --column, only a matching line has the third field. A line of context has two.
_OUTPUT = re.compile(rb"(?:--\n)?(?:Binary file ([^\0\n]+) matches|([^\0]+)\0(\d+)\0(?:(\d+)\0)?(.*))\n")


class GrepArgs(Args):
    pattern: Annotated[str, Meta(min_length=1, max_length=10_000)]
    path: str = "."
    glob: Annotated[str, Meta(max_length=1000, description="Like *.{c,h}")] = ""
    ignore_case: bool = False
    context: Annotated[int, Meta(ge=0, le=truncate.MAX_LINES)] = 0
    files_only: bool = False
    include_ignored: bool = False
    limit: Annotated[int, Meta(ge=1, le=truncate.MAX_LINES)] = 200


class _Line(NamedTuple):
    file: Path
    number: int = 0
    column: int = 0
    """0 for a line of context."""
    data: bytes = b""


@registry.tool(tier=Tier.SAFE, tags=("files", "search", "text"), workspace=True, read_only=True)
async def grep(call: Call, args: GrepArgs) -> str:
    """Search the lines of text files for a Perl-style regular expression. Respects .gitignore."""
    if "\n" in args.pattern:
        raise Invalid("grep matches within one line. Search for one of the lines, and ask for context.")
    root = Root.of(call.caller)
    target = await asyncio.to_thread(existing_path, root, args.path)
    is_file = not await asyncio.to_thread(target.is_dir)
    folder = root.path if target.is_relative_to(root.path) else target.parent if is_file else target
    wanted = _pathspecs(str(target.relative_to(folder)), "" if is_file else args.glob)
    ignoring = not (args.include_ignored or is_file)

    done = await _git_grep(call.caller, args, folder, ["--exclude-standard"] * ignoring + ["--text"] * is_file, wanted)
    lines, skipped = await asyncio.to_thread(_parsed, folder, done.stdout, args, is_file=is_file)
    if sources := await asyncio.to_thread(lambda: list(filter(_is_text_with_nul, skipped))):
        literal = [f":(literal){file.relative_to(folder)}" for file in sources]
        again = await _git_grep(call.caller, args, folder, ["--text"], literal)
        lines += (await asyncio.to_thread(_parsed, folder, again.stdout, args, is_file=True))[0]
    if not lines and not done.truncated:
        unsearched = await asyncio.to_thread(_unsearched, root, target, skipped)
        return "No matches." + unsearched + IGNORED_HINT * ignoring
    shown = [root.show(line.file) for line in lines] if args.files_only else list(_shown(root, lines, args.context))
    return listing_of(
        shown, args.limit, more=done.truncated, advice="Narrow the search, raise limit, or use files_only."
    )


def _pathspecs(inside: str, glob: str) -> list[str]:
    if not glob:
        return [f":(literal){inside}"]
    prefix, chosen = WILDCARD.sub(r"\\\g<0>", inside), alternatives(glob.removeprefix("!"))
    patterns = [f"{prefix}/{'' if '/' in each else '**/'}{each}" for each in chosen]
    if glob.startswith("!"):
        return [f":(literal){inside}", *(f":(glob,exclude){each}" for each in patterns)]
    return [f":(glob){each}" for each in patterns]


async def _git_grep(caller: Caller, args: GrepArgs, folder: Path, options: list[str], wanted: list[str]) -> Finished:
    command = [
        *("-c", "grep.fullName=false", "grep", "--no-index", "--no-color", "-z", *options),
        *["--ignore-case"] * args.ignore_case,
        *(["--files-with-matches"] if args.files_only else ["--line-number", "--column", f"--context={args.context}"]),
    ]
    # Lets ^ match after a BOM, and $ before the CR of a CRLF.
    pattern = f"^(?:{textfile.BOM})?+{args.pattern[1:]}" if args.pattern.startswith("^") else args.pattern
    pattern = f"(*ANYCRLF){pattern}" if "$" in pattern else pattern
    done = await git(caller, *command, "-P", "-e", pattern, "--", *wanted, folder=folder, max_output_bytes=8 * MIB)
    if "USE_LIBPCRE" in done.error:
        done = await git(caller, *command, "-E", "-e", args.pattern, "--", *wanted, folder=folder)
    if done.exit_code == 128 and "-e option" in done.error:
        problem = done.error.rpartition("': ")[2]
        raise Invalid(f"That is not a valid pattern: {problem}. Put a backslash before a literal ( [ {{ * + ? or |.")
    if done.exit_code not in (0, 1) and not done.truncated:
        raise search_failure(done)
    return done


def _parsed(folder: Path, output: bytes, args: GrepArgs, *, is_file: bool) -> tuple[list[_Line], list[Path]]:
    """Up to one line more than the limit, and the matching files that git treats as binary."""
    lines, skipped = list[_Line](), list[Path]()
    if args.files_only:
        for file in (folder / os.fsdecode(name) for name in output.split(b"\0")[:-1]):
            if len(lines) > args.limit:
                break
            if is_file or not textfile.is_binary(_start_of(file)):
                lines.append(_Line(file))
            else:
                skipped.append(file)
        return lines, skipped[:MAX_SKIPPED_FILES]
    position, output = 0, output if output.endswith(b"\n") else output + b"\n"
    while len(lines) <= args.limit and (found := _OUTPUT.match(output, position)):
        (binary, name, number, column, data), position = found.groups(), found.end()
        if binary:
            skipped.append(folder / os.fsdecode(binary))
        else:
            lines.append(_Line(folder / os.fsdecode(name), int(number), int(column or 0), data))
    return lines, skipped[:MAX_SKIPPED_FILES]


def _start_of(file: Path) -> bytes:
    with suppress(HarnessError), paths.opened(file) as opened:
        return opened.read(8000)
    return b""


def _is_text_with_nul(file: Path) -> bool:
    start = _start_of(file)
    control_characters = len(re.findall("[\0-\x08\x0e-\x1a\ufffd]", start.decode(errors="replace")))
    return b"\0" in start and b"\n" in start and control_characters <= len(start) / 10


def _shown(root: Root, lines: list[_Line], context: int) -> Iterator[str]:
    """With context, a file's name is shown once, above its lines."""
    for file, group in itertools.groupby(lines, lambda line: line.file):
        name, previous = root.show(file), 0
        for _, number, column, data in group:
            text = truncate.decode(data).removesuffix("\r").removeprefix(textfile.BOM)
            if len(text) > MAX_LINE_CHARACTERS:
                start = max(len(truncate.decode(data[:column])) - MAX_LINE_CHARACTERS // 4, 0)
                text = excerpt(text, start, MAX_LINE_CHARACTERS)
            before = f"{name}:" if not context else f"{name}\n" if not previous else "--\n" * (number > previous + 1)
            yield f"{before}{number}{':' if column else '-'}{text}"
            previous = number


def _unsearched(root: Root, target: Path, binary: list[Path]) -> str:
    """What was not searched and might contain a match."""
    if not target.is_dir():
        is_utf16 = _start_of(target).startswith((b"\xff\xfe", b"\xfe\xff"))
        return " The file is UTF-16, which grep cannot read. Convert it with iconv." if is_utf16 else ""
    walked = itertools.islice(overview.walk(str(target)), MAX_WALKED_ENTRIES)
    links = [Path(entry.path) for entry in walked if entry.is_symlink() and os.path.exists(entry.path)]
    groups = {"Binary files that match were left out": binary, "Links were not followed": links}
    return "".join(
        f" {what}: {shorten(', '.join(map(root.show, files)), 300)}. Give one as path to search it."
        for what, files in groups.items()
        if files
    )
