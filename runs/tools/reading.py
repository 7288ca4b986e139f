"""`read` and `ls`."""

import asyncio
import io
import itertools
import os
import re
import stat
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, BinaryIO

from msgspec import Meta

from conversations.masking import OUTPUT_PREFIX
from conversations.messages import Turn
from harness_site.errors import Invalid, NotFound
from harness_site.text import shorten
from runs.agent.session import RunSession
from runs.toolkit import images, registry, truncate
from runs.toolkit.tool import Args, Call, Result, Tier
from runs.workspace import paths, textfile
from runs.workspace.seen import Seen, version_of

MAX_LINE_CHARACTERS = 2_000
MAX_ENTRIES = 500


class ReadArgs(Args):
    path: str
    offset: Annotated[int, Meta(ge=0, le=2**31, description="The first line.")] = 1
    limit: Annotated[int, Meta(ge=0, description="How many lines.")] | None = None


@registry.tool(
    tier=Tier.SAFE,
    tags=("files", "read"),
    workspace=True,
    read_only=True,
    description=f"Read an image, or up to {truncate.LIMITS} of a text file, each line after its number and a tab.",
)
async def read(call: Call, args: ReadArgs) -> str | Result:
    if args.path.startswith(OUTPUT_PREFIX) and isinstance(call.session, RunSession):
        return _earlier_output(call.session.history, args)

    def work() -> str | Result:
        version = version_of(path := root.resolve(args.path))  # First, so that a change meanwhile counts as unseen.
        shown = _read(root, path, args)
        call.session.state(Seen).note({path: version})
        return shown

    root = paths.Root.of(call.caller)
    return await asyncio.to_thread(work)


def _earlier_output(history: Sequence[Turn], args: ReadArgs) -> Result:
    """The stored output of an earlier call. Long lines are wrapped, since no command could show the rest of them."""
    call_id = args.path.removeprefix(OUTPUT_PREFIX).strip()
    if not (turn := next((turn for turn in history if turn.role == "tool" and turn.call_id == call_id), None)):
        raise NotFound(f"There is no output of {shorten(call_id, 60)} since the latest summary.")
    text = "\n".join(re.findall(f"(?m).{{1,{MAX_LINE_CHARACTERS}}}|^$", turn.content))
    blocks = tuple({"type": "image", "mimeType": image.media_type, "data": image.data} for image in turn.images)
    return Result(_page(io.BytesIO(text.encode()), args), blocks=blocks)


def _read(root: paths.Root, path: Path, args: ReadArgs) -> str | Result:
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
        return _page(file, args)


def _page(file: BinaryIO, args: ReadArgs) -> str:
    """Reads no further than it shows, and never holds a whole line, so a file of any size is safe."""
    first, limit = max(args.offset, 1), min(args.limit or truncate.MAX_LINES, truncate.MAX_LINES)
    # A call that sets a limit may get more bytes than the default.
    room = max(truncate.MAX_BYTES, truncate.DEFAULT_MAX_BYTES if args.limit else 0)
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
                shown.append(f"[Lines {first}-{number - 1} shown, and there are more. Continue with offset={number}.]")
                break
            shown.append(line)
    if not shown and number > 1:
        raise Invalid(f"The file has {number - 1} lines, so offset {first} is past its end.")
    return "\n".join(shown).replace("\0", "\ufffd") or "[The file is empty.]"


class LsArgs(Args):
    path: str = "."
    offset: Annotated[int, Meta(ge=0)] = 0


@registry.tool(
    tier=Tier.SAFE,
    tags=("files", "list"),
    workspace=True,
    read_only=True,
    description="List one folder, with its files' sizes.",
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
        return f"{page.text}[{len(entries) - end:,} more entries. Continue with offset={end}.]"
    return page.text.rstrip("\n") or f"[The folder has {len(entries)} entries.]"


def _entry(entry: os.DirEntry[str]) -> str:
    name = entry.name if entry.name.isprintable() else repr(entry.name)
    if entry.is_symlink():
        return f"{name} (link)"
    try:
        return f"{name}/" if entry.is_dir() else f"{name} ({entry.stat(follow_symlinks=False).st_size:,} bytes)"
    except OSError:
        return name
