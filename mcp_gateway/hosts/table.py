"""The eight hosts, as data: where each keeps its servers on macOS, Linux and Windows, and what an entry needs there."""

import os
import shutil
import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path

from harness_site.errors import Conflict

SCRIPTS = frozenset({"harness-mcp", "webharness-mcp", "harnessd"})
"""Our scripts that an entry may name."""


@dataclass(frozen=True)
class Machine:
    platform: str = sys.platform
    environ: Mapping[str, str] = field(default_factory=lambda: os.environ)
    distribution: str = ""
    """Set for Windows as seen from WSL: the WSL distribution in which Harness runs."""

    def folder(self, variable: str, default: Path) -> Path:
        return Path(self.environ.get(variable) or default).expanduser().absolute()

    @property
    def home(self) -> Path:
        return self.folder("USERPROFILE" if self.platform == "win32" else "HOME", Path("~"))

    @property
    def settings(self) -> Path:
        """Where desktop apps keep their settings."""
        if self.platform == "win32":
            return self.folder("APPDATA", self.home / "AppData/Roaming")
        if self.platform == "darwin":
            return self.home / "Library/Application Support"
        return self.folder("XDG_CONFIG_HOME", self.home / ".config")


@dataclass(frozen=True)
class Host:
    name: str
    title: str
    places: Callable[[Machine], list[Path]]
    """Each file that some edition of the host reads. The first is the usual one."""
    restart: str
    """What makes the host load a change."""
    key: str = "mcpServers"
    program: str = ""
    """The host's command, if finding it on `PATH` shows that the host is installed."""
    typed: bool = False
    """Whether an entry says `"type": "stdio"`."""

    @property
    def runs_in_terminal(self) -> bool:
        """From WSL, such a host is assumed to be in WSL too, and any other on Windows."""
        return self.name in ("claude-code", "gemini-cli", "codex")

    def files(self, machine: Machine) -> list[Path]:
        """The config files of the editions that are installed, whether or not they exist yet."""
        places = self.places(machine)
        found = [path for path in places if os.path.exists(path if path.parent == machine.home else path.parent)]
        on_path = self.program and shutil.which(self.program, path=machine.environ.get("PATH", ""))
        return found or (places[:1] if on_path else [])


def _claude_code(machine: Machine) -> list[Path]:
    # If an early version created this file, Claude Code still reads it instead of the other.
    if os.path.exists(early := machine.folder("CLAUDE_CONFIG_DIR", machine.home / ".claude") / ".config.json"):
        return [early]
    return [machine.folder("CLAUDE_CONFIG_DIR", machine.home) / ".claude.json"]


def _claude_desktop(machine: Machine) -> list[Path]:
    file = "Claude/claude_desktop_config.json"
    if machine.platform == "win32":
        # The MSIX build reads its package's own copy of a file in %APPDATA%.
        packages = machine.folder("LOCALAPPDATA", machine.home / "AppData/Local") / "Packages"
        packaged = [folder.parent / file for folder in sorted(packages.glob("Claude_*/LocalCache/Roaming/Claude"))]
        candidates = [path for path in packaged if path.exists()] or packaged
        if len(candidates) > 1:
            raise Conflict(
                f"There are several Claude Desktop packages, so it is unclear which of these is read: "
                f"{', '.join(map(str, candidates))}. Uninstall those that you do not use."
            )
        # Until it has a copy, it reads the real file.
        if candidates and (candidates[0].exists() or not (machine.settings / file).exists()):
            return candidates
    return [machine.settings / file]


def _cursor(machine: Machine) -> list[Path]:
    return [machine.home / ".cursor/mcp.json"]


def _vscode(machine: Machine) -> list[Path]:
    settings = machine.folder("VSCODE_APPDATA", machine.settings)
    users = [settings / edition / "User" for edition in ("Code", "Code - Insiders")]
    if machine.environ.get("VSCODE_PORTABLE"):
        users = [machine.folder("VSCODE_PORTABLE", machine.home) / "user-data/User"]
    return [file for user in users for file in (user / "mcp.json", *sorted(user.glob("profiles/*/mcp.json")))]


def _windsurf(machine: Machine) -> list[Path]:
    devin = machine.home / ".config" if machine.platform == "darwin" else machine.settings
    channels = [machine.home / ".codeium" / name for name in ("windsurf", "windsurf-next", "windsurf-insiders")]
    return [folder / "mcp_config.json" for folder in (*channels, devin / "devin")]


def _zed(machine: Machine) -> list[Path]:
    if machine.platform == "win32":
        return [machine.settings / "Zed/settings.json"]
    if machine.platform == "darwin":
        return [machine.home / ".config/zed/settings.json"]
    return [machine.folder("FLATPAK_XDG_CONFIG_HOME", machine.settings) / "zed/settings.json"]


def _gemini(machine: Machine) -> list[Path]:
    return [machine.folder("GEMINI_CLI_HOME", machine.home) / ".gemini/settings.json"]


def _codex(machine: Machine) -> list[Path]:
    return [machine.folder("CODEX_HOME", machine.home / ".codex") / "config.toml"]


IN_TRUSTED_FOLDER = "start a new session, in a folder that you have trusted"
HOSTS = {
    host.name: host
    for host in (
        Host("claude-code", "Claude Code", _claude_code, IN_TRUSTED_FOLDER, program="claude", typed=True),
        Host(
            "claude-desktop",
            "Claude Desktop",
            _claude_desktop,
            "quit it fully and open it again; it can undo an edit made while it runs, and then this must be repeated",
        ),
        Host("cursor", "Cursor", _cursor, "restart it", typed=True),
        Host("vscode", "VS Code", _vscode, "reload the window", key="servers", program="code", typed=True),
        Host("windsurf", "Windsurf", _windsurf, "restart it"),
        Host("zed", "Zed", _zed, "restart it", key="context_servers", program="zed"),
        Host("gemini-cli", "Gemini CLI", _gemini, IN_TRUSTED_FOLDER, program="gemini"),
        Host("codex", "Codex CLI", _codex, "start a new session", key="mcp_servers", program="codex"),
    )
}
