"""The one way to call a tool. Every route resolves the name first, and then comes through here."""

import logging
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path
from typing import Any

import msgspec

from harness_site import home, traces
from harness_site.auth.caller import HOME_KEY, Caller
from harness_site.db import OUTAGE
from harness_site.errors import Forbidden, HarnessError, internal_error
from runs.models import AuditEntry
from runs.policy.approvals import ConsentDenied, ConsentNeeded, Need, approval_obtain
from runs.policy.audit import audit_record
from runs.policy.grants import is_granted
from runs.policy.rights import call_rights_check
from runs.signals import tool_call_starting
from runs.toolkit import registry
from runs.toolkit.tool import HARNESS_APP, Ask, Call, Result, Tier, Tool
from runs.workspace import mentions
from runs.workspace.changes import capture
from runs.workspace.secrets.calls import arguments_masked, handle_masked, secrets_read
from runs.workspace.seen import around_command

logger = logging.getLogger(__name__)

Decision = AuditEntry.Decision


async def call(call: Call, tool: Tool, arguments: Any, *, record_changes: bool = True) -> Result:
    """Check, ask, audit, and run. Every failure is a `HarnessError`, or an outage of the database.

    Without `record_changes`, the files that it writes are left out of the run's diff and undo.
    """
    if not traces.are_on():
        return await _call(call, tool, arguments, record_changes)
    name = tool.catalog_name or tool.full_name.removeprefix(f"{HARNESS_APP}.")
    attributes = {
        "gen_ai.tool.name": name,
        "gen_ai.tool.type": "function",
        "gen_ai.tool.call.id": call.id,
        "harness.run.id": call.caller.run_id,
    }
    with traces.span("execute_tool", name, attributes, parent=call.caller.traceparent) as span:
        call = replace(call, caller=call.caller.in_trace(span.traceparent))  # For the runs and jobs that it starts.
        result = await _call(call, tool, arguments, record_changes)
        if result.failed:
            span.fail("tool_error")
        return result


async def _call(call: Call, tool: Tool, arguments: Any, record_changes: bool) -> Result:
    try:
        try:
            check(call, tool)
            await call_rights_check(call, tool)
            args = tool.parse(arguments)
            if tool_call_starting.receivers:
                await tool_call_starting.asend(Tool, call=call, tool=tool, arguments=msgspec.to_builtins(args))
            decision, note = await _consent(call, tool, args, arguments)
        except Forbidden as error:
            decision = Decision.DENIED if isinstance(error, ConsentDenied) else Decision.REFUSED
            note = error.note if isinstance(error, ConsentDenied) and error.note else error.code
            await audit_record(call, tool, decision, await arguments_masked(call, tool, arguments), note)
            raise
        if tool.tier is not Tier.SAFE or decision is not Decision.ALLOWED:
            await audit_record(call, tool, decision, await arguments_masked(call, tool, arguments), note)
        elif not tool.read_only:  # It may move or delete a secret file. An audited call has just read them.
            await secrets_read(call, tool)
        if tool.read_only and not tool.workspace:  # It touches no files.
            return await _handle(call, tool, args)
        async with (
            around_command(call, tool, args),
            capture.around(call, tool, args) if record_changes else nullcontext(),
        ):
            result = await _handle(call, tool, args)
    except (HarnessError, ConsentNeeded, *OUTAGE):
        raise
    except Exception:
        logger.exception("%s failed for %s", tool.full_name, call.session.id)
        raise internal_error() from None
    return result


async def _handle(call: Call, tool: Tool, args: Any) -> Result:
    def named() -> list[Path]:
        return mentions.in_call(Path(call.caller.workspace), msgspec.json.encode(args).decode())

    await call.session.starting(call, tool)
    return await handle_masked(call, tool, args, named)


def check(call: Call, tool: Tool) -> None:
    """Raise `Forbidden` if no consent could let this caller use the tool."""
    if not tool.enabled:
        raise Forbidden(f"The owner has switched {tool.full_name} off.", code="tool_disabled")
    if not (tool.workspace and call.caller.workspace_granted):
        call.caller.require(tool.scope)
    if not registry.is_allowed(call.caller, tool):
        raise Forbidden(f"{tool.full_name} is not among this run's allowed_tools.", code="tool_not_allowed")
    if tool.returns_secret and call.caller.lineage:
        raise Forbidden("A run cannot read a vault. Ask the user to do this step.", code="vault_closed_to_runs")


async def _consent(call: Call, tool: Tool, args: Any, arguments: Any) -> tuple[Decision, str]:
    caller = call.caller
    ask = await tool.must_ask(call, args) if tool.must_ask else None
    policy = caller.permissions.approval
    by_policy = policy == "all" or (policy == "destructive" and not tool.read_only)
    by_tier = tool.tier in (Tier.SENSITIVE, Tier.DANGEROUS) and not (tool.workspace and caller.workspace_granted)
    if not (ask or by_policy or by_tier):
        return Decision.ALLOWED, ""

    grant = _grant_name(tool, ask)
    # A run's approval policy overrides the key's grants. Only a grant given for this run overrides the policy.
    sessions = (call.session.id, *caller.lineage) if by_policy else (call.session.id, *caller.lineage, "")
    if grant and await is_granted(key=caller.key, tool=grant, fingerprint=tool.fingerprint, sessions=sessions):
        return Decision.GRANTED, ""
    approval = await approval_obtain(call, _need(caller, tool, arguments, ask, by_policy=by_policy))
    return Decision.APPROVED, f"{approval.id} by {approval.decided_by}"


def _grant_name(tool: Tool, ask: Ask | None) -> str:
    """The name under which consent is stored as a grant. Empty for a call that needs consent every time."""
    if not ask:
        return tool.full_name
    return f"{tool.app}.{ask.grant}" if ask.grant else ""


def _need(caller: Caller, tool: Tool, arguments: Any, ask: Ask | None, *, by_policy: bool) -> Need:
    grant, is_remembered = _grant_name(tool, ask), not ask and not by_policy and tool.tier is Tier.SENSITIVE
    if ask:
        reason = ask.reason
    elif by_policy:
        what = "each call" if caller.permissions.approval == "all" else "changes"
        reason = f"This run asks before {what}, and would call {tool.name}."
    else:
        reach = f"is remembered for the key {caller.key!r}" if is_remembered else "covers only these arguments"
        reason = f"{tool.full_name} is {tool.tier}. An approval {reach}."
    for_key = () if caller.key == HOME_KEY else ("--key", caller.key)
    return Need(
        tool=tool.full_name,
        app=tool.app,
        tier=tool.tier,
        arguments=arguments,
        reason=reason,
        grant=grant,
        fingerprint=tool.fingerprint,
        is_remembered=is_remembered,
        fix=home.command("grant", grant, *for_key) if grant and not by_policy else "",
    )
