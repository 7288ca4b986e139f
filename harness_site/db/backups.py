"""Write and restore a backup: one private ZIP file, whose members are named by their paths in the two homes."""

import filecmp
import os
import shutil
import stat
import tempfile
import time
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO

from django.db import connection

from harness_site import home
from harness_site.config import config
from harness_site.db import IS_SQLITE, snapshots
from harness_site.errors import Conflict, Invalid, Unavailable
from harness_site.text import clean

MARK = b"Harness backup 1"
SQLITE, POSTGRES = "db.sqlite3", "postgres.dump"
HOME_FILES = ("token", "secret_key", "vault_key", "webhook_key", ".env", "AGENTS.md")
RECORDS = "records"
"""The folder in the home with the contents of the files that runs changed."""
RECIPES = config.webharness_home / "recipes"


@contextmanager
def _scratch(folder: Path) -> Iterator[Path]:
    """A private temporary folder on the same file system as `folder`, so that files can be moved there atomically."""
    try:
        with tempfile.TemporaryDirectory(prefix=".harness-backup-", dir=folder) as scratch:
            yield Path(scratch)
    except OSError as error:
        raise Unavailable(f"A file cannot be read or written: {error}") from None


def backup_write(target: Path) -> list[Path]:
    """Returns the entries of apps' folders that were skipped: links, pipes, and names that are not valid text."""
    if os.path.lexists(target):
        raise Conflict(f"{target} exists. Choose another name, or remove it.")
    if not target.parent.is_dir():
        raise Invalid(f"There is no folder {target.parent}.")
    home.secret("vault_key")  # Create it now, or the backup could lack the key of a secret stored meanwhile.
    with _scratch(target.parent) as scratch, (scratch / "draft").open("xb") as draft:
        os.fchmod(draft.fileno(), 0o600)
        with zipfile.ZipFile(draft, "w", zipfile.ZIP_DEFLATED, compresslevel=1, strict_timestamps=False) as archive:
            archive.comment = MARK
            if IS_SQLITE:
                _add_database(archive, Path(connection.settings_dict["NAME"]), SQLITE, scratch)
            else:
                snapshots.postgres_dump(scratch / POSTGRES)
                archive.write(scratch / POSTGRES, POSTGRES)
            for file in (config.home / name for name in HOME_FILES):
                if file.is_file():
                    archive.write(file, file.name)
            for file in RECIPES.glob("*.[jJ][sS][oO][nN]"):
                if file.is_file():
                    archive.write(file, clean(f"recipes/{file.name}"))
            for file in config.home.glob("apps/*/*.sqlite3"):
                _add_database(archive, file, str(file.relative_to(config.home)), scratch)
            # Copied after the database, so that the contents of every recorded change are included. These files never
            # change.
            for file in config.home.glob(f"{RECORDS}/*/contents/[0-9a-f][0-9a-f]*"):
                with suppress(FileNotFoundError):
                    archive.write(file, str(file.relative_to(config.home)))
            skipped = [each for folder in config.home.glob("apps/*/files") for each in _add_folder(archive, folder)]
        draft.flush()
        os.fsync(draft.fileno())
        (scratch / "draft").rename(target)
    return skipped


def _add_database(archive: zipfile.ZipFile, source: Path, name: str, scratch: Path) -> None:
    snapshots.sqlite_copy(source, copy := scratch / "copy")
    archive.write(copy, name)
    copy.unlink()


def _add_folder(archive: zipfile.ZipFile, top: Path) -> Iterator[Path]:
    """A sandboxed command may be changing the folder, so no link is followed, even one that appears meanwhile."""
    for parent, folders, files, descriptor in os.fwalk(top):
        for name in (*folders, *files):
            path = Path(parent, name)
            member = str(path.relative_to(config.home))
            with suppress(FileNotFoundError):
                mode = os.stat(name, dir_fd=descriptor, follow_symlinks=False).st_mode
                if member != clean(member) or not (stat.S_ISREG(mode) or stat.S_ISDIR(mode)):
                    yield path
                elif stat.S_ISDIR(mode):
                    archive.mkdir(member)
                else:
                    with open(
                        os.open(name, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK, dir_fd=descriptor), "rb"
                    ) as file:
                        _add_file(archive, file, member, mode)


