"""The parts of this machine and of the user's home that a sandbox can access, and those that are hidden."""

import glob
import os
import stat
import sys
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from os.path import dirname, expanduser, realpath
from threading import Lock

from cachetools import TTLCache, cached

from harness_site.config import ENV_FILES, config
from runs.workspace import skills
from runs.workspace.links import followed
from runs.workspace.sandbox import tool_settings
from runs.workspace.sandbox.environment import CERTIFICATES, SEARCH_PATHS, TOOLCHAIN_FOLDERS
from runs.workspace.sandbox.tool_settings import users_path

Rule = tuple[str, str]


def _words(text: str) -> tuple[str, ...]:
    return tuple(text.split())


SYSTEM_SETTINGS = "/etc"
_SYSTEM = _words("""
    /usr /bin /sbin /lib /lib32 /lib64 /opt /proc /sys /snap /nix/store /gnu/store /run/current-system
    /etc/resolv.conf /var/lib/dpkg /var/lib/ca-certificates /var/cache/fontconfig /home/linuxbrew/.linuxbrew
    /System/Library /System/Cryptexes /System/iOSSupport /System/Volumes/Preboot/Cryptexes /Library/Apple /Library/Fonts
    /Library/Developer /Library/Filesystems/NetFSPlugins /Library/Frameworks /Library/Java /Library/Perl /Library/Ruby
    /Library/Preferences /private/var/select /private/var/db/timezone /private/var/db/dyld /private/var/db/mds
    /private/var/db/DarwinDirectory /private/var/db/eligibilityd /private/var/db/xcode_select_link
""")
# /dev/pts is left out because the user's own terminals are there.
_DEVICES = _words("/dev/null /dev/zero /dev/full /dev/random /dev/urandom /dev/tty /dev/ptmx")
_DARWIN_USER_TEMP_DIR, _DARWIN_USER_CACHE_DIR = 65537, 65538
_TOOLCHAINS = _words("""
    .pyenv .nvm .rustup .rbenv .rvm .asdf .volta .fnm .sdkman .ghcup .opam .nix-profile .rye .pixi/envs .tool-versions
    .local/lib .local/pipx .local/share/pipx .local/share/uv/python .local/share/uv/tools .local/share/mise/installs
    .local/share/fnm .local/share/pypoetry/venv .local/share/virtualenvs .config/mise/config.toml .virtualenvs sdk
    miniconda3 miniforge3 anaconda3 micromamba .conda/envs .nodenv .goenv .jenv .jdks .local/share/fonts .fonts
    .cache/ms-playwright .cache/puppeteer Library/Caches/ms-playwright Library/Python Library/Java/JavaVirtualMachines
""")
_BESIDE_BIN = _words("lib lib64 libexec include pyvenv.cfg")
_BESIDE_PROGRAM = {
    "cmake": "share/cmake*",
    "go": "api go.env pkg src VERSION",
    "java": "conf jmods jre release",
    "mvn": "boot conf",
}
_CREDENTIALS = _words("""
    .ssh .gnupg .aws .azure .kube .docker .netrc .git-credentials .pypirc .npmrc .pgpass .env .env.local .envrc
    credentials credentials.toml credentials.json auth.json auth.toml
""")
_HOME_CREDENTIALS = _words("""
    .config/gh .config/gcloud .config/git/credentials .cargo/credentials .cargo/credentials.toml .gem/credentials
    .m2/settings-security.xml .gradle/gradle.properties .local/share/keyrings .password-store Library/Keychains
""")
_SYSTEM_CREDENTIALS = _words("/etc/apt/auth.conf /etc/apt/auth.conf.d /usr/local/var /opt/homebrew/var")


@dataclass(frozen=True)
class Machine:
    rules: list[Rule]
    hidden: frozenset[str]
    links: dict[str, str]
    """Toolchains, by their place in a home."""
    files: dict[str, str]
    """The user's package settings, by their place in a home."""
    variables: dict[str, str]
    """Each names a place in a home."""


def is_under(path: str, folder: str) -> bool:
    return path == folder or path.startswith(folder.rstrip("/") + "/")


def harness_files() -> set[str]:
    return {realpath(path) for path in (config.home, config.webharness_home, *ENV_FILES)}


def credentials_in(folder: str) -> set[str]:
    return {realpath(path) for name in _CREDENTIALS if os.path.exists(path := f"{folder}/{name}")}


def carve(root: str, access: str, hidden: Iterable[str]) -> Iterator[Rule]:
    """Grant a folder except its hidden paths. Landlock can only allow, so this grants all their siblings."""
    inside = [path for path in hidden if path != root and is_under(path, root)]
    if not inside:
        yield root, access
        return
    yield root, "list"
    with suppress(OSError), os.scandir(root) as entries:
        for entry in entries:
            if entry.path not in inside and not entry.is_symlink():
                yield from carve(entry.path, access, inside)


