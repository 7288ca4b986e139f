"""The caller of a request, and its rights. Stored on each run, job and schedule, as the limit of their rights."""

import re
from enum import StrEnum
from typing import Literal, Self

import msgspec

from harness_site.config import config
from harness_site.errors import Forbidden

DEFAULT_TENANT = "default"
HOME_KEY = "home"
_TRACEPARENT = re.compile(r"00-[0-9a-f]{32}-[0-9a-f]{16}-[0-9a-f]{2}")


class Scope(StrEnum):
    RUNS_READ = "runs:read"
    RUNS_WRITE = "runs:write"
    TOOLS_CALL = "tools:call"
    APPROVE = "approve"
    ADMIN = "admin"


# The scopes that a model may have: it can start work, but cannot approve its own requests.
TOKEN_SCOPES = frozenset({Scope.RUNS_READ, Scope.RUNS_WRITE, Scope.TOOLS_CALL})


NETWORKS = ("deny", "ask", "allow")
"""Strictest first."""


class Permissions(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    sandbox: Literal["workspace", "local", "unrestricted"] = "workspace"
    approval: Literal["none", "destructive", "all"] = "none"
    network: Literal["ask", "allow", "deny"] = msgspec.field(default_factory=lambda: config.network)

    def within(self, limit: "Permissions") -> "Permissions":
        """The stricter value of each field."""
        return Permissions(
            sandbox=min(self.sandbox, limit.sandbox, key=("workspace", "local", "unrestricted").index),
            approval=min(self.approval, limit.approval, key=("all", "destructive", "none").index),
            network=min(self.network, limit.network, key=NETWORKS.index),
        )

    def has_more_network_than(self, network: str) -> bool:
        return NETWORKS.index(self.network) > NETWORKS.index(network)


class Caller(msgspec.Struct, frozen=True, kw_only=True, omit_defaults=True, cache_hash=True):
    key: str
    scopes: frozenset[Scope]
    tenant: str = DEFAULT_TENANT
    permissions: Permissions = Permissions()
    allowed_tools: frozenset[str] | None = None
    unattended: bool = False
    """No person can answer, so deny instead of asking."""
    workspace: str = ""
    """A resolved path: where this caller's tools work, and its runs by default."""
    workspace_granted: bool = False
    """Starting a run or launching `mcp_stdio` is the consent for the workspace tools."""
    origin: str = ""
    """The user's repository, when `workspace` is a conversation's own clone of it."""
    lineage: tuple[str, ...] = ()
    """The runs that this caller acts for, from the root down. It spends the budget of each."""

    depth_before: int = 0
    """How deep the call already was when another Harness passed it on."""
    user_id: int | None = None
    """The user who started this in the admin."""
    traceparent: str = ""
    """The span under which its work is traced, in the W3C form."""

    @property
    def is_colleague(self) -> bool:
        """A user of the admin who is not a superuser."""
        return "#" in self.key

    @property
    def folder(self) -> str:
        """The user's own folder, also for a run that works in a clone of it."""
        return self.origin or self.workspace

    @property
    def run_id(self) -> str:
        return self.lineage[-1] if self.lineage else ""

    @property
    def depth(self) -> int:
        return self.depth_before + len(self.lineage)

    def can(self, scope: Scope) -> bool:
        return scope in self.scopes or Scope.ADMIN in self.scopes

    def require(self, scope: Scope, *alternatives: Scope) -> None:
        if not (self.can(scope) or any(map(self.can, alternatives))):
            raise Forbidden(
                f"The key {self.key!r} lacks the {scope} scope. Ask the owner for a key that has it.",
                code="insufficient_scope",
            )

    def with_token_scopes(self) -> Self:
        """With only the scopes that a model may hold."""
        return self.replace(scopes=frozenset(filter(self.can, TOKEN_SCOPES)))

    def in_trace(self, traceparent: object) -> Self:
        """A missing or malformed `traceparent` is ignored, as the W3C specification requires."""
        is_valid = isinstance(traceparent, str) and _TRACEPARENT.fullmatch(traceparent)
        return self.replace(traceparent=traceparent) if is_valid else self

    def untraced(self) -> Self:
        """The caller without its trace context, so that it is equal for all of that caller's requests."""
        return self.replace(traceparent="")

    def replace(self, **changes: object) -> Self:
        return msgspec.structs.replace(self, **changes)


HOME_CALLER = Caller(key=HOME_KEY, scopes=TOKEN_SCOPES)


def owner(tenant: str = DEFAULT_TENANT) -> Caller:
    """The caller for a command, or for a superuser in the admin. It shares the token's grants."""
    return Caller(key=HOME_KEY, scopes=frozenset(Scope), tenant=tenant)
