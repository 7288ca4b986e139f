"""What this machine's kernel can enforce."""

import errno
import functools
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from typing import NamedTuple

from harness_site.auth.caller import Permissions
from harness_site.config import config
from runs.workspace.sandbox.keeper import linux, seccomp
from runs.workspace.sandbox.process import keeper_command


class Protection(NamedTuple):
    name: str
    holds: bool
    text: str


@dataclass(frozen=True)
class Enforcement:
    mechanism: str
    """Empty where there is no sandbox at all."""
    gaps: tuple[str, ...] = ()
    """What a sandboxed command can still do here, as phrases that follow "a command can"."""
    denies_network: bool = True
    abi: int = 0
    stand_ins: tuple[str, ...] = ()
    """What seccomp enforces because this version of Landlock cannot."""
    listener: bool = False
    """Whether a keeper can be notified of its command's system calls, and read their arguments."""
    copies_descriptors: bool = False
    """Whether it can also take a copy of a command's socket. Docker's default profile forbids that."""
    private_mounts: bool = False
    """Whether a command can have a mount namespace. Ubuntu 24.04 and Docker do not allow that."""
    no_listener_because: str = ""

    @property
    def guards_network(self) -> bool:
        """Whether `network: "ask"` is enforced for a program that ignores the proxy variables."""
        return self.listener or self.mechanism == "Seatbelt"

    @property
    def remedy(self) -> str:
        """Why there are gaps, or how to close them."""
        if not self.mechanism:
            return "The sandbox needs macOS, or Linux 5.13 or later with Landlock on."
        return f"Harness has no seccomp listener: {self.no_listener_because}."

    @property
    def summary(self) -> str:
        if not self.mechanism:
            return f"No kernel sandbox: bash asks before each command. {self.remedy}"
        if self.gaps:
            return f"{self.mechanism}, but a command can {' and '.join(self.gaps)}, so bash asks. {self.remedy}"
        network = "can be denied" if self.denies_network else "cannot be denied, so bash asks in runs that deny it"
        return f"{self.mechanism}: files, signals and Unix sockets are confined; the network {network}."

    @property
    def protections(self) -> list[Protection]:
        """What `summary` leaves out."""
        limits = Protection("limits", True, "A command that passes a run's memory, processes or disk is stopped.")
        if not self.abi:
            return [limits, self._network]

        def either(name: str, holds: bool, yes: str, no: str) -> Protection:
            return Protection(name, holds, yes if holds else no)

        return [
            either(
                "metadata",
                self.listener,
                "Modes, owners and times outside the workspace cannot be changed.",
                "A command can change the modes and times of the user's files, and the priorities of other programs. "
                f"{self.remedy}",
            ),
            either(
                "terminals",
                self.listener,
                "Commands have pseudo-terminals, and cannot reach the user's.",
                f"Commands have no pseudo-terminals{', and no moves across folders' * (self.abi == 1)}. {self.remedy}",
            ),
            either(
                "sockets",
                self.abi >= linux.UNIX_SOCKETS_ABI or self.copies_descriptors,
                "Commands can use their own run's Unix sockets"
                + (", but none for datagrams before Landlock 9." if self.abi < linux.UNIX_SOCKETS_ABI else "."),
                'With the network at "allow", commands cannot use Unix sockets: pidfd_getfd is refused, as Docker does '
                "without --cap-add SYS_PTRACE."
                if self.listener
                else f"Commands cannot use Unix sockets. {self.remedy}",
            ),
            either(
                "temporary files",
                self.private_mounts,
                "A run has its own /tmp and /dev/shm.",
                "Mount namespaces are not allowed here. So /tmp is closed to commands, and they can reach the user's "
                "System V memory and read files in /dev/shm whose names they know.",
            ),
            limits,
            self._network,
        ]

    @property
    def _network(self) -> Protection:
        asks = 'With the network at "ask", '
        if not self.guards_network:
            text = f"a program that ignores the proxy variables reaches any host, so bash asks. {self.remedy}"
        elif not self.listener:
            text = "commands reach hosts, and their own servers, only through the proxy."
        elif not self.copies_descriptors:
            text = "TCP and DNS are guarded, and commands have no UDP: pidfd_getfd is refused, as it is by Docker."
        else:
            text = "TCP, UDP and DNS are guarded, also for programs that ignore the proxy variables."
        return Protection("network", self.guards_network, asks + text)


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
    problem = _listener_problem() if may_listen else "HARNESS_SANDBOX_LISTENER is false"
    listener = not problem
    lacking = [name for name, (since, _) in _NEWER.items() if 0 < abi < since]
    stand_ins = tuple(name for name in lacking if filters and (name != "signals" or listener))
    return Enforcement(
        mechanism=f"Landlock {abi}{' and seccomp' * filters}" if abi else "",
        gaps=tuple(_NEWER[name][1] for name in lacking if name not in stand_ins) if abi else _NONE,
        denies_network=filters,
        abi=abi,
        stand_ins=stand_ins,
        listener=listener,
        copies_descriptors=listener and _can_copy_descriptors(),
        private_mounts=bool(abi) and _can_mount(),
        no_listener_because=problem,
    )


def _listener_problem() -> str:
    if not seccomp.available():
        return "this kernel or processor has no seccomp filters that Harness knows"
    if int(linux.read("/proc/sys/kernel/yama/ptrace_scope") or 0) >= (2 if os.geteuid() else 3):
        return "kernel.yama.ptrace_scope keeps it from reading a command's calls"
    with ThreadPoolExecutor(1) as thread:  # A filter applies only to its thread, which then ends.
        try:
            os.close(thread.submit(seccomp.install, [], listen=True, is_guard=False).result())
        except OSError as error:
            if error.errno != errno.EBUSY:
                return f"the kernel refused it ({os.strerror(error.errno or 0)})"
            return (
                "a process can have only one, and what started Harness holds it. "
                "WSL does so with networkingMode=mirrored, as do some containers and sandboxes"
            )
    return ""


@functools.cache
def _can_mount() -> bool:
    probe = keeper_command("from keeper.mounts import mount_privately; mount_privately({})")
    return subprocess.run(probe, stdin=subprocess.DEVNULL, capture_output=True).returncode == 0


def _can_copy_descriptors() -> bool:
    with suppress(OSError), open(os.devnull, "rb", buffering=0) as own:
        os.close(linux.copy_descriptor(os.getpid(), own.fileno()))
        return True
    return False


def unenforced(permissions: Permissions) -> tuple[str, ...]:
    """What these permissions forbid but a command could still do."""
    here = enforcement()
    network: tuple[str, ...] = ()
    if permissions.network == "deny" and not here.denies_network:
        network = ("use the network",)
    elif permissions.network == "ask" and not here.guards_network:
        network = ("reach any host if it ignores the proxy variables",)
    return (here.gaps if permissions.sandbox == "workspace" else ()) + network
