"""`fs.*` and `shell.run`: an app's own folder, and commands that the sandbox confines to it."""

import asyncio
import os
from dataclasses import replace
from typing import Annotated, Any

from msgspec import Meta, structs

from harness_site.auth.caller import Caller, Permissions
from harness_site.config import MIB
from harness_site.errors import Invalid
from harness_site.text import clean
from mcp_gateway.capabilities.base import capability, data_folder
from runs.toolkit import truncate
from runs.toolkit.tool import Args, Ask, Call, Result, Tier
from runs.workspace import paths, sandbox, textfile

MAX_FILE_BYTES = 4 * MIB
MAX_OUTPUT_BYTES = MIB


class PathArgs(Args):
    path: Annotated[str, Meta(description="Relative to the app's folder.")]


class ListArgs(Args):
    path: Annotated[str, Meta(description="Default: the app's folder.")] = "."


class WriteArgs(PathArgs):
    content: str


class ShellArgs(Args):
    command: Annotated[str, Meta(min_length=1, max_length=30_000)]
    timeout_seconds: Annotated[float, Meta(gt=0, le=3600)] = 60


def _root(app: str) -> paths.Root:
    folder = data_folder(app) / "files"
    folder.mkdir(exist_ok=True)
    return paths.Root(folder)


@capability("fs.read", Tier.SENSITIVE, read_only=True, tags=("open", "contents"))
async def read(call: Call, args: PathArgs, app: str) -> str:
    """Read a text file in the app's own folder."""
    data = await asyncio.to_thread(lambda: paths.read_bytes(_root(app).resolve(args.path), max_bytes=MAX_FILE_BYTES))
    if textfile.is_binary(data):
        raise Invalid(f"{args.path} is binary or UTF-16, not UTF-8 text. shell.run can convert it.", code="binary")
    return clean(data.decode("utf-8-sig", errors="replace"))


@capability("fs.write", Tier.SENSITIVE, tags=("save", "create"))
async def write(call: Call, args: WriteArgs, app: str) -> dict[str, Any]:
    """Write a text file in the app's own folder, replacing any existing one. Creates its folders as needed."""
    data = args.content.encode()
    await asyncio.to_thread(lambda: paths.write_bytes(_root(app).resolve(args.path, write=True), data))
    return {"path": args.path, "bytes": len(data)}


@capability("fs.list", Tier.CAUTION, read_only=True, tags=("directory",))
async def list_folder(call: Call, args: ListArgs, app: str) -> list[dict[str, Any]]:
    """List the files and folders in the app's own folder, or in one inside it."""

    def work() -> list[dict[str, Any]]:
        with paths.listed(_root(app).resolve(args.path)) as entries:
            return list(map(_entry, entries))

    return await asyncio.to_thread(work)


def _entry(entry: os.DirEntry[str]) -> dict[str, Any]:
    if entry.is_file(follow_symlinks=False):
        return {"name": clean(entry.name), "type": "file", "size": entry.stat(follow_symlinks=False).st_size}
    return {"name": clean(entry.name), "type": "directory" if entry.is_dir(follow_symlinks=False) else "other"}


def _confined(caller: Caller) -> Permissions:
    """Whatever a run may do in its workspace, an app's command stays in the app's folder."""
    return structs.replace(caller.permissions, sandbox="workspace")


async def _must_ask(call: Call, args: ShellArgs) -> Ask | None:
    gaps = sandbox.unenforced(_confined(call.caller))
    return Ask(f"This machine cannot fully confine a command: it can {' and '.join(gaps)}.") if gaps else None


@capability("shell.run", Tier.DANGEROUS, must_ask=_must_ask, tags=("terminal", "bash", "execute"))
async def shell(call: Call, args: ShellArgs, app: str) -> Result:
    """Run a shell command in the app's own folder, in a sandbox. Returns exitCode, stdout and stderr."""
    root = await asyncio.to_thread(_root, app)
    caller = call.caller.replace(workspace=str(root.path), origin="", permissions=_confined(call.caller))
    done = await sandbox.run(
        caller,
        ["bash", "-c", args.command],
        call=replace(call, caller=caller),
        timeout_seconds=args.timeout_seconds,
        max_output_bytes=MAX_OUTPUT_BYTES,
    )
    value = {"exitCode": done.exit_code, "stdout": done.text, "stderr": truncate.decode(done.stderr)}
    if done.truncated:
        value["stopped"] = f"It printed over {MAX_OUTPUT_BYTES:,} bytes. Send its output to a file."
    elif done.timed_out:
        value["stopped"] = f"It took over {args.timeout_seconds:g} s. Raise timeout_seconds."
    return Result(value, failed=not done.ok)
