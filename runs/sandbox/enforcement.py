"""What this machine's kernel can hold a program to."""

import functools
import subprocess
import sys
from dataclasses import dataclass

from harness_site.caller import Permissions
from harness_site.config import config
from runs.sandbox import linux


@dataclass(frozen=True)
class Enforcement:
    mechanism: str
    """Empty where there is no sandbox at all."""
    gaps: tuple[str, ...] = ()
    """What a sandboxed command can still do here, each to follow "a command can"."""
    denies_network: bool = True
    abi: int = 0

    @property
    def summary(self) -> str:
        if not self.mechanism:
            return "No kernel sandbox: bash asks before each command. It needs macOS, or Linux with Landlock on."
        if self.gaps:
            return f"{self.mechanism}, but a command can {' and '.join(self.gaps)}, so bash asks. Update the kernel."
        return f"{self.mechanism}: files, signals, Unix sockets and the network are confined."


_NONE = ("read and change all of the user's files, and reach the user's other programs",)


def enforcement() -> Enforcement:
    return _enforcement(config.max_sandbox_version)


@functools.cache
def _enforcement(max_version: int | None) -> Enforcement:
    if sys.platform == "darwin":
        # Seatbelt cannot be entered from inside another sandbox.
        probe = ["/usr/bin/sandbox-exec", "-p", "(version 1) (allow default)", "/usr/bin/true"]
        if max_version != 0 and subprocess.run(probe, stdin=subprocess.DEVNULL, capture_output=True).returncode == 0:
            return Enforcement("Seatbelt")
    if sys.platform != "linux":
        return Enforcement("", _NONE, denies_network=False)
    abi, seccomp = linux.landlock_abi(), linux.has_seccomp()
    abi = abi if max_version is None else min(abi, max_version)
    if not abi:
        return Enforcement("", _NONE, denies_network=seccomp)
    holds = {
        "empty files outside the workspace": abi >= linux.TRUNCATE_ABI,
        "signal the user's other programs": abi >= linux.SCOPES_ABI,
        "connect to outside Unix sockets": abi >= linux.UNIX_SOCKETS_ABI or seccomp,
    }
    gaps = tuple(gap for gap, held in holds.items() if not held)
    return Enforcement(f"Landlock {abi}{' and seccomp' * seccomp}", gaps, denies_network=seccomp, abi=abi)


def unenforced(permissions: Permissions) -> tuple[str, ...]:
    """What these permissions forbid and a command could do all the same."""
    here = enforcement()
    network = ("use the network",) if permissions.network == "deny" and not here.denies_network else ()
    return (here.gaps if permissions.sandbox == "workspace" else ()) + network