def _add_file(archive: zipfile.ZipFile, file: IO[bytes], name: str, mode: int) -> None:
    member = zipfile.ZipInfo(name, time.localtime()[:6])
    member.external_attr, member.compress_type = mode << 16, archive.compression
    with archive.open(member, "w", force_zip64=True) as copy:
        shutil.copyfileobj(file, copy)


def _unpack(source: Path, folder: Path) -> None:
    """Unpack everything and verify the checksums, before any file is replaced."""
    try:
        with zipfile.ZipFile(source) as archive:
            if archive.comment != MARK:
                raise zipfile.BadZipFile("it was made by something else")
            for member in archive.infolist():
                is_program = member.is_dir() or member.external_attr >> 16 & stat.S_IXUSR
                os.chmod(archive.extract(member, folder), 0o700 if is_program else 0o600)
    except (zipfile.BadZipFile, zlib.error, EOFError, NotImplementedError) as error:
        raise Invalid(f"{source} is not a complete Harness backup: {error}. Nothing was changed.") from None
    if not (folder / (SQLITE if IS_SQLITE else POSTGRES)).exists():
        fix = "PostgreSQL. Set DATABASE_URL to an empty database" if IS_SQLITE else "SQLite. Unset DATABASE_URL"
        raise Invalid(f"{source} is a backup of {fix}, and try again.")


def backup_restore(source: Path, *, replace: bool) -> Path | None:
    """Call it under the daemon's lock. Returns the folder to which the replaced files were moved."""
    database = Path(connection.settings_dict["NAME"])
    with _scratch(config.home) as unpacked:
        _unpack(source, unpacked)
        places = {name: config.home / name for name in (*HOME_FILES, "apps", RECORDS)}
        places |= {f"recipes/{file.name}": RECIPES / file.name for file in unpacked.glob("recipes/*")}
        if IS_SQLITE:
            snapshots.sqlite_check_unused(database)
            places |= {SQLITE + end: Path(f"{database}{end}") for end in ("-wal", "-shm", "")}
        else:
            snapshots.postgres_check_empty()
        # Keep the existing settings, which name this machine's database and address.
        if places[".env"].exists() and not _is_same(unpacked / ".env", places.pop(".env")):
            with suppress(FileNotFoundError):
                (unpacked / ".env").rename(unpacked / ".env.restored")
                places[".env.restored"] = config.home / ".env.restored"

        existing = {name: place for name, place in places.items() if os.path.lexists(place)}
        replaced = {name: place for name, place in existing.items() if not _is_same(unpacked / name, place)}
        replaced.pop("secret_key", None)  # Every command creates one, even this command. It only signs sessions.
        if replaced and not replace:
            raise Conflict(
                f"This would replace {', '.join(map(str, replaced.values()))}. Set HARNESS_HOME and WEBHARNESS_HOME "
                f"to new folders, or move those into a folder with: {home.command('restore', str(source), '--replace')}"
            )

        if not IS_SQLITE:
            snapshots.postgres_load(unpacked / POSTGRES)
        moved_to = (
            Path(tempfile.mkdtemp(prefix=time.strftime("replaced-%Y%m%d-"), dir=config.home)) if replaced else None
        )
        for name, place in replaced.items():
            assert moved_to
            _move(place, moved_to / name)
        for name, place in places.items():
            if (unpacked / name).exists():
                _move(unpacked / name, place)
    return moved_to


def _is_same(one: Path, other: Path) -> bool:
    return one.is_file() and other.is_file() and filecmp.cmp(one, other, shallow=False)


def _move(source: Path, target: Path) -> None:
    target.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    shutil.move(source, target)
