"""What this machine's kernel can hold a program to."""

import functools
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass

from harness_site.auth.caller import Permissions
from harness_site.config import config
from runs.workspace.sandbox.keeper import linux, seccomp
from runs.workspace.sandbox.keeper.syscalls import NUMBERS


@dataclass(frozen=True)
class Enforcement:
    mechanism: str
    """Empty where there is no sandbox at all."""
    gaps: tuple[str, ...] = ()
    """What a sandboxed command can still do here, each to follow "a command can"."""
    denies_network: bool = True
    abi: int = 0
    stand_ins: tuple[str, ...] = ()
    """What seccomp enforces because this version of Landlock cannot."""
    listener: bool = False
    """Whether a keeper can be notified of its command's system calls, and read their arguments."""
    copies_descriptors: bool = False
    """Whether it can also take a copy of a command's socket. Docker's default profile forbids that."""

    @property
    def summary(self) -> str:
        if not self.mechanism:
            return "No kernel sandbox: bash asks before each command. It needs macOS, or Linux with Landlock on."
        if self.gaps:
            return f"{self.mechanism}, but a command can {' and '.join(self.gaps)}, so bash asks. Update the kernel."
        network = "can be denied" if self.denies_network else "cannot be denied, so bash asks in runs that deny it"
        sockets = " Commands cannot use Unix sockets of their own either." * ("sockets" in self.stand_ins)
        return f"{self.mechanism}: files, signals and Unix sockets are confined; the network {network}.{sockets}"


_NONE = ("read and change all of the user's files, and reach the user's other programs",)
_NEWER = {
    "truncate": (linux.TRUNCATE_ABI, "empty files outside the workspace"),
    "signals": (linux.SCOPES_ABI, "signal the user's other programs"),
    "sockets": (linux.UNIX_SOCKETS_ABI, "connect to outside Unix sockets"),
}


def enforcement() -> Enforcement:
    return _enforcement(config.max_sandbox_version, config.sandbox_listener)


@functools.cache
def _enforcement(max_version: int | None, may_listen: bool) -> Enforcement:
    if sys.platform == "darwin":
        # Seatbelt cannot be entered from inside another sandbox.
        probe = ["/usr/bin/sandbox-exec", "-p", "(version 1) (allow default)", "/usr/bin/true"]
        if max_version != 0 and subprocess.run(probe, stdin=subprocess.DEVNULL, capture_output=True).returncode == 0:
            return Enforcement("Seatbelt")
    if sys.platform != "linux":
        return Enforcement("", _NONE, denies_network=False)
    abi, filters = linux.landlock_abi(), seccomp.available()
    abi = abi if max_version is None else min(abi, max_version)
    listener = filters and may_listen and _can_listen()
    copies = listener and _can_copy_descriptors()
    if not abi:
        return Enforcement("", _NONE, denies_network=filters, listener=listener, copies_descriptors=copies)
    lacking = [name for name, (since, _) in _NEWER.items() if abi < since]
    stand_ins = tuple(name for name in lacking if filters and (name != "signals" or listener))
    gaps = tuple(_NEWER[name][1] for name in lacking if name not in stand_ins)
    return Enforcement(f"Landlock {abi}{' and seccomp' * filters}", gaps, filters, abi, stand_ins, listener, copies)


def _can_listen() -> bool:
    """Not where a container's runtime holds the one seccomp listener. A filter binds only its thread, which ends."""
    with ThreadPoolExecutor(1) as thread, suppress(OSError):
        os.close(thread.submit(seccomp.install, [], listen=True, is_guard=False).result())
        return True
    return False


def _can_copy_descriptors() -> bool:
    with suppress(OSError), open(os.pidfd_open(os.getpid()), "rb", buffering=0) as own:
        os.close(linux.call("syscall", NUMBERS["pidfd_getfd"], own.fileno(), own.fileno(), 0))
        return True
    return False


def unenforced(permissions: Permissions) -> tuple[str, ...]:
    """What these permissions forbid and a command could do all the same."""
    here = enforcement()
    network = ("use the network",) if permissions.network == "deny" and not here.denies_network else ()
    return (here.gaps if permissions.sandbox == "workspace" else ()) + network
