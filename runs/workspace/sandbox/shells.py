"""A session's shells: their output, their time limits, and their end when the session ends."""

import asyncio
import shutil
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import dataclass

from harness_site.auth.caller import Caller
from harness_site.config import config
from harness_site.errors import Busy, NotFound
from harness_site.text import gist, shorten
from runs.notify.notices import notice_add
from runs.toolkit import truncate
from runs.toolkit.tool import Call
from runs.workspace.paths import Root
from runs.workspace.sandbox.enforcement import enforcement
from runs.workspace.sandbox.hooks.guard import GitGuard
from runs.workspace.sandbox.limits import Limits
from runs.workspace.sandbox.process import Peer
from runs.workspace.sandbox.programs import Setup, is_confined, start
from runs.workspace.sandbox.shell import Shell, Stream
from runs.workspace.sandbox.temporary import Temporary

MAX_RUNNING = 16
MAX_ENDED = 8
_SWEEP_SECONDS = 2


async def wait(event: asyncio.Event, seconds: float | None) -> bool:
    with suppress(TimeoutError):
        async with asyncio.timeout(seconds):
            await event.wait()
    return event.is_set()


@dataclass(frozen=True)
class Outcome:
    exit_code: int
    """Negative if a signal ended the command."""
    output: str
    """The end of stdout and stderr together."""
    stopped_because: str
    """Such as "timed out after 60 s". Empty if the command ended by itself."""
    notes: list[str]
    """What the sandbox refused or disabled."""

    @property
    def ok(self) -> bool:
        return self.exit_code == 0 and not self.stopped_because


