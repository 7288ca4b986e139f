"""Tells the model what the sandbox refused a command, and what to do instead.

The keeper reports most refusals. It does not see reads, so for those the paths in the output are checked.
"""

import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from harness_site.text import shorten
from runs.workspace.sandbox.enforcement import enforcement
from runs.workspace.sandbox.keeper.messages import Launch
from runs.workspace.sandbox.machine import is_under
from runs.workspace.sandbox.process import Peer

_MAX_NAMED = 3
_MAX_LINES = 40

_REFUSED = re.compile(r"permission denied|not permitted|EACCES|EPERM\b|AccessDenied|access is denied", re.IGNORECASE)
_MISSING = re.compile(r"no such file|ENOENT", re.IGNORECASE)
_OFFLINE = re.compile(r"resolve host|name resolution|EAI_AGAIN|socket|connect", re.IGNORECASE)
_UNIX_SOCKET = re.compile(r"unix|\.(sock|pipe)\b", re.IGNORECASE)
_PATHS = (  # In quotes, between colons, and as a word.
    re.compile(r"""['"`\u2018]([^'"`\u2019\n]+)['"`\u2019]"""),
    re.compile(r"(?:^|: )([^:\n]+)(?=: )"),
    re.compile(r"""(?<![\w:/])((?:\.\.)?/[^\s'"`:;,()<>|&\u2019]+)"""),
)
# Programs try these paths by default, and continue without them.
_OPTIONAL = re.compile(
    r"/(__pycache__|hsperfdata_[^/]*|fontconfig|nscd)(/|$)|^(/var)?/run/(systemd|dbus)/|^/dev/log$|^/var/lib/sss/"
)

_ASK = "unsandboxed: true asks the user."
_WRITABLE = f"Use the workspace, $TMPDIR or $HOME. If the task needs more, {_ASK}"
_SENTENCES = {
    "write": f"The sandbox refused to write {{}}. {_WRITABLE}",
    "change": f"The sandbox refused to change the mode, owner, times or attributes of {{}}. {_WRITABLE}",
    "open": f"The sandbox refused to open {{}}. If the task needs it, {_ASK}",
    "own": f"The sandbox has its own $HOME and temporary folders, without {{}}. If the task needs it, {_ASK}",
    "socket": f"The sandbox refused the socket {{}}, which is not this run's. If the task needs it, {_ASK}",
    "signal": f"The sandbox refused to signal process {{}}, which is not this run's. If the task needs it, {_ASK}",
    "network": "The sandbox refused the network: this run may not use it, not even localhost. Work without it.",
    "privileges": f"The sandbox does not let a program become root. If the task needs it, {_ASK}",
    "unix": f"On this machine the sandbox has no Unix sockets. If the task needs one, {_ASK}",
    "terminal": f"On this machine the sandbox has no pseudo-terminals. If the task needs one, {_ASK}",
}


class Denials(Peer):
    def __init__(self) -> None:
        super().__init__("denials", enforcement().listener)
        self._reported: list[tuple[str, str]] = []

    def receive(self, message: Any) -> None:
        if not _OPTIONAL.search(message[1]):
            self._reported.append(message)

    def explain(self, command: str, output: str, *, failed: bool) -> list[str]:
        """Sentences about this part of the command's output. It looks at files, so call it on a thread."""
        launch = self.process.launch
        found, self._reported = self._reported, []
        if launch["rules"] is not None:
            known = {target for _, target in found}
            found += (each for each in _in_output(launch, command, output, failed=failed) if each[1] not in known)
        has_sockets = "sockets" not in launch["stand_ins"] or "sockets" in self.process.peers
        if failed and not has_sockets and any(map(_UNIX_SOCKET.search, filter(looks_refused, output.splitlines()))):
            found.append(("unix", ""))
        if not launch["network"] and not enforcement().listener and failed and _OFFLINE.search(output):
            found.append(("network", ""))
        targets: dict[str, dict[str, None]] = {}
        for kind, target in sorted(found, key=lambda each: os.path.basename(each[1]) not in output):
            targets.setdefault(kind, {})[shorten(target, 200)] = None
        return [_SENTENCES[kind].format(_some(list(names))) for kind, names in targets.items()]


def looks_refused(output: str) -> bool:
    return bool(_REFUSED.search(output))


def _some(names: list[str]) -> str:
    return ", ".join(names[:_MAX_NAMED]) + (f" and {len(names) - _MAX_NAMED} more" if len(names) > _MAX_NAMED else "")


def _in_output(launch: Launch, command: str, output: str, *, failed: bool) -> Iterator[tuple[str, str]]:
    if failed and "no new privileges" in output:
        yield "privileges", ""
    if failed and "out of pty" in output and not enforcement().listener:
        yield "terminal", ""
    lines = [line[:1000] for line in output.splitlines()]
    refusals = [line for line in lines if _REFUSED.search(line)][-_MAX_LINES:]
    named = {path for line in refusals for path in _paths(launch, line)}
    if not any(map(os.path.lexists, named)) and failed and (refusals or not output.strip()):
        named |= set(_paths(launch, command[:10_000]))  # The program did not say which file.
    for path in sorted(named):
        if kind := _refusal(launch, path):
            yield kind, os.path.realpath(path)
    if failed:
        yield from _elsewhere(launch, [line for line in lines if _MISSING.search(line)][-_MAX_LINES:])


def _elsewhere(launch: Launch, lines: list[str]) -> Iterator[tuple[str, str]]:
    """Paths that are missing from the sandbox's private folders, but exist in the user's matching folders."""
    home = launch["variables"].get("HOME", "")
    folders = [(home, home, os.path.expanduser("~"))]
    folders += ((target, source, target) for target, source in launch.get("mounts", {}).items())
    for path in sorted({path for line in lines for path in _paths(launch, line)}):
        for seen, own, users in folders:
            rest = path.removeprefix(seen)
            if is_under(path, seen) and not os.path.lexists(own + rest) and os.path.exists(users + rest):
                yield "own", users + rest


def _paths(launch: Launch, text: str) -> Iterator[str]:
    for pattern in _PATHS:
        for path in pattern.findall(text)[:_MAX_LINES]:
            yield os.path.normpath(os.path.join(launch["folder"], path))


def _refusal(launch: Launch, named: str) -> str:
    """The access to this path that the sandbox refuses, although the user's own rights would allow it."""
    path = os.path.realpath(named)
    if any(is_under(named, target) for target in launch.get("mounts", ())):
        return ""
    accesses = {
        access for top, access in launch["rules"] or () if is_under(path, top) and (access != "list" or path == top)
    }
    if os.access(path, os.R_OK):
        is_private = re.fullmatch(r"/proc/\d+/(environ|maps|mem|io|fd)", path)
        if is_private or not accesses - {"protect"}:
            return "socket" if Path(path).is_socket() else "open"
    # A keeper with a listener reports the writes that follow no link.
    if (enforcement().listener and path == named) or accesses & {"write", "share"}:
        return ""
    return "write" if os.access(path if os.path.exists(path) else os.path.dirname(path), os.W_OK) else ""
