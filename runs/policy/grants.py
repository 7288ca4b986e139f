"""Consent that lasts: for a key, or for one run."""

from harness_site.auth.caller import Caller, Scope
from harness_site.db import bus, query, transaction
from harness_site.db.memo import Memo
from harness_site.db.paging import newest_first
from harness_site.errors import NotFound
from harness_site.text import new_id
from runs.models import Grant

GRANTS_TOPIC = "grants"


def _load(key_and_tool: tuple[str, str]) -> dict[str, str]:
    key, tool = key_and_tool
    return dict(Grant.objects.filter(key=key, tool=tool).values_list("only_for", "fingerprint"))


_grants = Memo(_load, topic=GRANTS_TOPIC, keep=bool)


async def grant_holds(*, key: str, tool: str, fingerprint: str, sessions: tuple[str, ...]) -> bool:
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
    """That run, job or connection has ended."""
    if query(f"DELETE FROM {Grant._meta.db_table} WHERE only_for = %s RETURNING 1", only_for):
        bus.publish(GRANTS_TOPIC)


def grant_list(*, caller: Caller, limit: int, cursor: str = "") -> tuple[list[Grant], str | None]:
    caller.require(Scope.RUNS_READ)
    return newest_first(Grant.objects.filter(tenant=caller.tenant), limit=limit, cursor=cursor)


@transaction()
def grant_revoke(*, caller: Caller, grant_id: str) -> None:
    caller.require(Scope.APPROVE)
    if not Grant.objects.filter(id=grant_id, tenant=caller.tenant).delete()[0]:
        raise NotFound(f"There is no grant {grant_id!r}.")
    bus.publish(GRANTS_TOPIC)


def grants_forget(*, fingerprint: str) -> None:
    """What served these tools is gone, so their grants must not come back with a namesake. In a transaction."""
    Grant.objects.filter(fingerprint=fingerprint).delete()
    bus.publish(GRANTS_TOPIC)
