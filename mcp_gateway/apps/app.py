"""What every kind of app has in common, and the ways in which a call to one fails."""

import re
from dataclasses import dataclass
from enum import StrEnum
from typing import Any

from harness_site.errors import Conflict, HarnessError
from runs.toolkit.tool import HARNESS_APP, Tool

CANARY_APP = "io.webharness.canary"
BUILT_IN_NAMES = {CANARY_APP: "Canary", HARNESS_APP: "Harness"}
RESERVED_NAMES = {*BUILT_IN_NAMES, "canary"}
TEXT_IS_JSON = "io.webharness/textIsJson"
"""In a result's `_meta`. Before 2026-07-28 only an object can be structured content, and a value may be a list."""
IDENTITY_KEY = "io.webharness/identity"
"""In the `_meta` of a daemon's answer to `initialize`."""
DEPTH_KEY = "io.webharness/depth"
"""In the `_meta` of a call from one Harness to another, so that a loop of them ends."""
IS_HARNESS = (
    "is Harness. As its own server, it would let runs start runs without limit. To add another Harness, use its URL."
)
BUNDLE_ID = re.compile(r"[A-Za-z0-9_][A-Za-z0-9_-]*(\.[A-Za-z0-9_-]+)*")

Roots = tuple[str, ...]
"""The folders that a server should work in."""


class Kind(StrEnum):
    BUILT_IN = "built_in"
    PORT_FILE = "port_file"
    SERVER = "server"


class Status(StrEnum):
    RUNNING = "running"
    IDLE = "idle"
    """It starts on first use."""
    DOWN = "down"
    NEEDS_SIGN_IN = "needs_sign_in"
    OFF = "off"


class AppError(HarnessError):
    """An app failed. The code is `app_unreachable`, `unauthorized`, `timeout`, `invalid_response` or `server_error`."""

    status = 502


@dataclass(eq=False)
class Failure(Exception):
    """A failure as the connection sees it. The app turns it into an `AppError`."""

    code: str
    reason: str = ""
    status: int = 500
    undelivered: bool = False
    """The server certainly did not act on the request."""
    needs_sign_in: bool = False
    challenge: Any = None
    """The server's OAuth challenge, which may ask for more scopes."""
    data: Any = None
    """The structured part of the server's error."""
    blocks: tuple[dict[str, Any], ...] = ()


class App:
    """A built-in app, and the base class of the other kinds."""

    kind = Kind.BUILT_IN

    def __init__(self, bundle_id: str, name: str, tools: dict[str, Tool] | None = None, port: int | None = None):
        self.bundle_id = bundle_id
        self.name = name
        self.port = port
        self.tools = tools or {}
        """By capability, including the disabled ones."""
        self.status = Status.RUNNING
        self.error = ""
        """Why it last failed."""

    @property
    def is_gone(self) -> bool:
        return False

    @property
    def stderr_tail(self) -> str:
        return ""

    async def look_for(self, capability: str) -> Tool | None:
        return None

    async def refresh(self) -> None:
        """Update its status and tools, if that is quick. Never raises."""

    async def restart(self) -> None:
        raise Conflict(
            f"{self.bundle_id} is part of Harness and always running, so there is nothing to restart.",
            code="cannot_restart",
            bundleId=self.bundle_id,
        )
