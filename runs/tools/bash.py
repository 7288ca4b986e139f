"""Shell commands, in the foreground and the background."""

import asyncio
import signal
from typing import Annotated

from msgspec import Meta

from harness_site.errors import Invalid, TooLarge
from runs.toolkit import registry, truncate
from runs.toolkit.tool import Args, Ask, Call, Result, Tier
from runs.workspace.sandbox import enforcement, unenforced
from runs.workspace.sandbox.shell import Shell
from runs.workspace.sandbox.shells import Shells, wait
from runs.workspace.secrets import masks_refuse

DEFAULT_TIMEOUT_SECONDS = 120
MAX_TIMEOUT_SECONDS = 3600
MAX_COMMAND_BYTES = 100_000  # Linux takes 128 KiB in one argument.
UNCONFINED_GRANT = "bash.unconfined"

_HELPERS_SECONDS = 0.1  # Many programs have a helper process that ends just after them.


class BashArgs(Args):
    command: Annotated[str, Meta(min_length=1)]
    timeout_seconds: (
        Annotated[
            float,
            Meta(
                gt=0,
                le=MAX_TIMEOUT_SECONDS,
                description=f"Default {DEFAULT_TIMEOUT_SECONDS}, up to {MAX_TIMEOUT_SECONDS}; none in the background.",
            ),
        ]
        | None
    ) = None
    run_in_background: bool = False
    unsandboxed: Annotated[bool, Meta(description="Asks the user. For git push and the like.")] = False


async def _must_ask(call: Call, args: BashArgs) -> Ask | None:
    masks_refuse(args.command)  # Checked here, before anyone is asked for approval.
    if args.unsandboxed:
        return Ask("This command would run outside the sandbox, with access to all of the user's files.")
    if gaps := unenforced(call.caller.permissions):
        reason = f"This machine cannot fully confine a command: it can {' and '.join(gaps)}. {enforcement().remedy}"
        return Ask(reason, grant=UNCONFINED_GRANT)
    return None


@registry.tool(
    tier=Tier.DANGEROUS,
    tags=("shell", "command", "execute"),
    workspace=True,
    must_ask=_must_ask,
    description=(
        "Run a command in a new shell in the workspace, with no input; cd and variables do not carry over. "
        f"You get the last {truncate.LIMITS}. For files prefer read, edit, grep and glob."
    ),
)
async def bash(call: Call, args: BashArgs) -> Result:
    if len(args.command.encode()) > MAX_COMMAND_BYTES:
        raise TooLarge(f"A command may have {MAX_COMMAND_BYTES:,} bytes. Write it to a file, and run the file.")
    shells, is_plan = call.session.state(Shells), call.session.is_plan
    timeout_seconds = args.timeout_seconds or (None if args.run_in_background else DEFAULT_TIMEOUT_SECONDS)
    shell = await shells.start(call, args.command, timeout_seconds=timeout_seconds, unsandboxed=args.unsandboxed)
    try:
        if args.run_in_background:
            return Result(f"Started shell_id {shell.id}. Read it with job_output. It ends with job_kill or the run.")
        await wait(shell.process.exited, call.max_wait_seconds)
        if shell.stopped_because:
            await shell.process.stop()
        elif shell.process.exited.is_set():
            await wait(shell.process.gone, _HELPERS_SECONDS)
    except asyncio.CancelledError:
        await shell.stop("cancelled")
        await shells.settle(shell)
        raise
    finally:
        shell.stream.close()
    await shells.settle(shell)

    text, notes, cut = _whole(shell) if is_plan else _unread(shell)
    failed = bool(shell.process.exit_code or shell.stopped_because)
    if failed or not shell.process.gone.is_set():
        notes.append(_state(shell, is_plan=is_plan))
    if shell.stopped_because.startswith("timed out"):
        notes.append("If it needs longer, raise timeout_seconds or use run_in_background.")
    if shell.process.gone.is_set() and not cut:
        shells.forget(shell)
    return Result(await _answer(shells, shell, text, notes), failed=failed)


class ShellRef(Args):
    shell_id: str


class JobOutputArgs(ShellRef):
    wait_seconds: Annotated[float, Meta(ge=0, le=600, description="For it to exit. At most 600.")] = 0
    offset: Annotated[int, Meta(ge=0, description="In bytes.")] | None = None
    containing: Annotated[str, Meta(description="Only such lines.")] = ""


