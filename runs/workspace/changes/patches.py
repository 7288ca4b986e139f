"""Turns recorded changes into a patch that `git apply` takes. Git compares, in a repository made for the purpose."""

import codecs
import os
import re
import subprocess
import tempfile
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import IO, NamedTuple

from harness_site.config import MIB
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
    """Content that was not kept for lack of space may still be in the workspace."""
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
        _git(folder, "init", "--quiet", "--bare", "--initial-branch=all", "--template=")
        with open(f"{folder}/stream", "w+b") as stream:
            shown = [_write_commits(stream, pair) for pair in pairs]
            stream.seek(0)
            commits = _git(folder, "fast-import", "--quiet", stdin=stream).decode().split()
        texts = _compared(folder, commits)
        exact: dict[int, bytes] = {}
        if unfit := [number for number, text in enumerate(texts) if not _is_fit_for_json(text)]:
            os.mkdir(f"{folder}/info")
            Path(folder, "info/attributes").write_text("* -diff\n")
            exact = dict(zip(unfit, _compared(folder, [commits[number] for number in unfit], "--binary"), strict=True))
    return b"".join(_text(pair, texts[n], exact.get(n), is_hidden=not shown[n]) for n, pair in enumerate(pairs))


def _git(folder: str, *arguments: str, stdin: IO[bytes] | None = None) -> bytes:
    variables = {"PATH": os.environ.get("PATH", os.defpath), "GIT_DIR": folder, "GIT_CONFIG_NOSYSTEM": "1"}
    # Without the last setting, git would start one more process to unpack a small pack into files.
    settings = ("core.quotePath=false", "core.fsync=none", "core.compression=0", "fastimport.unpackLimit=0")
    command = [system_git(), *(word for setting in settings for word in ("-c", setting)), *arguments]
    with open(f"{folder}/output", "w+b") as output:
        subprocess.run(command, stdin=stdin or subprocess.DEVNULL, stdout=output, env=variables, check=True)
        output.seek(0)
        return output.read()


def _compared(folder: str, commits: list[str], *options: str) -> list[bytes]:
    """Each commit's patch."""
    with tempfile.TemporaryFile(dir=folder, buffering=0) as wanted:
        os.pwrite(wanted.fileno(), "\n".join([*commits, ""]).encode(), 0)
        text = _git(
            folder, "diff-tree", "--stdin", "--always", "-p", "--no-renames", "--format=%x00", *options, stdin=wanted
        )
    return re.split(rb"(?m)^\0\n+", text)[1:]  # No line of a patch starts with a NUL.


def _write_commits(stream: IO[bytes], pair: Pair) -> bool:
    """For fast-import: the old file, the new one, and a request for that commit's name. False if they are not shown."""
    contents = [side.load() if side else b"" for side in pair[1:]]
    quoted = pair.name.replace("\\", "\\\\").replace('"', '\\"').replace("\n", "\\n")
    for side, content in zip(pair[1:], contents, strict=True):
        stream.write(b"commit refs/heads/all\nmark :1\ncommitter Harness <> 0 +0000\ndata 0\ndeleteall\n")
        if side:
            # Content that is not shown is replaced by data that git treats as binary.
            data = b"\0" + side.version.digest.encode() if None in contents else content or b""
            stream.writelines([f'M {side.version.mode} inline "{quoted}"\ndata {len(data)}\n'.encode(), data, b"\n"])
    stream.write(b"\nget-mark :1\n")
    return None not in contents


def _is_fit_for_json(text: bytes) -> bool:
    chunks = (text[start : start + MIB] for start in range(0, len(text), MIB))
    with suppress(UnicodeDecodeError):
        return not any("\0" in chunk for chunk in codecs.iterdecode(chunks, "utf-8"))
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
