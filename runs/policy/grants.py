"""Stored consent: for a key, or for one run."""

from collections.abc import Collection

from django.db.models import Q

from harness_site.auth.caller import Caller, Scope
from harness_site.auth.revocations import revocations_add
from harness_site.db import bus, query, transaction
from harness_site.db.memo import Memo
from harness_site.db.paging import newest_first
from harness_site.errors import NotFound
from harness_site.text import new_id
from runs.models import Approval, Grant

GRANTS_TOPIC = "grants"


def _load(key_and_tool: tuple[str, str]) -> dict[str, str]:
    key, tool = key_and_tool
    return dict(Grant.objects.filter(key=key, tool=tool).values_list("only_for", "fingerprint"))


_grants = Memo(_load, topic=GRANTS_TOPIC, keep=bool)


async def is_granted(*, key: str, tool: str, fingerprint: str, sessions: tuple[str, ...]) -> bool:
    """Whether the key has a grant for one of these sessions. "" stands for every session."""
    fingerprints = await _grants.aget((key, tool))
    return any(fingerprints.get(session) == fingerprint for session in sessions)


@transaction()
def grant_give(
    *, caller: Caller, key: str, tool: str, fingerprint: str = "", only_for: str = "", given_by: str = ""
) -> Grant:
    """Let `key`, of the caller's tenant, call `tool` (`app.name`) without asking."""
    caller.require(Scope.APPROVE)
    terms = {"tenant": caller.tenant, "fingerprint": fingerprint, "given_by": given_by or caller.key}
    grant, _ = Grant.objects.update_or_create(
        key=key, tool=tool, only_for=only_for, defaults=terms, create_defaults={"id": new_id("grant"), **terms}
    )
    bus.publish(GRANTS_TOPIC)
    return grant


def grants_end(only_for: str) -> None:
    """Delete the grants of a run, job or connection that has ended."""
    if query(f"DELETE FROM {Grant._meta.db_table} WHERE only_for = %s RETURNING 1", only_for):
        bus.publish(GRANTS_TOPIC)


def grant_list(*, caller: Caller, limit: int, cursor: str = "") -> tuple[list[Grant], str | None]:
    caller.require(Scope.RUNS_READ)
    return newest_first(Grant.objects.filter(tenant=caller.tenant), limit=limit, cursor=cursor)


@transaction()
def grant_revoke(*, caller: Caller, grant_id: str) -> None:
    caller.require(Scope.APPROVE)
    if not (grant := Grant.objects.filter(id=grant_id, tenant=caller.tenant).first()):
        raise NotFound(f"There is no grant {grant_id!r}.")
    # An answer of "always" also made a grant for the run or job that asked.
    same = Grant.objects.filter(key=grant.key, tool=grant.tool, tenant=grant.tenant)
    revoked = same.filter(id=grant.id) if grant.only_for else same
    revocations_add(*revoked.values_list("id", flat=True))
    revoked.delete()
    bus.publish(GRANTS_TOPIC)


def grants_forget(*, fingerprint: str, tools: Collection[str] | None = None) -> None:
    """Delete grants for a server's tools (default: all), because their terms have changed. Call it in a transaction."""
    which = Q(fingerprint=fingerprint) & (Q() if tools is None else Q(tool__in=tools))
    # Approvals first: this waits for an answer that is being stored, whose grant is then deleted too.
    Approval.objects.filter(which, status=Approval.Status.PENDING).update(
        grant="",
        is_remembered=False,
        reason="The tool or its server has changed since this was asked. An approval covers only this call.",
    )
    Grant.objects.filter(which).delete()
    bus.publish(GRANTS_TOPIC)