# This is most of the cost of starting a command, and it rarely changes.
@cached(TTLCache(256, ttl=60), lock=Lock())
def machine(workspace: str) -> Machine:
    home = realpath(expanduser("~"))
    folders = _outside(workspace, os.get_exec_path())
    # Installers link their programs into a folder on PATH. Links in the system's folders point only to system folders.
    linked = {real for folder in folders if is_under(folder, home) for real in _links_in(folder)}
    prefixes = {dirname(folder) for folder in (*folders, *map(dirname, linked)) if folder.endswith("/bin")}
    links = {name: path for name in (*_TOOLCHAINS, *skills.PLACES) if os.path.exists(path := users_path(name))}
    settings = tool_settings.users_settings()
    files = {name: tool_settings.copy_of(path) for name, path in settings.items() if followed(path)}
    wanted = [
        *_SYSTEM,
        *glob.glob("/Applications/Xcode*.app"),
        SYSTEM_SETTINGS,
        *folders,
        *linked,
        *(path for prefix in prefixes for path in _beside_bin(prefix)),
        *_named_by_variables(),
        *(path for text in files.values() for path in tool_settings.paths_in(text)),
        *links.values(),
        *(path for place in skills.PLACES for path in glob.glob(f"{glob.escape(home)}/{place}/*")),
    ]
    roots = {
        root for root in map(_whole_app, _outside(workspace, wanted)) if not is_under(home, root) or root in _SYSTEM
    }

    hidden = harness_files() | _private_files(SYSTEM_SETTINGS) | set(_SYSTEM_CREDENTIALS)
    private = (*map(users_path, _HOME_CREDENTIALS), *settings.values())
    hidden |= {realpath(path) for path in private if not is_under(path, workspace)}
    variables = {}
    named = {dirname(realpath(path)) for path in os.get_exec_path() if path.endswith("/bin")}
    for folder in sorted(filter(os.path.isdir, {home, *roots, *prefixes, *named, *glob.glob("/opt/*")})):
        if is_under(folder, workspace):
            continue
        hidden |= credentials_in(folder)
        for name in tool_settings.shared_with_secrets(folder):
            hidden.add(realpath(path := f"{folder}/{name}"))
            if folder != home and (replacement := tool_settings.replacement(name)):
                copy, variable, variables[variable] = replacement
                files[copy] = tool_settings.copy_of(path)
    hidden = set(filter(os.path.exists, hidden))

    rules = [(device, "write") for device in _DEVICES]
    rules += (rule for folder in _scratch_folders() for rule in carve(realpath(folder), "share", hidden | {home}))
    for root in roots:
        if not any(is_under(root, path) for path in hidden) and roots.isdisjoint(_folders_above(root, home)):
            # A home may lie in a system folder, as with /usr/home or /opt/app.
            rules += carve(root, "read", hidden | {home})
    return Machine(rules, frozenset(hidden), links, files, variables)


def _scratch_folders() -> list[str]:
    """Folders that programs write to regardless of `TMPDIR`. On a Mac, `mktemp`, `xcrun` and clang do so."""
    if sys.platform == "darwin":
        return list(filter(None, map(os.confstr, (_DARWIN_USER_TEMP_DIR, _DARWIN_USER_CACHE_DIR))))
    return ["/dev/shm"]


def _outside(workspace: str, paths: Iterable[str]) -> list[str]:
    """The real paths of those that exist. The workspace has its own rule, and links in it grant nothing more."""
    found = filter(None, (followed(path) for path in paths if not is_under(path, workspace)))
    return [real for real in found if not is_under(real, workspace)]


def _folders_above(path: str, home: str) -> Iterator[str]:
    """The folders whose rule would cover the path."""
    while (path := dirname(path)) not in (home, "/"):
        yield path


def _links_in(folder: str) -> list[str]:
    with suppress(OSError), os.scandir(folder) as entries:
        return [real for entry in entries if entry.is_symlink() and entry.is_file() and (real := followed(entry.path))]
    return []


def _beside_bin(prefix: str) -> Iterator[str]:
    """The folders that a `bin` folder's programs need. Not the whole prefix, which may be a user's project."""
    yield from (f"{prefix}/{name}" for name in ("bin", *_BESIDE_BIN))
    if os.path.isdir(f"{prefix}/conda-meta"):
        yield prefix
    for program, names in _BESIDE_PROGRAM.items():
        if os.path.exists(path := f"{prefix}/bin/{program}") and not os.path.islink(path):
            yield from (found for name in names.split() for found in glob.glob(f"{glob.escape(prefix)}/{name}"))


def _named_by_variables() -> Iterator[str]:
    for name, value in os.environ.items():
        if TOOLCHAIN_FOLDERS.fullmatch(name) or CERTIFICATES.fullmatch(name):
            yield value
        elif SEARCH_PATHS.fullmatch(name):
            yield from value.replace("file://", "").replace(",", " ").replace(":", " ").split()
        elif name == "CMAKE_PREFIX_PATH":
            yield from (f"{prefix}/{each}" for prefix in value.split(":") if prefix for each in _BESIDE_BIN)


def _whole_app(path: str) -> str:
    """On a Mac a program needs the rest of its bundle, and Xcode's may have any name."""
    bundle, is_in_one, _ = path.partition(".app/Contents/")
    return f"{bundle}.app" if is_in_one else path


@cached(TTLCache(1, ttl=60), lock=Lock())
def _private_files(top: str) -> set[str]:
    """Files that this user may read and others may not. Only these, since each adds many rules to every command."""
    found = set()
    for folder, folders, files in os.walk(realpath(top)):
        for name in (*folders, *files):
            with suppress(OSError):
                status = os.lstat(path := f"{folder}/{name}")
                if not status.st_mode & stat.S_IROTH and (os.access(path, os.R_OK) or os.access(path, os.X_OK)):
                    found.add(path)
    return found
