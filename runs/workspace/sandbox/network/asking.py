"""Ask a person whether a host may be reached. All of a session's connections to it share the one question."""

import asyncio
import hashlib
import math
from collections import Counter
from collections.abc import Collection
from dataclasses import replace

from msgspec import structs

from harness_site.auth.caller import Caller, Permissions
from harness_site.db import bus, db, transaction
from harness_site.errors import Forbidden
from runs.models import Approval, AuditEntry
from runs.policy.approvals import ConsentDenied, Need, approval_obtain, approvals_withdraw
from runs.policy.audit import audit_add
from runs.policy.grants import GRANTS_TOPIC, is_granted
from runs.policy.hosts import HOSTS_TOPIC, NETWORK, Destination, allow_command, is_host_allowed
from runs.toolkit.tool import Call, Tier

MAX_PENDING = 8
MAX_DENIED = 100


def _grant_name(destination: Destination) -> str:
    return f"{NETWORK} {destination.entry}"


async def is_allowed_beforehand(call: Call, destination: Destination) -> bool:
    """By the owner's list, or by an answer that lasts for this run."""
    return await is_host_allowed(call.caller, destination) or await is_granted(
        key=call.caller.key,
        tool=_grant_name(destination),
        fingerprint="",
        sessions=(call.session.id, *call.caller.lineage),
    )


class Questions:
    """Kept in `Session.state`."""

    def __init__(self) -> None:
        self._pending: dict[str, asyncio.Task[Approval | None]] = {}
        self._waiters = Counter[str]()
        self._denied: dict[str, str] = {}
        """Programs retry, and a retry must not ask again."""

    async def ask(self, call: Call, destination: Destination, asker: str) -> Approval | None:
        """The approval, or None if the host was allowed in another way meanwhile. Raises `Forbidden`."""
        entry = destination.entry
        if entry in self._denied:
            raise ConsentDenied(self._denied[entry])
        if entry not in self._pending:
            if len(self._pending) >= MAX_PENDING or len(self._denied) >= MAX_DENIED:
                raise Forbidden("Too many other hosts have been asked for.", code="too_many_hosts")
            self._pending[entry] = asyncio.create_task(_ask(call, destination, asker))
        question = self._pending[entry]
        self._waiters[entry] += 1
        try:
            return await asyncio.shield(question)
        except ConsentDenied as denial:
            self._denied[entry] = denial.message
            raise
        finally:
            self._waiters[entry] -= 1
            if not self._waiters[entry]:
                del self._pending[entry]
                if question.cancel():
                    await asyncio.wait([question])


async def _ask(call: Call, destination: Destination, asker: str) -> Approval | None:
    # One call can ask about several hosts. An MCP host that repeats a deferred call passes this id back.
    digest = hashlib.sha256(destination.entry.encode()).hexdigest()[:12]
    call = replace(call, id=f"{call.id.removesuffix(f'@{digest}')[:110]}@{digest}")
    kind = "a service on this machine or its network" if destination.is_private else "a host that is not allowed yet"
    need = Need(
        tool=NETWORK,
        tier=Tier.DANGEROUS,
        arguments={"host": destination.entry, "workspace": call.caller.folder, "for": asker},
        reason=f"This would connect to {destination.entry}, {kind}, and could send it anything in the workspace.",
        grant=_grant_name(destination),
        fix=allow_command(call.caller, destination),
    )
    asked = Approval.objects.filter(asked_by=call.session.id, call_id=call.id)
    withdrawn = asked.filter(status=Approval.Status.WITHDRAWN)
    if await db(withdrawn.exists):  # Harness's own commands, such as the check, use one id again.
        await db(transaction()(withdrawn.delete))
    with bus.listen(HOSTS_TOPIC, GRANTS_TOPIC) as listener:
        answer = asyncio.create_task(approval_obtain(call, need))
        answer.add_done_callback(listener.wake)
        try:
            while not answer.done():
                # A remembered approval also changes the list, and its notification may arrive after that change.
                is_allowed = await is_allowed_beforehand(call, destination)
                if is_allowed and not await db(asked.filter(status=Approval.Status.APPROVED).exists):
                    answer.cancel()
                    await db(approvals_withdraw, call.session.id, call_id=call.id)
                    return None
                await listener.wait(math.inf)
            return answer.result()
        finally:
            if answer.cancel():
                await asyncio.wait([answer])
                if call.consent == "wait":  # Its command has ended. Other calls are repeated and reuse the approval.
                    await db(approvals_withdraw, call.session.id, call_id=call.id)


def questions_drop(run_id: str, *, repeated_calls: Collection[str]) -> None:
    """Call it when a run is resumed. Its earlier owner's commands have ended, so their questions need no answer."""
    pending = Approval.objects.filter(asked_by=run_id, tool=NETWORK, status=Approval.Status.PENDING)
    for call_id in pending.values_list("call_id", flat=True):
        if call_id.rpartition("@")[0] not in repeated_calls:
            approvals_withdraw(run_id, call_id=call_id)


async def network_obtain(call: Call, wanted: Permissions) -> Caller:
    """The caller with more network than the default, once a person has agreed. Raises `ConsentDenied`."""
    reach = "any host, local services included, without asking" if wanted.network == "allow" else "the hosts you allow"
    need = Need(
        tool=f"{NETWORK}.open",
        tier=Tier.DANGEROUS,
        arguments={"network": wanted.network, "workspace": call.caller.folder},
        reason=f"This run asks for network: {wanted.network}. Approving lets its commands reach {reach}.",
    )
    try:
        approval = await approval_obtain(call, need)
    except ConsentDenied as denial:
        await audit_add(call, need.tool, AuditEntry.Decision.DENIED, denial.message)
        raise
    await audit_add(call, need.tool, AuditEntry.Decision.APPROVED, f"{approval.id} by {approval.decided_by}")
    return call.caller.replace(permissions=structs.replace(call.caller.permissions, network=wanted.network))
