"""The secrets that a caller's programs can read, kept up to date as files change."""

import asyncio
import hashlib
import os
import re
import threading
from collections.abc import AsyncIterator, Callable, Collection, Iterable
from contextlib import asynccontextmanager, suppress
from pathlib import Path

from cachetools import LRUCache, cached

from harness_site import logs
from harness_site.auth.caller import Caller
from harness_site.config import MIB
from harness_site.errors import HarnessError
from runs.workspace import paths, textfile
from runs.workspace.overview import project_folders
from runs.workspace.sandbox import git
from runs.workspace.sandbox.environment import command_environment
from runs.workspace.sandbox.layout import layout
from runs.workspace.sandbox.machine import credentials_in
from runs.workspace.sandbox.tool_settings import copy_of, users_settings
from runs.workspace.secrets.files import Named, SecretFiles, is_secret_file
from runs.workspace.secrets.masks import Masker
from runs.workspace.secrets.values import Secret, secrets_among, secrets_in_file
from runs.workspace.workspaces import Extras, workspace_extras

MAX_READ_BYTES = 16 * MIB
"""Of each secret file."""


class _Known:
    """A secret is never forgotten: its file may have been moved, or its value may be in a log."""

    def __init__(self, workspace: str) -> None:
        self._project = project_folders(workspace)
        self.top = str(self._project[0])
        self.files = SecretFiles(self.top)
        self.masker = Masker()
        self._secrets: dict[Secret, None] = {}
        self._stamps: dict[str, int] = {}
        self._in_file: dict[str, list[Secret]] = {}
        self._variables: dict[str, str] = {}
        self._add(_index_tokens())

    async def update(self, caller: Caller, extras: Extras, named: Named) -> None:
        if extras.variables != self._variables:
            self._variables = extras.variables
            self._add(secrets_among(extras.variables.items()))
        stamps, found = await asyncio.to_thread(self._read_changed, caller, extras, named)
        committed = await _committed(caller, self.top, found) if found else ()
        self._add(secret for file in sorted(found) if file not in committed for secret in found[file])
        self._stamps = stamps
        self._in_file |= found

    def _read_changed(
        self, caller: Caller, extras: Extras, named: Named
    ) -> tuple[dict[str, int], dict[str, list[Secret]]]:
        stamps, found = self.files.scan(named), {}
        for file in (file for file, stamp in stamps.items() if stamp != self._stamps.get(file)):
            if _is_readable(caller, extras, self._project, real := Path(os.path.realpath(file))):
                with suppress(HarnessError), paths.opened(real) as opened:
                    secrets = _secrets_in(os.path.basename(file), opened.read(MAX_READ_BYTES))
                    if secrets != self._in_file.get(file, []):
                        found[file] = secrets
        return stamps, found

    def _add(self, secrets: Iterable[Secret]) -> None:
        if new := dict.fromkeys(secret for secret in secrets if secret not in self._secrets):
            self._secrets |= new
            self.masker = Masker(self._secrets)
            logs.conceal(*(secret.value for secret in new if not secret.is_common))


def _index_tokens() -> Iterable[Secret]:
    """Some package indexes have a token in their path. Commands need it, so it stays in the settings that they get."""
    settings = [*map(copy_of, users_settings().values()), *command_environment(confined=True).values()]
    return secrets_among(("index", url) for url in re.findall(r"""https?://[^\s"'<>]+""", "\n".join(settings)))


def _is_readable(caller: Caller, extras: Extras, project: list[Path], file: Path) -> bool:
    """Whether the caller's commands can read the file. Masking any other file would let them test guesses at it."""
    if caller.permissions.sandbox != "workspace" or file.is_relative_to(caller.workspace):
        return True
    hidden = layout(caller.workspace, caller.origin).hidden.union(*(credentials_in(str(each)) for each in project[:-1]))
    granted = (project[0], *extras.read_paths, *extras.write_paths)
    return any(map(file.is_relative_to, granted)) and not any(map(file.is_relative_to, hidden))


# A file is read at each call for two seconds after it changes, and a large one takes longer than that to parse.
@cached(LRUCache(64), key=lambda name, data: (name, hashlib.sha256(data).digest()), condition=threading.Condition())
def _secrets_in(name: str, data: bytes) -> list[Secret]:
    found = list(secrets_in_file(name, textfile.as_saved(data.replace(b"\0", b"")).lstrip("\ufffd")))
    # PowerShell writes UTF-16. A command that prints such a file shows a mark for the NUL after each letter.
    spaced = [each._replace(value="\ufffd".join(each.value)) for each in found if textfile.is_binary(data)]
    return found + spaced


def masker_with(masker: Masker, versions: Iterable[tuple[str, Callable[[], bytes | None]]]) -> Masker:
    """Add the secrets in earlier versions of files, each given by its path and a loader. This blocks."""
    found = []
    for path, load in versions:
        folder, name = os.path.split(f"/{path}")
        if is_secret_file(folder, name):
            found += _secrets_in(name, (load() or b"")[:MAX_READ_BYTES])
    return Masker(dict.fromkeys([*masker.secrets, *found])) if found else masker


async def _committed(caller: Caller, top: str, files: Collection[str]) -> set[str]:
    """Files that git tracks and no ignore rule names. They are fixtures and defaults, which every clone has."""

    def by_repository() -> dict[Path, list[str]]:
        groups: dict[Path, list[str]] = {}
        for file in files:
            inside = (folder for folder in Path(file).parents if folder.is_relative_to(top))
            if folder := next((folder for folder in inside if os.path.lexists(folder / ".git")), None):
                groups.setdefault(folder, []).append(file)
        return groups

    async def listed(folder: Path, *arguments: str) -> set[str]:
        done = await git(caller, "--literal-pathspecs", "ls-files", "-z", "--cached", *arguments, folder=folder)
        return {str(folder / name) for name in os.fsdecode(done.stdout).split("\0")[:-1]}

    committed: set[str] = set()
    for folder, group in (await asyncio.to_thread(by_repository)).items():
        with suppress(HarnessError):  # With no answer from git, all of them are secret.
            if tracked := await listed(folder, "--", *group):
                committed |= tracked - await listed(folder, "--ignored", "--exclude-standard", "--", *tracked)
    return committed


_known: LRUCache[tuple[str, str, str], _Known] = LRUCache(256)


async def _known_now(caller: Caller, named: Named = tuple) -> _Known:
    if not (known := _known.get(key := (caller.tenant, caller.workspace, caller.permissions.sandbox))):
        known = _known.setdefault(key, await asyncio.to_thread(_Known, caller.workspace))
    await known.update(caller, await workspace_extras(caller), named)
    return known


async def masker_for(caller: Caller, named: Named = tuple) -> Masker:
    """For the secret files of the caller's workspace as they are now, and for its variables."""
    return (await _known_now(caller, named)).masker if caller.workspace else Masker()


@asynccontextmanager
async def unchanged_folders_skipped(caller: Caller) -> AsyncIterator[None]:
    """Inside this block, masking opens only changed folders. For a caller that watches which folders are opened."""
    files = (await _known_now(caller)).files
    await asyncio.to_thread(files.skip_unchanged, True)
    try:
        yield
    finally:
        await asyncio.to_thread(files.skip_unchanged, False)


async def masked(caller: Caller, text: str) -> str:
    """The text without the workspace's secrets. For all that a program printed, or a file held, before it is kept."""
    masker = await masker_for(caller)
    return await asyncio.to_thread(masker.mask, text) if masker else text