class Shells:
    """Kept in `Session.state`."""

    def __init__(self) -> None:
        self.peers: dict[str, Callable[[Call, Shell], Awaitable[Peer | None]]] = {}
        """Each is asked for a handler before a shell starts."""
        self._shells: dict[str, Shell] = {}
        self._guard = GitGuard()
        self._stopped: list[Shell] = []
        self._temporary: Temporary | None = None
        self._starting = asyncio.Lock()

    def get(self, shell_id: str) -> Shell:
        if shell := self._shells.get(shell_id):
            return shell
        known = "; ".join(f"{shell.id} ({shorten(shell.command, 40)})" for shell in self._shells.values())
        raise NotFound(
            f"There is no shell {shorten(shell_id, 40)!r}. Shells end with their run, and when Harness restarts. "
            + (f"These exist: {known}." if known else "Start one with bash and run_in_background."),
            code="shell_not_found",
        )

    def forget(self, shell: Shell) -> None:
        self._shells.pop(shell.id, None)

    def running_commands(self) -> list[str]:
        return [shell.command for shell in self._shells.values() if not shell.process.gone.is_set()]

    def take_notes(self, shown: Shell) -> list[str]:
        """What has been disabled since the last call, and which other shells exceeded a limit."""
        notes = [
            f"Shell {each.id} was {each.stopped_because}. {each.advice}" for each in self._stopped if each != shown
        ]
        self._stopped = []
        return notes + self._guard.take_notes()

    async def start(
        self,
        call: Call,
        command: str,
        *,
        timeout_seconds: float | None,
        unsandboxed: bool,
        is_own: bool = False,
        extras: Setup | None = None,
    ) -> Shell:
        """With `is_own`, it is a check or a setup: it fails if a part of it does, and `MAX_RUNNING` does not apply."""
        shell = Shell(command, Stream(call.output), unsandboxed=unsandboxed)
        extras = extras or {}
        async with self._starting:
            if not is_own:
                self._make_room()
            if not self._temporary:
                self._temporary = Temporary()
                call.session.exits.push_async_callback(self._close, call.caller, self._temporary)
                await _notify_of_gaps(call.caller)
            shell.process = await start(
                call.caller,
                [*_interpreter(is_strict=is_own), "-c", command],
                stdout=shell.add,
                write_paths=extras.get("write_paths", ()),
                variables=extras.get("variables", {}),
                temporary=self._temporary,
                unsandboxed=unsandboxed,
                run=_run_of(call),
                call=call,
                public_hosts=extras.get("public_hosts", False),
                peers=await self._peers(call, shell, self._temporary),
            )
            shell.watch = asyncio.create_task(self._watch(shell, call.caller, timeout_seconds))
            self._shells[shell.id] = shell
        return shell

    async def run(self, call: Call, command: str, *, timeout_seconds: float, extras: Setup | None = None) -> Outcome:
        """Run a check or a setup to its end. Nothing that it started outlives this call."""
        shell = await self.start(
            call, command, timeout_seconds=timeout_seconds, unsandboxed=False, is_own=True, extras=extras
        )
        try:
            await shell.process.exited.wait()
        finally:
            shell.stream.close()
            await shell.stop("cancelled")
            await self.settle(shell)
            self.forget(shell)
        output = truncate.tail(truncate.decode(bytes(shell.output[-truncate.MAX_BYTES - 1 :]))).text
        notes = [*await shell.notes(output), *self.take_notes(shell)]
        return Outcome(shell.process.exit_code or 0, output, shell.stopped_because, notes)

    async def settle(self, shell: Shell) -> None:
        """Bring the notes up to date, before the model is answered."""
        if shell.process.gone.is_set():
            await asyncio.shield(shell.watch)
        else:
            await self._guard.sweep()

    async def _peers(self, call: Call, shell: Shell, temporary: Temporary) -> list[Peer]:
        confined = is_confined(call.caller, unsandboxed=shell.unsandboxed)
        folders = [str(Root.of(call.caller).path), *temporary.paths, str(config.home)]
        peers: list[Peer] = [
            Limits(_run_of(call), folders, is_confined=confined, stopped=shell.passed_limit),
            shell.denials,
        ]
        if guard := await self._guard.peer(call.caller, unsandboxed=shell.unsandboxed):
            peers.append(guard)
        return peers + [peer for make in list(self.peers.values()) if (peer := await make(call, shell))]

    def _make_room(self) -> None:
        ended = [shell for shell in self._shells.values() if shell.watch.done()]
        for shell in ended[:-MAX_ENDED]:
            self.forget(shell)
        if len(running := [shell.id for shell in self._shells.values() if not shell.watch.done()]) >= MAX_RUNNING:
            raise Busy(f"{MAX_RUNNING} shells are still running: {', '.join(running)}. End one with job_kill.")

    async def _watch(self, shell: Shell, caller: Caller, timeout_seconds: float | None) -> None:
        async def limit() -> None:
            if not await shell.process.clock.wait(shell.process.exited, timeout_seconds):
                await shell.stop(f"timed out after {timeout_seconds:g} s")

        async with asyncio.TaskGroup() as group:
            group.create_task(limit())
            while not await wait(shell.process.gone, _SWEEP_SECONDS):
                await self._guard.sweep()
        await shell.process.stop()
        if shell.advice:
            self._stopped.append(shell)
            await notice_add(caller, f"The command `{gist(shell.command, 80)}` was {shell.stopped_because}.")
        await self._guard.sweep()

    async def _close(self, caller: Caller, temporary: Temporary) -> None:
        shells, running = list(self._shells.values()), self.running_commands()
        await asyncio.gather(*(shell.stop("stopped") for shell in shells))
        try:
            await asyncio.gather(*map(self.settle, shells))
        finally:
            self._temporary = None
            await asyncio.to_thread(temporary.remove)
        for command in running:
            await notice_add(
                caller, f"The shell `{gist(command, 80)}` still ran, and was stopped: shells end with their run."
            )


def _interpreter(*, is_strict: bool) -> list[str]:
    """A strict one fails at the first command that fails, also in a pipeline such as `pytest | tail`."""
    program, strict = ("bash", ["-e", "-o", "pipefail"]) if shutil.which("bash") else ("sh", ["-e"])
    return [program, *strict] if is_strict else [program]


async def _notify_of_gaps(caller: Caller) -> None:
    for protection in enforcement().protections:
        if protection.name == "metadata" and not protection.holds and is_confined(caller):
            await notice_add(caller, protection.text)


def _run_of(call: Call) -> str:
    """Subagents count as the run that started them."""
    return call.caller.lineage[0] if call.caller.lineage else call.session.id
