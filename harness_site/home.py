"""The files in `HARNESS_HOME`: secrets, locks, and the running daemon's address. Free of Django."""

import fcntl
import functools
import hashlib
import os
import secrets
import shlex
import shutil
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO

import msgspec

from harness_site.config import config
from harness_site.errors import Conflict

STARTING_LOCK = "starting.lock"


class Daemon(msgspec.Struct, frozen=True):
    pid: int
    url: str
    machine: str = ""
    """Set when scaled out. Machines then share the home, and the process id and address are valid on only one."""


_own_url = ""
"""Set in the daemon, which then need not read its own lock file."""


def path(name: str) -> Path:
    """A path in the home, which exists and is private once this returns."""
    config.home.mkdir(mode=0o700, parents=True, exist_ok=True)
    if config.home.stat().st_mode & 0o077:
        config.home.chmod(0o700)
    return config.home / name


def write_private(target: Path, text: str) -> None:
    """Replace a file atomically, so that it is never seen half written, even after a crash."""
    draft = target.with_name(f".{target.name}.{secrets.token_hex(4)}")
    with open(os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "w", encoding="utf-8") as file:
        file.write(text)
        file.flush()
        os.fsync(file.fileno())
    draft.replace(target)


@contextmanager
def locked(name: str) -> Iterator[None]:
    """Wait for, and hold, a lock that the home's processes share."""
    with path(f"{name}.lock").open("a") as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        yield


def secret(name: str, prefix: str = "") -> str:
    """The secret of that name, made on first use."""
    file = path(name)
    if not file.exists():
        with locked("secrets"):
            if not file.exists():
                write_private(file, prefix + secrets.token_urlsafe(40) + "\n")
    return file.read_text(encoding="utf-8-sig").strip()


def token() -> str:
    return secret("token", prefix="hk_")


@functools.cache
def identity() -> str:
    """Identifies this installation, at whatever address it is reached. It is not secret."""
    return hashlib.sha256(b"identity " + secret("secret_key").encode()).hexdigest()[:32]


def try_lock(file: IO[bytes], mode: int = fcntl.LOCK_EX) -> bool:
    try:
        fcntl.flock(file, mode | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


@contextmanager
def daemon_lock(*, required: bool = True) -> Iterator[IO[bytes] | None]:
    """Hold the lock that only one daemon of a home can have. The kernel frees the lock however the process ends."""
    with path("daemon.lock").open("ab", buffering=0) as file:
        # `daemon_running` holds the lock for an instant, which must not count as a daemon.
        deadline = time.monotonic() + 0.5
        while not try_lock(file):
            if time.monotonic() > deadline:
                if not required:
                    yield None
                    return
                where = f" at {running.url} (process {running.pid})" if (running := daemon_running()) else ""
                raise Conflict(f"A daemon for {config.home} is already running{where}. End it with: {command('stop')}")
            time.sleep(0.02)
        file.truncate(0)
        yield file


def daemon_announce(lock: IO[bytes], url: str) -> None:
    """Record the daemon's URL. Call it only after binding the port, since clients then send the token there."""
    global _own_url
    _own_url = url
    lock.write(msgspec.json.encode(Daemon(os.getpid(), url, os.uname().nodename if config.is_scaled_out else "")))


@functools.cache
def daemon_starting() -> IO[bytes]:
    """Close this once the daemon has announced itself. Until then `stop` waits for it."""
    file = path(STARTING_LOCK).open("ab")
    fcntl.flock(file, fcntl.LOCK_SH)
    return file


def daemon_is_starting() -> bool:
    with path(STARTING_LOCK).open("ab") as file:
        return not try_lock(file)


def daemon_running() -> Daemon | None:
    try:
        with (config.home / "daemon.lock").open("rb") as file:
            daemon = None if try_lock(file, fcntl.LOCK_SH) else msgspec.json.decode(file.read(), type=Daemon)
    except (FileNotFoundError, msgspec.DecodeError):
        return None
    return daemon if daemon and daemon.machine in ("", os.uname().nodename) else None


def base_url() -> str:
    """Where links to the admin start."""
    return config.public_url or _own_url or (running.url if (running := daemon_running()) else config.url)


def script(name: str) -> Path:
    """An installed script's absolute path; its folder may not be on `PATH`."""
    return Path(sys.executable).with_name(name)


def command(*arguments: str) -> str:
    """A `harness` command line that runs as printed, from any folder and shell."""
    launcher = [str(script("harness"))] if script("harness").exists() else [sys.executable, "-m", "harness_site"]
    default_home = Path("~/.harnessd").expanduser().resolve()
    setting = "" if config.home == default_home else f"HARNESS_HOME={shlex.quote(str(config.home))} "
    return setting + shlex.join([*launcher, *arguments])


def for_this_shell(text: str) -> str:
    """Remove the script's folder from each `command` in the text, if this shell finds the script without it."""
    path, found = script("harness"), shutil.which("harness")
    is_on_path = found and path.exists() and path.samefile(found)
    return text.replace(f"{shlex.quote(str(path))} ", "harness ") if is_on_path else text


def how_to_set() -> str:
    """How to change a setting, for error messages. Restarting a host is not enough: the daemon keeps running."""
    restart = f" The running daemon reads it only when it next starts. To end it: {command('stop')}"
    return f"Set it in the environment or in {config.home / '.env'}." + restart * bool(daemon_running())
