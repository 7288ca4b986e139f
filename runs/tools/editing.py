"""`write`, `edit` and `apply_patch`."""

import asyncio
from collections.abc import Callable
from typing import Annotated

from msgspec import Meta

from harness_site.errors import HarnessError, Invalid
from runs.toolkit import registry, truncate
from runs.toolkit.tool import Args, Call, Tier
from runs.workspace import paths, textfile
from runs.workspace.changes import capture
from runs.workspace.patch.apply import apply
from runs.workspace.patch.parse import parse
from runs.workspace.secrets import MASK_START, Masker, masker_for

FilePath = Annotated[str, Meta(min_length=1, description="Relative to the workspace, or absolute.")]


async def _change(call: Call, names: list[str], text: str, work: Callable[[paths.Root, Masker], str]) -> str:
    """`text` is all that the model has sent to be matched or written."""
    masker = await masker_for(call.caller) if MASK_START in text else Masker()

    def locked() -> str:
        with paths.changing():
            return work(paths.Root.of(call.caller), masker)

    async with capture.editing(call.caller, names):
        return await asyncio.to_thread(locked)


class WriteArgs(Args):
    path: FilePath
    content: str
    append: Annotated[bool, Meta(description="Add to the end instead of replacing.")] = False


@registry.tool(tier=Tier.SENSITIVE, tags=("files", "write"), workspace=True)
async def write(call: Call, args: WriteArgs) -> str:
    """Create a file or replace all of it, as UTF-8, making any missing folders. To change part of a file, use edit."""
    if args.path.endswith("/"):
        raise Invalid(f"{args.path} names a folder. Name a file in it; the folder is made along with it.")

    def work(root: paths.Root, masker: Masker) -> str:
        path, content = root.resolve(args.path, write=True), args.content
        if MASK_START in content:
            old = paths.read_bytes(path, max_bytes=textfile.MAX_EDIT_BYTES) if paths.status_of(path) else b""
            content = masker.unmasking(textfile.decode(old, args.path))(content)
        data = textfile.encode(content)
        if args.append:
            with paths.opened(path, append=True) as file:
                file.write(data)
            return f"Appended {len(data):,} bytes to {root.show(path)}."
        verb = "Replaced" if paths.status_of(path) else "Created"
        paths.write_bytes(path, data)
        return f"{verb} {root.show(path)} ({len(data):,} bytes)."

    return await _change(call, [args.path], args.content, work)


class EditArgs(Args):
    path: FilePath
    old_text: Annotated[str, Meta(description="Copied exactly from the file, without line numbers.")]
    new_text: str
    replace_all: Annotated[bool, Meta(description="Replace every occurrence.")] = False


@registry.tool(tier=Tier.SENSITIVE, tags=("files", "write"), workspace=True)
async def edit(call: Call, args: EditArgs) -> str:
    """Replace exact text in a file of up to 10 MiB. old_text must appear once unless replace_all is set, so include
    enough of the lines around it. Indentation must match; line endings need not, and the file keeps its own."""
    if not args.old_text:
        raise Invalid("old_text is empty. Quote the text to replace, or use write to create or append to a file.")

    def work(root: paths.Root, masker: Masker) -> str:
        path = root.resolve(args.path, write=True)
        name = root.show(path)
        text = textfile.decode(paths.read_bytes(path, max_bytes=textfile.MAX_EDIT_BYTES), name)
        old, new = map(masker.unmasking(text), (args.old_text, args.new_text))
        text, count, line = textfile.replace(text, old, new, everywhere=args.replace_all, name=name)
        paths.write_bytes(path, textfile.encode(text))
        return f"Edited {name} " + (f"in {count} places, from line {line}." if count > 1 else f"at line {line}.")

    return await _change(call, [args.path], args.old_text + args.new_text, work)


class PatchArgs(Args):
    patch: str


@registry.tool(
    tier=Tier.SENSITIVE,
    tags=("files", "write", "patch"),
    workspace=True,
    description=(
        "Add, change, move and delete several text files at once: all of the patch applies, or none. Give each hunk "
        "about three lines of context. Takes a unified diff (line numbers may be off), or this form:\n"
        "*** Begin Patch\n*** Update File: app.py\n*** Move to: main.py\n@@ def greet():\n context\n-old\n+new\n"
        "*** Add File: notes.txt\n+first line\n*** Delete File: old.py\n*** End Patch"
    ),
)
async def apply_patch(call: Call, args: PatchArgs) -> str:
    try:
        files = await asyncio.to_thread(parse, args.patch)
        names = [name for file in files for name in (file.path, file.move_to) if name]
        report = truncate.head(
            await _change(call, names, args.patch, lambda root, masker: "\n".join(apply(root, files, masker)))
        )
    except HarnessError as error:
        raise type(error)(f"{error.message} No file was changed.", code=error.code) from None
    more = f"[and {len(files) - report.lines} more]" if report.omitted_bytes else ""
    return f"Applied the patch:\n{report.text}{more}"
