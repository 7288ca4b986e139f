"""What a sandbox is given of this machine and of the user's home, and what is kept from it."""

import glob
import os
import re
import stat
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from os.path import expanduser, realpath
from threading import Lock

from cachetools import TTLCache, cached

from harness_site.config import ENV_FILES, config
from runs.workspace.sandbox.environment import CERTIFICATES, TOOLCHAIN_FOLDERS, without_secrets

Rule = tuple[str, str]


def _words(text: str) -> tuple[str, ...]:
    return tuple(text.split())


SYSTEM_SETTINGS = "/etc"
_SYSTEM = _words("""
    /usr /bin /sbin /lib /lib32 /lib64 /opt /proc /sys /snap /nix/store /gnu/store /run/current-system
    /etc/resolv.conf /var/lib/dpkg /var/lib/ca-certificates /var/cache/fontconfig /home/linuxbrew/.linuxbrew
    /System/Library /System/Cryptexes /System/Volumes/Preboot/Cryptexes /Library/Developer /Library/Frameworks
    /Library/Java /Library/Apple /Library/Preferences/com.apple.dt.Xcode.plist /Applications/Xcode.app
    /private/var/select /private/var/db/timezone /private/var/db/dyld
""")
# /dev/pts is left out because the user's own terminals are there.
_DEVICES = _words("/dev/null /dev/zero /dev/full /dev/random /dev/urandom /dev/tty /dev/ptmx")
_TOOLCHAINS = _words("""
    .pyenv .nvm .rustup .rbenv .rvm .asdf .volta .fnm .sdkman .ghcup .opam .nix-profile .rye .pixi/envs .tool-versions
    .local/lib .local/pipx .local/share/pipx .local/share/uv/python .local/share/uv/tools .local/share/mise/installs
    .local/share/fnm .local/share/pypoetry/venv .local/share/virtualenvs .config/mise/config.toml .virtualenvs sdk
    miniconda3 miniforge3 anaconda3 .conda/envs .cache/ms-playwright Library/Python
""")
_BESIDE_BIN = _words("lib lib64 libexec include pyvenv.cfg")
_SETTINGS = _words("""
    .config/pip/pip.conf .pip/pip.conf .config/uv/uv.toml .npmrc .yarnrc .cargo/config.toml .config/go/env .condarc
""")
_SHARED_SETTINGS = _words("pip.conf xdg/pip/pip.conf uv/uv.toml npmrc etc/npmrc gitconfig environment .condarc")
_CREDENTIALS = _words("""
    .ssh .gnupg .aws .azure .kube .docker .netrc .git-credentials .pypirc .npmrc .pgpass .env .env.local .envrc
    credentials credentials.toml credentials.json auth.json auth.toml
""")
_HOME_CREDENTIALS = _words("""
    .config/gh .config/gcloud .config/git/credentials .cargo/credentials .cargo/credentials.toml .gem/credentials
    .m2/settings.xml .gradle/gradle.properties .local/share/keyrings .password-store Library/Keychains
""")
_SYSTEM_CREDENTIALS = _words("/etc/apt/auth.conf /etc/apt/auth.conf.d /usr/local/var /opt/homebrew/var")
_CERTIFICATE_SETTING = re.compile(r"^\s*(?:cert|cafile|cainfo|sslcainfo)\s*=\s*\"?([^\"\r\n]+)", re.MULTILINE)


@dataclass(frozen=True)
class Machine:
    rules: list[Rule]
    hidden: frozenset[str]
    links: dict[str, str]
    """Toolchains, by their place in a home."""
    files: dict[str, str]
    """The user's package settings, by their place in a home."""


def is_under(path: str, folder: str) -> bool:
    return path == folder or path.startswith(folder.rstrip("/") + "/")


def harness_files() -> set[str]:
    return {realpath(path) for path in (config.home, config.webharness_home, *ENV_FILES)}


