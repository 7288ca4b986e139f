"""The code that Harness runs from. It runs outside the sandbox, so no run may write it."""

import functools
import os
import site
import sys
import sysconfig
from contextlib import suppress
from dataclasses import dataclass
from itertools import filterfalse
from os.path import dirname
from pathlib import Path

from runs.workspace.links import resolved


@dataclass(frozen=True)
class OwnCode:
    whole: frozenset[str]
    """Real paths of which no part may change: the interpreter, its environment, the packages, and links to them."""
    import_roots: frozenset[str]
    """A module at the top of one of these would be loaded. Another subfolder can be a workspace, as `make run`'s is."""


@functools.cache
def own_code() -> OwnCode:
    """The project's own folder may be on the import path too. It counts only if Harness has loaded code from it."""
    on_path = {os.path.abspath(entry) for entry in sys.path}
    modules = sys.modules.copy()  # Another thread may import meanwhile, which can interrupt even `list(...items())`.
    files = [vars(module).get("__file__") for name, module in modules.items() if "." not in name and module]
    loaded = {file.removesuffix("/__init__.py") for file in files if isinstance(file, str) and os.path.isabs(file)}
    whole = {
        sys.executable,
        dirname(sys.executable),
        dirname(os.path.realpath(sys.executable)),
        *site.getsitepackages(),
    }
    whole |= {sysconfig.get_path("stdlib"), os.path.join(sys.base_prefix, sys.platlibdir), *loaded}
    whole |= {sys.prefix} if sys.prefix != sys.base_prefix else set()
    whole |= {site.getusersitepackages()} if site.ENABLE_USER_SITE else set()
    roots = {sys.base_prefix, *on_path.intersection(map(dirname, loaded))}
    links = {link for path in whole | roots for link in resolved(path)[1]}
    return OwnCode(frozenset(map(os.path.realpath, whole)) | links, frozenset(map(os.path.realpath, roots)))


def read_only_in(folder: str) -> list[str]:
    """What must stay read-only in a writable, resolved folder: nothing, some paths in it, or itself."""
    return _read_only_in(folder, own_code())


@functools.lru_cache(1024)
def _read_only_in(folder: str, own: OwnCode) -> list[str]:
    if not own.whole.isdisjoint(map(str, Path(folder).parents)):
        return [folder]
    inside = {path for path in own.whole | own.import_roots if f"{path}/".startswith(f"{folder.rstrip('/')}/")}
    return sorted(path for path in inside if inside.isdisjoint(map(str, Path(path).parents)))


def import_nothing_from(workspace: str) -> None:
    """Remove the workspace from the import path.

    With `PYTHONPATH=.`, a module that a run wrote would be found before one that Harness loads only on first use.
    """

    def is_writable(entry: str) -> bool:
        return (real := _real(entry)).is_relative_to(workspace) and read_only_in(str(real)) != [str(real)]

    for entry in list(filter(is_writable, sys.path)):
        with suppress(ValueError):
            sys.path.remove(entry)
    if any(map(is_writable, entries := os.environ.get("PYTHONPATH", "").split(os.pathsep))) and any(entries):
        os.environ["PYTHONPATH"] = os.pathsep.join(filterfalse(is_writable, entries))  # For Harness's own helpers.


@functools.cache
def _real(entry: str) -> Path:
    return Path(entry).resolve()


def why_read_only(path: str) -> str:
    return (
        f"Harness itself runs from {path}, so no run can change it. To work on it, use a worktree or another clone, "
        "or install Harness elsewhere, as with pipx."
    )
