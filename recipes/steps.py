"""How a plan's step differs from other calls: when it has failed, and what it may not be given."""

import dataclasses
from collections.abc import Iterable
from typing import Any

from harness_site.auth.caller import Caller
from harness_site.errors import Forbidden, HarnessError, Invalid
from harness_site.text import Json, json_text, shorten
from recipes import variables
from recipes.plans import Plan
from runs import shapes
from runs.models import Run
from runs.services.status import run_wait
from runs.toolkit import registry
from runs.toolkit.names import tool_resolve
from runs.toolkit.tool import HARNESS_APP, Call, Result, Tool

INTENT = "intent"
"""The parameter that every recipe may be given."""
RELAY = "mcp.call"
MASK = "[vault value]"
# A shorter secret would match almost any text.
MIN_SECRET_CHARACTERS = 4


def step_tool(tool: Tool, plan: Plan) -> Tool:
    """The tool as a plan calls it."""
    if tool.app != HARNESS_APP:
        return tool
    if tool.name == "run_recipe":
        raise Invalid("A plan cannot run a recipe. Copy that recipe's steps, or call it by itself, as `recipe`.")
    if tool.name == "wait_for_run" and not plan.is_literal:
        return dataclasses.replace(tool, handler=_wait_until_ended)
    return tool


async def _wait_until_ended(call: Call, args: shapes.WaitArgs) -> shapes.RunStatus:
    """The next step depends on the run's work, so keep waiting through questions and approvals."""
    async with call.session.awaiting_work():
        return await run_wait(caller=call.caller, run_id=args.run_id, seconds=args.timeout_seconds, until=Run.ENDED)


def is_built_in(tool: Tool) -> bool:
    return (tool.app, tool.name) in registry.built_in()


async def step_target(caller: Caller, plan: Plan, tool: Tool, arguments: Json) -> tuple[Tool, Json]:
    """The tool that will do the work, and its arguments. A relayed call follows the same rules."""
    while tool.name == RELAY and not tool.fingerprint:  # With a fingerprint, another process serves it.
        relayed = tool.parse(arguments)
        tool, arguments = step_tool(await tool_resolve(caller, relayed.tool, app=relayed.server), plan), relayed.args
    return tool, arguments


def secrets_check(caller: Caller, tool: Tool, arguments: Json, secrets: Iterable[str]) -> None:
    # Runs and schedules store their prompts, and the audit log keeps a granted workspace tool's arguments.
    is_stored = tool.app == HARNESS_APP and (caller.workspace_granted or not tool.workspace)
    if is_stored and masked(arguments, secrets) != arguments:
        raise Forbidden(f"{tool.name} would store a vault value unencrypted. Leave it out.", code="vault_value_refused")


def step_result_check(tool: Tool, result: Result, elapsed_seconds: float) -> None:
    """Raise if the tool's result reports a failure."""
    value = result.value
    if result.failed:
        raise HarnessError(f"{tool.full_name} failed.", code="server_error", status=500, body=result.text)
    if isinstance(value, shapes.RunStatus) and tool.name == "wait_for_run":
        if value.timed_out:
            message = f"Run {value.run_id} is still {value.status}. Increase timeout_seconds to wait longer."
            raise HarnessError(message, code="timeout", elapsedMs=round(elapsed_seconds * 1000), run_id=value.run_id)
        if value.status in Run.ENDED and value.stop_reason != Run.StopReason.FINISHED:
            message, body = f"Run {value.run_id} did not finish ({value.stop_reason}).", value.error or value.output
            raise HarnessError(message, code="server_error", status=500, body=body, run_id=value.run_id)


def secrets_in(value: Any) -> tuple[str, ...]:
    texts = [str(value)] if isinstance(value, int) else variables.strings(value)
    return tuple(text for text in texts if len(text) >= MIN_SECRET_CHARACTERS)


def masked(value: Any, secrets: Iterable[str]) -> Any:
    """With each secret hidden, as it is and as an error message or JSON would quote it."""
    forms = {form for secret in secrets for form in (secret, repr(secret)[1:-1], json_text(secret)[1:-1])}

    def hide(text: str) -> str:
        for form in sorted(forms, key=len, reverse=True):
            text = text.replace(form, MASK)
        return text

    return variables.map_strings(value, hide) if forms else value


def failure(error: HarnessError, plan: Plan, index: int, tool: Tool | None) -> HarnessError:
    """A step's error with all that its caller needs: which step, which app, and what the tool takes."""
    name = tool.full_name if tool else shorten(plan.steps[index].tool, 200)
    code = error.code
    details: Json = {"bundleId": tool.app} if tool else {}
    if code == HarnessError.code:
        code, details = "server_error", details | {"status": 500, "body": error.message}
    elif code == "consent_denied":
        details["reason"] = error.message
    elif code == "invalid_arguments" and tool:
        details["schema"] = tool.schema
    where = "" if plan.is_literal else f"Step {index + 1} ({name}): "
    details |= error.details | {"tool": name} | ({} if plan.is_literal else {"step": index + 1})
    named = HarnessError(where + error.message, code=code, **details)
    named.status = error.status
    return named