def credentials_in(folder: str) -> set[str]:
    return {realpath(path) for name in _CREDENTIALS if os.path.exists(path := f"{folder}/{name}")}


def carve(root: str, access: str, hidden: Iterable[str]) -> Iterator[Rule]:
    """Grant a folder but for what is hidden in it. Landlock can only allow, so this grants all that lies beside."""
    inside = [path for path in hidden if path != root and is_under(path, root)]
    if not inside:
        yield root, access
        return
    yield root, "list"
    with suppress(OSError), os.scandir(root) as entries:
        for entry in entries:
            if entry.path not in inside and not entry.is_symlink():
                yield from carve(entry.path, access, inside)


def read_text(path: str) -> str:
    """A small settings file, or nothing. A sandbox may have put a pipe in its place."""
    with suppress(OSError), open(os.open(path, os.O_RDONLY | os.O_NONBLOCK), "rb") as file:
        return os.fsdecode(file.read(1024 * 1024) or b"").removeprefix("\ufeff")
    return ""


def certificates_in(settings: str) -> list[str]:
    return [expanduser(path.strip()) for path in _CERTIFICATE_SETTING.findall(settings)]


def machine(workspace: str) -> Machine:
    home = realpath(expanduser("~"))
    # A sandbox can turn a folder of its workspace into a link, so those on PATH are not followed.
    programs = [
        path.rstrip("/") for path in os.get_exec_path() if os.path.isabs(path) and not is_under(path, workspace)
    ]
    prefixes = [os.path.dirname(realpath(entry)) for entry in programs if entry.endswith("/bin")]
    toolchains = {name: path for name in _TOOLCHAINS if os.path.exists(path := f"{home}/{name}")}
    files = {name: without_secrets(text) for name in _SETTINGS if (text := read_text(f"{home}/{name}"))}
    wanted = [
        SYSTEM_SETTINGS,
        *programs,
        *(path for prefix in prefixes for name in _BESIDE_BIN if not os.path.islink(path := f"{prefix}/{name}")),
        *(
            value
            for name, value in os.environ.items()
            if TOOLCHAIN_FOLDERS.fullmatch(name) or CERTIFICATES.fullmatch(name)
        ),
        *(path for text in files.values() for path in certificates_in(text)),
        *toolchains.values(),
    ]
    roots = {realpath(path) for path in (*_SYSTEM, *wanted) if os.path.exists(path) and not is_under(path, workspace)}
    roots = {root for root in roots if not is_under(home, root) or root in _SYSTEM}

    hidden = harness_files() | _private_files(SYSTEM_SETTINGS)
    hidden |= {realpath(f"{home}/{name}") for name in (*_HOME_CREDENTIALS, *_SETTINGS)} | set(_SYSTEM_CREDENTIALS)
    for folder in {home, *roots, *prefixes, *glob.glob("/opt/*")}:
        if is_under(folder, workspace):
            continue
        hidden |= credentials_in(folder)
        for name in _SHARED_SETTINGS:
            if os.path.exists(path := f"{folder}/{name}") and without_secrets(text := read_text(path)) != text:
                hidden.add(realpath(path))
    hidden = set(filter(os.path.exists, hidden))

    rules = [(device, "write") for device in _DEVICES] + list(carve(realpath("/dev/shm"), "share", hidden))
    for root in roots:
        if not any(is_under(root, path) for path in hidden):
            # A home may lie in a system folder, as with /usr/home or /opt/app.
            rules += carve(root, "read", hidden | {home})
    return Machine(rules, frozenset(hidden), toolchains, files)


@cached(TTLCache(1, ttl=60), lock=Lock())
def _private_files(top: str) -> set[str]:
    """What others may not read. Permissions would not stop a daemon that runs as root."""
    found = set()
    for folder, folders, files in os.walk(realpath(top)):
        for name in (*folders, *files):
            with suppress(OSError):
                if not os.lstat(path := f"{folder}/{name}").st_mode & stat.S_IROTH:
                    found.add(path)
    return found
