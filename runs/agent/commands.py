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
from runs.workspace.secrets import masked

OUTPUT_BYTES = 8000


class CommandArgs(Args):
    command: str


async def _must_ask(call: Call, args: CommandArgs) -> Ask | None:
    """Where `bash` would: on a machine that cannot confine a command."""
    bash = registry.get("bash")
    return await bash.must_ask(call, bash.parse({"command": args.command})) if bash.must_ask else None


async def command_run(
    session: RunSession, name: str, command: str, *, call_id: str, at_top: bool, extras: Setup | None = None
) -> Outcome:
    """Through the gate, as `harness.<name>`, so that it is audited and a plugin's rules apply.

    The user gave the command, so the run's `allowed_tools` and approval policy, which are about the model, do not.
    `at_top` starts it at the top of the repository.
    """

    async def run(call: Call, args: CommandArgs) -> Result:
        shells = session.state(Shells)
        outcome = await shells.run(call, args.command, timeout_seconds=config.max_check_seconds, extras=extras)
        output = truncate.tail(await masked(call.caller, outcome.output), max_bytes=OUTPUT_BYTES).text
        return Result(replace(outcome, output=output))

    caller = session.run.caller
    caller = caller.replace(
        allowed_tools=None, permissions=msgspec.structs.replace(caller.permissions, approval="none")
    )
    if at_top and (top := str(await asyncio.to_thread(project_top, caller.workspace))) != caller.workspace:
        if caller.origin:  # All of a clone is the run's own.
            caller = caller.replace(workspace=top)
        else:
            command = f"cd {shlex.quote(top)} || exit; {command}"
    # `read_only` has it repeated after a crash, and keeps what it writes out of the agent's diff.
    tool = define(run, name=name, tier=Tier.DANGEROUS, workspace=True, read_only=True, must_ask=_must_ask)
    session.doing(f"{name} {command}")
    try:
        outcome: Outcome = (await gate.call(Call(caller, session, call_id), tool, {"command": command})).value
    finally:
        session.run.progress.logged.pop(call_id, None)
    return outcome
