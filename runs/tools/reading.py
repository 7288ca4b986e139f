"""`read` and `ls`."""

import asyncio
import io
import itertools
import os
import stat
from typing import Annotated, BinaryIO

from msgspec import Meta

from harness_site.errors import Invalid
from runs.toolkit import images, registry, truncate
from runs.toolkit.tool import Args, Call, Result, Tier
from runs.workspace import paths, textfile

MAX_LINE_CHARACTERS = 2_000
MAX_ENTRIES = 500


class ReadArgs(Args):
    path: Annotated[str, Meta(description="Relative to the workspace, or absolute.")]
    offset: Annotated[int, Meta(ge=0, le=2**31, description="The first line to show, counted from 1.")] = 1
    limit: Annotated[int, Meta(ge=0, description="How many lines to show.")] | None = None


@registry.tool(
    tier=Tier.SAFE,
    tags=("files", "read"),
    workspace=True,
    read_only=True,
    description=(
        "Read a text file, or look at a PNG, JPEG, GIF or WebP image. Each line comes after its number and a tab, "
        f"which are not in the file. Shows at most {truncate.LIMITS}, and {MAX_LINE_CHARACTERS:,} characters of a "
        "line; a note then gives the offset to go on from. Read several files in one turn when you can."
    ),
)
async def read(call: Call, args: ReadArgs) -> str | Result:
    return await asyncio.to_thread(_read, paths.Root.of(call.caller), args)


def _read(root: paths.Root, args: ReadArgs) -> str | Result:
    path = root.resolve(args.path)
    with paths.opened(path) as file:
        start = file.read(8000)
        if images.is_image(start):
            description, block = images.image_block(paths.read_bytes(path, max_bytes=images.MAX_FILE_BYTES))
            return Result(f"{root.show(path)}: {description}.", blocks=(block,))
        if textfile.is_binary(start):
            raise Invalid(
                f"{root.show(path)} is binary or UTF-16, not UTF-8 text. Inspect or convert it with a shell command.",
                code="binary",
            )
        file.seek(0)
        # Whoever asks for a number of lines is ready for more than the default.
        room = max(truncate.MAX_BYTES, truncate.ROOMY_BYTES if args.limit else 0)
        return _page(file, max(args.offset, 1), min(args.limit or truncate.MAX_LINES, truncate.MAX_LINES), room)


def _page(file: BinaryIO, first: int, limit: int, room: int) -> str:
    """Reads no further than it shows, and never holds a whole line, so a file of any size is safe."""
    shown: list[str] = []
    with io.TextIOWrapper(file, encoding="utf-8-sig", errors="replace", newline="\n") as text:
        for number in itertools.count(1):
            if not (line := text.readline(MAX_LINE_CHARACTERS + 2)):
                break
            rest = line
            while rest and not rest.endswith("\n"):
                rest = text.readline(1 << 20)
            if number < first:
                continue
            if len(line := textfile.bare(line)) > MAX_LINE_CHARACTERS:
                line = line[:MAX_LINE_CHARACTERS] + "… [line cut; a shell command can show the rest]"
            line = f"{number}\t{line}"
            room -= len(line.encode()) + 1
            if (room < 0 and shown) or len(shown) == limit:
                shown.append(f"[Lines {first}-{number - 1} shown, and there are more. Go on with offset={number}.]")
                break
            shown.append(line)
    if not shown and number > 1:
        raise Invalid(f"The file has {number - 1} lines, so offset {first} is past its end.")
    return "\n".join(shown).replace("\0", "\ufffd") or "[The file is empty.]"


class LsArgs(Args):
    path: Annotated[str, Meta(description="A folder. Default: the workspace.")] = "."
    offset: Annotated[int, Meta(ge=0, description="How many entries to skip.")] = 0


@registry.tool(
    tier=Tier.SAFE,
    tags=("files", "list"),
    workspace=True,
    read_only=True,
    description=(
        "List one folder by name, hidden entries included: folders end in /, and files show their size. "
        f"Shows at most {MAX_ENTRIES} entries. To look through a whole tree, use glob."
    ),
)
async def ls(call: Call, args: LsArgs) -> str:
    return await asyncio.to_thread(_ls, paths.Root.of(call.caller), args)


def _ls(root: paths.Root, args: LsArgs) -> str:
    path = root.resolve(args.path)
    if (status := paths.status_of(path)) and stat.S_ISREG(status.st_mode):
        return f"{root.show(path)} ({status.st_size:,} bytes)"
    with paths.listed(path) as entries:
        page = truncate.head("".join(f"{_entry(entry)}\n" for entry in entries[args.offset :][:MAX_ENTRIES]))
    if (end := args.offset + page.lines) < len(entries):
        return f"{page.text}[{len(entries) - end:,} more entries. Go on with offset={end}.]"
    return page.text.rstrip("\n") or f"[The folder has {len(entries)} entries.]"


def _entry(entry: os.DirEntry[str]) -> str:
    name = entry.name if entry.name.isprintable() else repr(entry.name)
    if entry.is_symlink():
        return f"{name} (link)"
    try:
        return f"{name}/" if entry.is_dir() else f"{name} ({entry.stat(follow_symlinks=False).st_size:,} bytes)"
    except OSError:
        return name
