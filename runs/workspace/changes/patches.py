"""Turns recorded changes into a patch that `git apply` takes. Git compares, in a repository made for the purpose."""

import os
import re
import subprocess
import tempfile
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import NamedTuple

from harness_site.errors import HarnessError
from harness_site.text import clean
from runs.models import FileChange
from runs.workspace import paths
from runs.workspace.changes import files
from runs.workspace.changes.versions import Version
from runs.workspace.changes.work import Stretch
from runs.workspace.sandbox.keeper.contents import MAX_FILE_BYTES, digest_of
from runs.workspace.sandbox.repository import system_git

COMMENT = "# "
"""Starts a line that is for the reader. Between files, `git apply` skips it."""

_INDEX_LINE = re.compile(rb"^index \w+\.\.\w+", re.MULTILINE)


class Side(NamedTuple):
    version: Version
    size: int
    load: Callable[[], bytes | None]


class Pair(NamedTuple):
    name: str
    old: Side | None
    new: Side | None

    @property
    def size(self) -> int:
        return sum(side.size for side in (self.old, self.new) if side)


def pair_of(name: str, stretch: Stretch) -> Pair:
    """ORM code. It reads no file."""
    old, new = _side(stretch.first, before=True), _side(stretch.last, before=False)
    if all(side.version.is_text for side in (old, new) if side):
        return Pair(name, old, new)
    return Pair(name, *(side and side._replace(size=0, load=lambda: None) for side in (old, new)))


def _side(row: FileChange, *, before: bool) -> Side | None:
    if not (version := row.before if before else row.after):
        return None
    if version.is_in_row:
        data = files.row_content(row, before=before)
        return Side(version, len(data or b""), lambda: data)
    return Side(version, version.size, partial(_content, row.run_id, Path(row.path), version))


def _content(run_id: str, path: Path, version: Version) -> bytes | None:
    """What there was no room to keep may still be in the workspace."""
    if (data := files.content(run_id, version)) is None:
        with suppress(HarnessError):
            data = paths.read_bytes(path, max_bytes=MAX_FILE_BYTES)
            return data if digest_of(data) == version.digest else None
    return data


def patch_of(pairs: list[Pair]) -> bytes:
    """In UTF-8, which takes up to four times less memory than a string. Blocks."""
    if not pairs:
        return b""
    with tempfile.TemporaryDirectory(prefix="harness-diff-") as folder:
        variables = {"PATH": os.environ.get("PATH", os.defpath), "GIT_DIR": folder, "GIT_CONFIG_NOSYSTEM": "1"}
        # Or a small pack would be spread into files, by one more process.
        settings = ("core.quotePath=false", "core.fsync=none", "core.compression=0", "fastimport.unpackLimit=0")
        command = [system_git(), *(word for setting in settings for word in ("-c", setting))]

        def git(*arguments: str, stdin: bytes = b"") -> bytes:
            return subprocess.run(
                [*command, *arguments], input=stdin, env=variables, capture_output=True, check=True
            ).stdout

        def compared(numbers: list[int], *options: str) -> dict[int, bytes]:
            wanted = "".join(f"{commits[number]}\n" for number in numbers).encode()
            # No line of a patch starts with a NUL.
            text = git(
                "diff-tree", "--stdin", "--always", "-p", "--no-renames", "--format=%x00", *options, stdin=wanted
            )
            return dict(zip(numbers, (part.lstrip(b"\n") for part in re.split(rb"(?m)^\0", text)[1:]), strict=True))

        git("init", "--bare", "--template=")
        contents = [[side and side.load() for side in pair[1:]] for pair in pairs]
        hidden = {
            n
            for n, pair in enumerate(pairs)
            if any(s and c is None for s, c in zip(pair[1:], contents[n], strict=True))
        }
        stream = b"".join(_commits(pair, None if n in hidden else contents[n]) for n, pair in enumerate(pairs))
        del contents
        commits = git("fast-import", "--quiet", stdin=stream).decode().split()
        del stream
        texts = compared(list(range(len(pairs))))
        exact: dict[int, bytes] = {}
        if unfit := [number for number, text in texts.items() if not _is_fit_for_json(text)]:
            os.mkdir(f"{folder}/info")
            Path(folder, "info/attributes").write_text("* -diff\n")
            exact = compared(unfit, "--binary")
    return b"".join(_text(pair, texts[n], exact.get(n), is_hidden=n in hidden) for n, pair in enumerate(pairs))


def _commits(pair: Pair, contents: list[bytes | None] | None) -> bytes:
    """For fast-import: the old file, then the new one, and a request for that commit's name."""
    parts = []
    quoted = pair.name.replace("\\", "\\\\").replace('"', '\\"').replace("\n", "\\n")
    for number, side in enumerate(pair[1:]):
        parts.append(b"commit refs/heads/all\nmark :1\ncommitter Harness <> 0 +0000\ndata 0\ndeleteall\n")
        if side:
            # In place of a content that is not shown, something that git takes for a binary file.
            data = (contents[number] or b"") if contents else b"\0" + side.version.digest.encode()
            parts += [f'M {side.version.mode} inline "{quoted}"\ndata {len(data)}\n'.encode(), data, b"\n"]
    return b"".join([*parts, b"\nget-mark :1\n"])


def _is_fit_for_json(text: bytes) -> bool:
    with suppress(UnicodeDecodeError):
        return b"\0" not in text and (text.isascii() or bool(text.decode()))
    return False


def _text(pair: Pair, text: bytes, exact: bytes | None, *, is_hidden: bool) -> bytes:
    if exact:
        hunks = clean(text[text.find(b"\n@@") + 1 :].decode(errors="backslashreplace")).removesuffix("\n")
        about = "This file is not UTF-8, so its patch is in git's binary form. It reads:"
        return (
            exact
            + f"{COMMENT}{about}\n{COMMENT}".encode()
            + hunks.encode().replace(b"\n", f"\n{COMMENT}".encode())
            + b"\n"
        )
    if is_hidden:
        old, new = (side.version.digest[:7] if side else "0" * 7 for side in pair[1:])
        text = _INDEX_LINE.sub(f"index {old}..{new}".encode(), text)
        if all(side.version.is_text for side in pair[1:] if side):
            text += f"{COMMENT}This is text, but there was no room to keep it.\n".encode()
    return text
