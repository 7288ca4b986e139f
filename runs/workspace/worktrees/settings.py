"""Give a clone the settings that make git behave there as in the user's checkout, and none of the user's logins."""

import asyncio
import os
import re
from contextlib import suppress
from pathlib import Path

from harness_site.auth.keys import digest
from harness_site.config import MIB
from harness_site.errors import HarnessError, Unavailable
from runs.workspace import paths
from runs.workspace.sandbox.borrowed import BORROWED
from runs.workspace.sandbox.repository import settings_text
from runs.workspace.sandbox.tool_settings import read_text
from runs.workspace.worktrees.checkout import Checkout
from runs.workspace.worktrees.git import listing, without_logins
from runs.workspace.worktrees.parts import Part

_COPIED = re.compile(r"core\.(autocrlf|eol|sparsecheckout|sparsecheckoutcone)|pull\.(rebase|ff)")


def view_write(view: Path, git_dir: Path, *, names: tuple[str, ...], head: str, formats: dict[str, str]) -> None:
    """A repository that links to those parts of another, so that git can fetch from it and not read its settings."""
    settings = {"core.repositoryformatversion": "1", "core.bare": "true", **formats}
    paths.write_bytes(view / "config", settings_text(settings.items()).encode())
    paths.write_bytes(view / "HEAD", os.fsencode(f"{head}\n"))
    for name in names:
        _link(view / name, git_dir / name)


def formats_of(users: Checkout, *names: str) -> dict[str, str]:
    return {key: users.settings[key] for name in names if (key := f"extensions.{name}") in users.settings}


def _link(link: Path, target: Path) -> None:
    with paths.parent_of(link, create=True) as folder, suppress(FileExistsError):
        os.symlink(target, link.name, dir_fd=folder)


def _read(file: Path) -> bytes:
    """Follows no link, which a run in the user's folder could have made."""
    with suppress(HarnessError):
        return paths.read_bytes(file, max_bytes=16 * MIB)
    return b""


def append(file: Path, data: bytes) -> None:
    with paths.opened(file, append=True) as stream:
        stream.write(b"\n" + data)


async def configure(part: Part, users: Checkout) -> None:
    own_dir = (
        await users.git("rev-parse", "--absolute-git-dir") if users.is_on("core.sparsecheckout") else users.git_dir
    )
    await asyncio.to_thread(_configure, part, users, Path(own_dir, "info/sparse-checkout"))


def _configure(part: Part, users: Checkout, sparse_patterns: Path) -> None:
    git_dir, state = part.git_dir, part.clone.state
    view = part.clone.path / ".git" / "origins" / digest(part.name_of())[:8]
    attributes = view / "user-attributes"
    _link(view / "lfs" / "objects", users.lfs_folder / "objects")
    formats = formats_of(users, "objectformat", "refstorage")
    view_write(view, users.git_dir, names=BORROWED, head=f"ref: refs/heads/{state.onto or 'main'}", formats=formats)
    # Git LFS looks for its files beside an alternate, too.
    paths.write_bytes(git_dir / "objects" / "info" / "alternates", os.fsencode(f"{view}/objects\n"))
    if (users.git_dir / "git-crypt" / "keys").exists():
        _link(git_dir / "git-crypt" / "keys", users.git_dir / "git-crypt" / "keys")
    for name in ("info/attributes", "info/exclude"):
        append(git_dir / name, _read(users.git_dir / name))
    for name, source in (("shallow", users.git_dir / "shallow"), ("info/sparse-checkout", sparse_patterns)):
        if data := _read(source):
            paths.write_bytes(git_dir / name, data)
    paths.write_bytes(attributes, os.fsencode(read_text(str(users.attributes_file))))

    settings = {key: value for key, value in users.settings.items() if _COPIED.fullmatch(key)} | users.filters
    for key in (f"diff.{name}.textconv" for name in users.filter_names):
        settings |= {key: users.settings[key]} if key in users.settings else {}
    settings |= {
        "core.attributesfile": str(attributes),
        # A file that the user has not downloaded stays a pointer, as in the user's checkout.
        "lfs.skipdownloaderrors": "true",
        "remote.origin.url": str(view),
        "remote.origin.fetch": "+refs/heads/*:refs/remotes/origin/*",
        **_promisors(users),
    }
    for branch in (state.onto, state.branch) if state.onto else ():
        settings |= {f"branch.{branch}.remote": "origin", f"branch.{branch}.merge": f"refs/heads/{state.onto}"}
    kept = re.sub(rb'\[(remote "origin"|branch ".*")\]\n(\t.*\n)*', b"", _read(git_dir / "config"))
    paths.write_bytes(git_dir / "config", kept + os.fsencode(settings_text(settings.items())))


def _promisors(users: Checkout) -> dict[str, str]:
    """Objects that a partial clone lacks are fetched from the user's remote, when a command needs them."""
    remotes = {key[7:-9] for key in users.settings if re.fullmatch(r"remote\..+\.promisor", key) and users.is_on(key)}
    settings: dict[str, str] = {}
    for remote in remotes | set(filter(None, [users.settings.get("extensions.partialclone")])):
        url = without_logins(users.settings.get(f"remote.{remote}.url", ""))
        values = {"url": url, "promisor": "true", "partialclonefilter": "blob:none", "skipfetchall": "true"}
        settings |= {f"remote.partial-{remote}.{key}": value for key, value in values.items()}
    return settings


async def refilter(part: Part, users: Checkout, *, but: list[str]) -> None:
    """Check out again, through their filters, files that were checked out without."""
    if not users.filter_names:
        return
    present = (entry[2:] for entry in await part.git.names("ls-files", "-t") if entry.startswith("H "))
    filters = await part.git.filters_of(set(present) - set(but))
    filtered = [path for path, name in filters.items() if name in users.filter_names]
    if not filtered:
        return
    await asyncio.to_thread(_remove_all, [part.path / path for path in filtered])
    try:
        await part.git("checkout-index", "--index", "--force", "-z", "--stdin", stdin=listing(filtered))
    except Unavailable as error:
        raise filter_failure(error) from None
    if "lfs" in users.filter_names and "lfs" in filters.values():
        # Or git-lfs would add its hooks during one of the agent's commands, and be reported for it.
        await part.git.with_settings("core.hooksPath=.git/hooks").attempt("lfs", "update")


def _remove_all(files: list[Path]) -> None:
    for file in files:
        with suppress(HarnessError):
            paths.remove(file)


def filter_failure(error: Unavailable) -> Unavailable:
    if "filter" not in error.message:
        return error
    return Unavailable(
        f"{error.message}\nHarness runs git's filters in the sandbox. If this one needs a program or a key outside it, "
        "add that to the workspace's read paths in the admin."
    )
