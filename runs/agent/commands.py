"""A command that Harness itself runs for a run: its check, or its worktree's setup."""

import asyncio
import shlex
from dataclasses import replace

import msgspec

from harness_site.config import config
from runs import gate
from runs.agent.session import RunSession
from runs.toolkit import registry, truncate
from runs.toolkit.tool import Args, Ask, Call, Result, Tier, define
from runs.workspace.project import project_top
from runs.workspace.sandbox.programs import Setup
from runs.workspace.sandbox.shells import Outcome, Shells

OUTPUT_BYTES = 8000


class CommandArgs(Args):
    command: str


async def _must_ask(call: Call, args: CommandArgs) -> Ask | None:
    """Ask whenever `bash` would: on a machine that cannot confine a command."""
    bash = registry.get("bash")
    return await bash.must_ask(call, bash.parse({"command": args.command})) if bash.must_ask else None


def how_it_ended(outcome: Outcome) -> str:
    return f"was stopped: {outcome.stopped_because}" if outcome.stopped_because else f"exited with {outcome.exit_code}"


async def command_run(
    session: RunSession, name: str, command: str, *, call_id: str, at_top: bool, extras: Setup | None = None
) -> Outcome:
    """Run a command through the gate, as `harness.<name>`, so that it is audited and plugins' rules apply.

    The user gave the command, so the run's `allowed_tools` and approval policy, which restrict the model, do not apply.
    Its writes are not recorded as the agent's, and it is run again after a crash. `at_top` starts it at the top of the
    repository.
    """

    async def run(call: Call, args: CommandArgs) -> Result:
        shells = session.state(Shells)
        outcome = await shells.run(call, args.command, timeout_seconds=config.max_check_seconds, extras=extras)
        return Result(outcome, failed=not outcome.ok)

    caller = session.run.caller
    caller = caller.replace(
        allowed_tools=None, permissions=msgspec.structs.replace(caller.permissions, approval="none")
    )
    if at_top and (top := str(await asyncio.to_thread(project_top, caller.workspace))) != caller.workspace:
        if caller.origin:  # The whole clone belongs to the run.
            caller = caller.replace(workspace=top)
        else:
            command = f"cd {shlex.quote(top)} || exit; {command}"
    tool = define(run, name=name, tier=Tier.DANGEROUS, workspace=True, must_ask=_must_ask)
    session.doing(f"{name} {command}")
    try:
        result = await gate.call(Call(caller, session, call_id), tool, {"command": command}, record_changes=False)
    finally:
        session.call_forget(call_id)
    outcome: Outcome = result.value
    # Cut only after the gate has masked it, since a part of a secret would not be recognized.
    return replace(outcome, output=truncate.tail(outcome.output, max_bytes=OUTPUT_BYTES).text)
