"""`write`, `edit` and `apply_patch`."""

import asyncio
from collections.abc import Callable
from pathlib import Path
from typing import Annotated

from msgspec import Meta

from harness_site.errors import Conflict, HarnessError, Invalid
from runs.toolkit import registry, truncate
from runs.toolkit.tool import Args, Call, Tier
from runs.workspace import paths, textfile
from runs.workspace.changes import capture
from runs.workspace.patch.apply import Change, apply
from runs.workspace.patch.parse import parse
from runs.workspace.secrets import MASK_START, Masker, masker_for
from runs.workspace.seen import Seen, background_changes_note, version_of
from runs.workspace.syntax import syntax_notes

FilePath = Annotated[str, Meta(min_length=1)]
Work = Callable[[paths.Root, Masker], tuple[str, list[Change]]]


async def _change(call: Call, names: list[str], work: Work, *, replaced: list[str], text: str) -> str:
    """The files in `replaced` are overwritten entirely. `text` is all that the model sent, to match or to write."""
    masker = await masker_for(call.caller) if MASK_START in text else Masker()
    root, seen = paths.Root.of(call.caller), call.session.state(Seen)
    files = await asyncio.to_thread(lambda: {name: root.resolve(name, write=True) for name in names})
    await background_changes_note(call, files.values())

    def locked() -> tuple[str, list[Change]]:
        outdated = seen.outdated(files.values())
        if lost := [files[name] for name in replaced if files[name] in outdated]:
            raise Conflict(
                f"{root.show(lost[0])} has changed since you saw it, and this could lose someone's work. "
                "Read it again, and keep their changes.",
                code="changed_since_read",
            )
        report, changes = work(root, masker)
        # Changing one part of a file does not show the model what someone else did to another.
        seen.note({path: version_of(path) for path, _, _ in changes if path not in outdated})
        return report, changes

    async with capture.editing(call.caller, names):
        report, changes = await paths.changing(locked)
    return report + await syntax_notes(root, changes)


class WriteArgs(Args):
    path: FilePath
    content: str
    append: bool = False


@registry.tool(tier=Tier.SENSITIVE, tags=("files", "write"), workspace=True)
async def write(call: Call, args: WriteArgs) -> str:
    """Create a file, with its folders, or replace all of it. To change a part, use edit."""
    if args.path.endswith("/"):
        raise Invalid(f"{args.path} names a folder. Name a file in it; the folder is made along with it.")

    def work(root: paths.Root, masker: Masker) -> tuple[str, list[Change]]:
        path = root.resolve(args.path, write=True)
        name, exists = root.show(path), paths.status_of(path)
        old = _start_of(path) if exists else b""
        old_text = old.decode(errors="surrogateescape")
        content = masker.unmasking(old_text)(args.content)
        data = textfile.encode(content)
        if args.append:
            textfile.require_one_encoding(old_text, textfile.decode(old, name) + content, name)
            with paths.opened(path, append=True) as file:
                file.write(data)
            return f"Appended {len(data):,} bytes to {name}.", [Change(path, old, old + data)]
        if "\ufffd" in content:  # As `read` shows the bytes that are not UTF-8.
            textfile.require_one_encoding(old_text, old_text + "\ufffd", name)
        paths.write_bytes(path, data)
        return f"{'Replaced' if exists else 'Created'} {name} ({len(data):,} bytes).", [Change(path, old, data)]

    return await _change(call, [args.path], work, replaced=[] if args.append else [args.path], text=args.content)


def _start_of(path: Path) -> bytes:
    with paths.opened(path) as file:
        return file.read(textfile.MAX_EDIT_BYTES)


class EditArgs(Args):
    path: FilePath
    old_text: str
    new_text: str
    replace_all: bool = False


@registry.tool(tier=Tier.SENSITIVE, tags=("files", "write"), workspace=True)
async def edit(call: Call, args: EditArgs) -> str:
    """Replace exact text in a file. old_text must appear once, unless replace_all is set."""
    if not args.old_text:
        raise Invalid("old_text is empty. Quote the text to replace, or use write to create or append to a file.")

    def work(root: paths.Root, masker: Masker) -> tuple[str, list[Change]]:
        path = root.resolve(args.path, write=True)
        name, old_data = root.show(path), paths.read_bytes(path, max_bytes=textfile.MAX_EDIT_BYTES)
        text = textfile.decode(old_data, name)
        old, new = map(masker.unmasking(text), (args.old_text, args.new_text))
        textfile.require_one_encoding(text, text if old in text else text + old, name)
        changed, count, line = textfile.replace(text, old, new, everywhere=args.replace_all, name=name)
        textfile.require_one_encoding(text, changed, name)
        paths.write_bytes(path, data := textfile.encode(changed))
        where = f"in {count} places, from line {line}" if count > 1 else f"at line {line}"
        return f"Edited {name} {where}.", [Change(path, old_data, data)]

    return await _change(call, [args.path], work, replaced=[], text=args.old_text + args.new_text)


class PatchArgs(Args):
    patch: str


@registry.tool(
    tier=Tier.SENSITIVE,
    tags=("files", "write", "patch"),
    workspace=True,
    description=(
        "Change several files at once, all or none. Takes a unified diff, or:\n"
        "*** Begin Patch\n*** Update File: a.py\n*** Move to: b.py\n@@ def f():\n context\n-old\n+new\n"
        "*** Add File: c.txt\n+line\n*** Delete File: d.py\n*** End Patch"
    ),
)
async def apply_patch(call: Call, args: PatchArgs) -> str:
    def work(root: paths.Root, masker: Masker) -> tuple[str, list[Change]]:
        lines, changes = apply(root, files, masker)
        report = truncate.head("\n".join(lines))
        more = f"[and {len(files) - report.lines} more]" if report.omitted_bytes else ""
        return f"Applied the patch:\n{report.text}{more}", changes

    try:
        files = await asyncio.to_thread(parse, args.patch)
        names = [name for file in files for name in (file.path, file.move_to) if name]
        deleted = [file.path for file in files if file.action == "delete"]
        return await _change(call, names, work, replaced=deleted, text=args.patch)
    except HarnessError as error:
        raise type(error)(f"{error.message} No file was changed.", code=error.code) from None
