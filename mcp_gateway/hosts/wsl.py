"""Hosts that run on Windows, as Harness sees them from inside WSL."""

import os
import shutil
import subprocess
from contextlib import suppress

from harness_site.errors import Unavailable
from mcp_gateway.hosts.table import Machine

_CMD = "/mnt/c/Windows/System32/cmd.exe"
_FOLDERS = (
    *("USERPROFILE", "APPDATA", "LOCALAPPDATA"),
    *("CLAUDE_CONFIG_DIR", "VSCODE_APPDATA", "VSCODE_PORTABLE", "GEMINI_CLI_HOME", "CODEX_HOME"),
)


def windows() -> Machine | None:
    """None outside WSL. Its folders are given by their paths in WSL."""
    if not (distribution := os.environ.get("WSL_DISTRO_NAME")):
        return None
    with suppress(OSError, UnicodeError, subprocess.SubprocessError):
        # /u makes it write UTF-16, and not in a code page that could lose a part of the user's name.
        listing = _output(shutil.which("cmd.exe") or _CMD, "/d", "/u", "/c", "set").decode("utf-16-le")
        variables = {name.upper(): value for name, _, value in (line.partition("=") for line in listing.splitlines())}
        folders = {name: _output("wslpath", "-u", variables[name]) for name in _FOLDERS if variables.get(name)}
        if "USERPROFILE" in folders:
            environ = {name: os.fsdecode(path).rstrip("\n") for name, path in folders.items()}
            return Machine("win32", environ, distribution)
    raise Unavailable(
        "Hosts on Windows were not looked for, since cmd.exe or wslpath does not run here. "
        "Turn on interop and automount in /etc/wsl.conf."
    )


def _output(*command: str) -> bytes:
    return subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, check=True, timeout=20).stdout
