"""Find the files under a folder whose names say that they hold secrets. All of this blocks."""

import itertools
import os
import re
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path

MAX_FOLDERS = 100_000
FOLDERS_NEAREST_TOP = 200
"""These and the folders that a call names are checked at each call, and the others as often as `TIME_SHARE` allows."""
TIME_SHARE = 0.02
_COARSEST_CLOCK_NS = 2 * 10**9

Named = Callable[[], Iterable[Path]]
"""Finds the files and folders that a call names. It blocks."""

_SECRET_FILE = re.compile(
    r"\.env([._-].*|rc(\..*)?)?|.*\.env|\.flaskenv|\.dev\.vars(\..*)?|[._]netrc|\.(npmrc|pypirc|pgpass|git-credentials)"
    r"|\.yarnrc\.yml|\.secrets?(\.\w+)?|credentials|.*\.(pem|key|p8|secret|token|tfvars)|id_(rsa|dsa|ecdsa|ed25519)\w*"
    r"|.*(secrets?|credentials?|service[_-]?account|adminsdk)([._-].*|key)?\.(json|ya?ml|toml|ini|cfg|properties|txt)"
    r"|auth\.json|\.mcp\.json|database\.ya?ml|appsettings\..+\.json|(key|keystore)\.properties|.*\.tfstate|kubeconfig"
    r"|(.*\.)?local(\.settings)?\.(json|ya?ml|toml|properties)",
    re.IGNORECASE,
)
_NOT_SECRET = re.compile(
    r"(^|[._-])(example|sample|template|tmpl|tpl|dist|schema)($|[._-])|\.(pyc?|[cm]?[jt]sx?|go|rs|rb|java|kt|cs|md)$",
    re.IGNORECASE,
)
_SKIPPED_FOLDERS = frozenset({".git", "node_modules", "site-packages", "__pycache__"})


def is_secret_file(folder: str, name: str) -> bool:
    is_named_so = _SECRET_FILE.fullmatch(name) or folder.endswith(("/secrets", "/.secrets"))
    return bool(is_named_so) and not _NOT_SECRET.search(name)


def _changed_at(path: str) -> int | None:
    try:
        return os.stat(path).st_ctime_ns
    except OSError:
        return None


def stamp_of(path: str) -> int | None:
    """Changes whenever the file or folder does. None if it is gone."""
    if (changed := _changed_at(path)) is None:
        return None
    # Within one tick of the file system's clock, a second change would leave the same time.
    return changed if abs(time.time_ns() - changed) > _COARSEST_CLOCK_NS else -time.monotonic_ns()


class SecretFiles:
    """Walks the tree once, and later lists only the folders that have changed."""

    def __init__(self, top: str) -> None:
        self._stamps: dict[str, int | None] = {top: None}
        self._files: dict[str, list[str]] = {}
        self._all_due_at = 0.0
        self._lock = threading.Lock()
        self._skipped: dict[str, int | None] = {}

    def skip_unchanged(self, is_on: bool) -> None:
        """While on, a known folder is listed again only if its time changes, however recent that is."""
        with self._lock:
            self._skipped = {folder: _changed_at(folder) for folder in self._stamps} if is_on else {}

    def scan(self, named: Named) -> dict[str, int]:
        """Each file, with its stamp."""
        with self._lock:
            is_due, started = time.monotonic() >= self._all_due_at, time.thread_time()
            self._update(deque(self._stamps if is_due else self._near(named)))
            if is_due:
                self._all_due_at = time.monotonic() + (time.thread_time() - started) / TIME_SHARE
            files = itertools.chain.from_iterable(self._files.values())
            return {file: stamp for file in files if (stamp := stamp_of(file)) is not None}

    def _near(self, named: Named) -> Iterable[str]:
        if len(self._stamps) <= FOLDERS_NEAREST_TOP:
            return self._stamps
        on_the_way = (str(folder) for path in named() for folder in (path, *path.parents))
        nearest = itertools.islice(self._stamps, FOLDERS_NEAREST_TOP)
        return dict.fromkeys([*nearest, *filter(self._stamps.__contains__, on_the_way)])

    def _update(self, folders: deque[str]) -> None:
        while folders:
            if (stamp := stamp_of(folder := folders.popleft())) is not None and stamp == self._stamps[folder]:
                continue
            if folder in self._skipped and self._skipped[folder] == _changed_at(folder):
                continue
            self._stamps[folder] = stamp
            self._files.pop(folder, None)
            with suppress(OSError), os.scandir(folder) as entries:
                for entry in entries:
                    if entry.is_dir(follow_symlinks=False):
                        is_new = entry.name not in _SKIPPED_FOLDERS and entry.path not in self._stamps
                        if is_new and len(self._stamps) < MAX_FOLDERS:
                            self._stamps[entry.path] = None
                            folders.append(entry.path)
                    elif is_secret_file(folder, entry.name):
                        self._files.setdefault(folder, []).append(entry.path)
