"""Have the user's service manager start the daemon at login."""

import hashlib
import os
import plistlib
import re
import shutil
import subprocess
from abc import ABC, abstractmethod
from collections.abc import Mapping
from pathlib import Path
from typing import ClassVar, Literal

from harness_site import home
from harness_site.config import Config, config
from harness_site.daemon_start import LOG_NAME, serve_command
from harness_site.errors import Invalid, Unavailable

State = Literal["running", "stopped", "failed"]

COMMAND_SECONDS = 30


def _name() -> str:
    """Each home has a service of its own."""
    is_usual = config.home == Config().home.expanduser().resolve()
    return "harness" if is_usual else f"harness-{hashlib.sha256(bytes(config.home)).hexdigest()[:8]}"


def _command() -> list[str]:
    # Both managers restart the daemon only after a failure, so not after `stop` or when a daemon already runs.
    return [*serve_command(), "--unless-running"]


class Manager(ABC):
    program: ClassVar[tuple[str, ...]]
    file: Path
    errors: str
    """Where to read why the daemon did not start."""

    @abstractmethod
    def _text(self, variables: Mapping[str, str]) -> str: ...

    @abstractmethod
    def _enable(self) -> None: ...

    @abstractmethod
    def start(self) -> None: ...

    @abstractmethod
    def remove(self) -> None:
        """Also ends the daemon, if the service started it."""

    @abstractmethod
    def state(self) -> State: ...

    def install(self, variables: Mapping[str, str]) -> None:
        """If the manager refuses, the file is left as it was."""
        if invalid := [text for text in (*_command(), *variables.values()) if not text.isprintable()]:
            raise Invalid(f"A service cannot be given {invalid[0]!r}. Use paths without control characters.")
        try:
            earlier = self.file.read_text(encoding="utf-8") if self.file.exists() else None
            self.file.parent.mkdir(parents=True, exist_ok=True)
            self._write(self._text(variables))
        except OSError as error:
            raise Unavailable(f"Cannot write {self.file}: {error.strerror}.") from None
        try:
            self._enable()
        except Unavailable:
            self.file.unlink() if earlier is None else self._write(earlier)
            raise

    def _write(self, text: str) -> None:
        home.write_private(self.file, text)
        self.file.chmod(0o644)  # systemd warns of a unit that others cannot read.

    def _call(self, *arguments: str, check: bool = True) -> str:
        command = [*self.program, *arguments]
        try:
            done = subprocess.run(
                command, stdin=subprocess.DEVNULL, capture_output=True, errors="replace", timeout=COMMAND_SECONDS
            )
        except subprocess.TimeoutExpired:
            raise Unavailable(f"{' '.join(command)} did not end within {COMMAND_SECONDS} seconds.") from None
        if check and done.returncode:
            raise Unavailable(
                f"{' '.join(command)} failed: {done.stderr.strip() or f'exit {done.returncode}'}\n"
                "It needs your own login session, not sudo or a container. "
                f"To start the daemon without a service: {home.command('start')}"
            )
        return done.stdout


class Systemd(Manager):
    program = ("systemctl", "--user")

    def __init__(self) -> None:
        self.unit = f"{_name()}.service"
        self.file = Path(os.environ.get("XDG_CONFIG_HOME") or Path.home() / ".config", "systemd/user", self.unit)
        self.errors = f"journalctl --user --unit {self.unit}"

    def _text(self, variables: Mapping[str, str]) -> str:
        program, *arguments = _command()
        if re.search(r"[\"'\\$]", program):  # systemd refuses these in the program's path, but not in an argument.
            program, arguments = "/usr/bin/env", [program, *arguments]
        words = [program, *(argument.replace("$", "$$") for argument in arguments)]
        environment = "\n".join(f"Environment={_quoted(f'{name}={value}')}" for name, value in variables.items())
        return f"""\
# Written by `harness service install`. Settings and keys belong in the .env file of HARNESS_HOME.
[Unit]
Description=Harness
StartLimitIntervalSec=120
StartLimitBurst=5

[Service]
Type=exec
ExecStart={" ".join(map(_quoted, words))}
WorkingDirectory=/
{environment}
Restart=on-failure
RestartSec=5
# The daemon ends its own commands, and keeps running if one runs out of memory.
KillMode=mixed
OOMPolicy=continue

[Install]
WantedBy=default.target
"""

    def _enable(self) -> None:
        self._call("daemon-reload")
        self._call("enable", self.unit)

    def start(self) -> None:
        self._call("reset-failed", self.unit, check=False)  # It may have reached its limit of starts.
        self._call("start", self.unit)

    def remove(self) -> None:
        self._call("disable", "--now", self.unit)
        self.file.unlink()
        self._call("daemon-reload")

    def state(self) -> State:
        # With Type=exec, "activating" is the pause before a restart.
        states: dict[str, State] = {"active": "running", "failed": "failed", "activating": "failed"}
        return states.get(self._call("is-active", self.unit, check=False).strip(), "stopped")


def _quoted(word: str) -> str:
    return '"' + word.replace("\\", "\\\\").replace('"', '\\"').replace("%", "%%") + '"'


class Launchd(Manager):
    program = ("launchctl",)

    def __init__(self) -> None:
        self.label, self.domain = f"local.{_name()}", f"gui/{os.getuid()}"
        self.target = f"{self.domain}/{self.label}"
        self.file = Path.home() / "Library/LaunchAgents" / f"{self.label}.plist"
        self.errors = str(config.home / LOG_NAME)

    def _text(self, variables: Mapping[str, str]) -> str:
        agent = {
            "Label": self.label,
            "ProgramArguments": _command(),
            "WorkingDirectory": "/",
            "EnvironmentVariables": dict(variables),
            "RunAtLoad": True,
            "KeepAlive": {"SuccessfulExit": False},
            "ProcessType": "Interactive",  # Otherwise launchd throttles the daemon and the builds that runs start.
            "StandardErrorPath": self.errors,
        }
        return plistlib.dumps(agent).decode()

    def _enable(self) -> None:
        self._call("enable", self.target)

    def start(self) -> None:
        self._call("bootout", self.target, check=False)  # A loaded agent would keep its old file.
        self._call("bootstrap", self.domain, str(self.file))

    def remove(self) -> None:
        self._call("bootout", self.target, check=False)  # It may not be loaded.
        self.file.unlink()

    def state(self) -> State:
        text = self._call("print", self.target, check=False)
        if re.search(r"(?m)^\s*pid = \d", text):
            return "running"
        return "failed" if re.search(r"last exit code = [1-9]", text) else "stopped"


def manager_find() -> Manager:
    for kind in (Launchd, Systemd):
        if shutil.which(kind.program[0]):
            return kind()
    raise Unavailable(
        "This machine has neither systemctl nor launchctl. "
        f"Have its own service manager run this at login: {home.command('serve')}"
    )