@registry.tool(tier=Tier.SAFE, tags=("shell", "background"), workspace=True, read_only=True)
async def job_output(call: Call, args: JobOutputArgs) -> str:
    """Get a shell's state and new output, or search or page its earlier output."""
    shells = call.session.state(Shells)
    shell = shells.get(args.shell_id)
    await wait(shell.process.exited, min(args.wait_seconds, call.max_wait_seconds or args.wait_seconds))
    await shells.settle(shell)
    if args.offset is None and not args.containing:
        text, notes, _ = _unread(shell)
    else:
        text, notes = await _page(shell, args.offset or 0, args.containing)
    return await _answer(shells, shell, text, [*notes, _state(shell)])


@registry.tool(tier=Tier.CAUTION, tags=("shell", "background"), workspace=True)
async def job_kill(call: Call, args: ShellRef) -> str:
    """Stop a shell and all that it started."""
    shells = call.session.state(Shells)
    shell = shells.get(args.shell_id)
    await shell.stop("stopped")
    await shells.settle(shell)
    text, notes, _ = _unread(shell)
    return await _answer(shells, shell, text, [*notes, _state(shell)])


def _whole(shell: Shell) -> tuple[str, list[str], bool]:
    shell.read_bytes = shell.total_bytes
    lost = f"The first {shell.dropped_bytes:,} bytes are lost. Send so long an output to a file."
    return truncate.decode(bytes(shell.output)), [lost] if shell.dropped_bytes else [], False


def _unread(shell: Shell) -> tuple[str, list[str], bool]:
    """The end of the output that the model has not seen, a note on the omitted part, and whether any was omitted."""
    start, shell.read_bytes = shell.read_bytes, shell.total_bytes
    data = shell.output[max(start - shell.dropped_bytes, len(shell.output) - truncate.MAX_BYTES - 1, 0) :]
    kept = truncate.tail(truncate.decode(bytes(data)))
    if not kept.omitted_bytes and len(data) == shell.total_bytes - start:
        return kept.text, [], False
    note = (
        f"This is the end of {shell.total_bytes - start:,} bytes of output. For the rest call job_output with "
        f"shell_id {shell.id} and offset {max(start, shell.dropped_bytes)}, or containing."
    )
    return kept.text, [note], True


async def _page(shell: Shell, offset: int, containing: str) -> tuple[str, list[str]]:
    if offset > shell.total_bytes:
        raise Invalid(f"The shell has printed {shell.total_bytes:,} bytes. Give an offset up to that.")
    notes = [f"The first {shell.dropped_bytes:,} bytes are no longer kept."] if offset < shell.dropped_bytes else []
    position = max(offset, shell.dropped_bytes)
    data = bytes(shell.output[position - shell.dropped_bytes :])

    def choose() -> tuple[bytes, int]:
        chosen: list[bytes] = []
        room, passed = truncate.MAX_BYTES, 0
        for line in data.splitlines(keepends=True):
            if containing.casefold() in truncate.decode(line).casefold():
                if len(line) > room or len(chosen) == truncate.MAX_LINES:
                    return (b"".join(chosen), passed) if chosen else (line[:room], passed + room)
                chosen.append(line)
                room -= len(line)
            passed += len(line)
        return b"".join(chosen), passed

    chosen, passed = await asyncio.to_thread(choose)
    if passed < len(data):
        notes.append(f"There is more from offset {position + passed}.")
    return truncate.decode(chosen), notes


def _state(shell: Shell, *, is_plan: bool = False) -> str:
    code = shell.process.exit_code
    if code is None:
        return f"Still running as shell_id {shell.id}. Wait for it with job_output."
    if reason := shell.stopped_because:
        return f"The command {'' if 'timed out' in reason else 'was '}{reason}. {shell.advice}".strip()
    ended = f"Exit code {code}." if code >= 0 else f"Ended by signal {-code} ({signal.strsignal(-code)})."
    if shell.process.gone.is_set():
        return ended
    until = ", until this call or plan ends" if is_plan else ", until job_kill or the run's end"
    return f"{ended} What it started still runs as shell_id {shell.id}{until}."


async def _answer(shells: Shells, shell: Shell, text: str, notes: list[str]) -> str:
    output = text.removesuffix("\n") or "(no output)"
    return "\n".join([output, *(f"[{note}]" for note in (*notes, *await shell.notes(text), *shells.take_notes(shell)))])
