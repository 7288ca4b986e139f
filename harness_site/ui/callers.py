"""The `Caller` of a user of the admin."""

from typing import Any

from django.http import HttpRequest

from harness_site.auth.caller import DEFAULT_TENANT, TOKEN_SCOPES, Caller, Scope, owner
from harness_site.auth.keys import user_key

PERMISSIONS = {Scope.RUNS_READ: "runs.view_run", Scope.RUNS_WRITE: "runs.add_run"}


def caller_of(request: HttpRequest, tenant: str = DEFAULT_TENANT) -> Caller:
    """A superuser is the owner. Any other user acts as a separate key: sandboxed, and with separate grants."""
    user: Any = request.user
    if user.is_superuser:
        return owner(tenant).replace(user_id=user.pk)
    approves = {Scope.APPROVE} if user.has_perm("runs.change_approval") else set()
    return Caller(key=user_key(user), scopes=TOKEN_SCOPES | approves, tenant=tenant, user_id=user.pk)


def delegate_of(request: HttpRequest, tenant: str = DEFAULT_TENANT) -> Caller:
    """The caller of a recipe, whose steps must not read or start runs for a user who may not."""
    caller = caller_of(request, tenant)
    lacking = {scope for scope, permission in PERMISSIONS.items() if not request.user.has_perm(permission)}
    return caller.replace(scopes=caller.scopes - lacking)
