"""The current rights of the user or key that started some work. A run, job or schedule never has more rights."""

from collections.abc import Iterable

from django.contrib.auth.models import User

from harness_site.auth.caller import HOME_KEY, Caller
from harness_site.auth.keys import KEYS_TOPIC
from harness_site.db import db
from harness_site.db.memo import Memo
from harness_site.errors import Forbidden
from harness_site.models import ApiKey

SUPERUSER = "superuser"
"""A permission that only a superuser has."""

_is_revoked: Memo[str, bool] = Memo(
    lambda name: ApiKey.objects.filter(name=name, revoked_at__isnull=False).exists(), topic=KEYS_TOPIC
)


class RightsMissing(Forbidden):
    code = "permission_denied"


def user_id_of(caller: Caller) -> int | None:
    """In callers stored by 1.0.0, a colleague's user id is only in the key name."""
    return int(caller.key.rpartition("#")[2]) if caller.is_colleague else caller.user_id


def creator_name(caller: Caller) -> str:
    """For a page or the audit log."""
    if (user_id := user_id_of(caller)) and (user := User.objects.filter(pk=user_id).first()):
        return user.get_username()
    return f"the key {caller.key}"


def permission_label(permission: str) -> str:
    """`runs.add_run` is "Add run"."""
    return permission.rpartition(".")[2].replace("_", " ").capitalize()


async def rights_check(caller: Caller, *permissions: str) -> None:
    """Raise `RightsMissing` if the caller's key is revoked, or its user is gone or lacks an admin permission."""
    if user_id := user_id_of(caller):
        await db(_user_check, user_id, permissions if caller.is_colleague else [SUPERUSER])
    elif caller.key != HOME_KEY and await _is_revoked.aget(caller.key):
        raise RightsMissing(f"Its key, {caller.key!r}, has been revoked.")


def _user_check(user_id: int, permissions: Iterable[str]) -> None:
    if not (user := User.objects.filter(pk=user_id).first()):
        raise RightsMissing("The user who started it has been deleted.")
    who = f"{user.get_username()}, who started it,"
    if not (user.is_active and user.is_staff):
        raise RightsMissing(f"{who} is no longer active staff.")
    if missing := next((name for name in permissions if not user.has_perm(name)), None):
        why = "is not a superuser" if missing == SUPERUSER else f"lacks the permission “{permission_label(missing)}”"
        raise RightsMissing(f"{who} {why}.")
