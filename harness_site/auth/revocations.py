"""A file in the home that lists what was revoked. A restore keeps it, so that an older database revives nothing.

Each line has the identity of something that was revoked, or a user's identity and the rights that they then had.
"""

import hashlib
import os
from contextlib import suppress

from django.contrib.auth.hashers import make_password
from django.contrib.auth.models import Group, Permission, User
from django.db.models import Q
from django.db.models.signals import m2m_changed, post_delete, post_save
from django.db.transaction import on_commit
from django.dispatch import receiver

from harness_site import home

FILE = "revoked"
_STAFF, _SUPERUSER = "staff", "superuser"


def revocations_add(*lines: str) -> None:
    """An identity is one word that is never used again, such as a key's digest."""
    with home.path(FILE).open("a") as file:
        file.writelines(f"{line}\n" for line in lines)
        file.flush()
        os.fsync(file.fileno())


def revocations() -> dict[str, set[str]]:
    """Each identity, with the other words of its latest line."""
    with suppress(FileNotFoundError):
        lines = map(str.split, home.path(FILE).read_text(errors="replace").splitlines())
        return {words[0]: set(words[1:]) for words in lines if words}
    return {}


def users_revoke_again() -> None:
    """After a restore: deactivate each user who has since lost a right, and end each password that was replaced."""
    recorded = revocations()
    for user in User.objects.all():
        if (latest := recorded.get(_identity(user))) is None:
            continue
        needed = _rights(user) & {_STAFF} if _SUPERUSER in latest else _rights(user)
        password = user.password if _password_mark(user) in latest else make_password(None)
        # Not `save`, which would record these rights as the latest.
        User.objects.filter(id=user.id).update(is_active=user.is_active and needed <= latest, password=password)


def _identity(user: User) -> str:
    """A user can be renamed, and a restored database gives the same ids again."""
    return f"user-{user.pk}@{user.date_joined.timestamp()}"


def _password_mark(user: User) -> str:
    """The hash includes its salt, so its digest is no help in guessing the password."""
    return f"password-{hashlib.sha256(user.password.encode()).hexdigest()}"


def _rights(user: User) -> set[str]:
    if not (user.is_active and user.is_staff):
        return set()
    held = Permission.objects.filter(Q(user=user) | Q(group__user=user))
    permissions = map(".".join, held.values_list("content_type__app_label", "codename"))
    return {_STAFF, *([_SUPERUSER] if user.is_superuser else permissions)}


def _users_record() -> None:
    recorded = revocations()
    now = {_identity(user): {_password_mark(user), *_rights(user)} for user in User.objects.all()}
    if lines := [" ".join([user, *sorted(words)]) for user, words in now.items() if words != recorded.get(user)]:
        revocations_add(*lines)


@receiver(post_save, sender=User)
@receiver(post_delete, sender=Group)
@receiver(m2m_changed, sender=User.groups.through)
@receiver(m2m_changed, sender=User.user_permissions.through)
@receiver(m2m_changed, sender=Group.permissions.through)
def _rights_changed(update_fields: frozenset[str] | None = None, **_: object) -> None:
    if update_fields != frozenset({"last_login"}):
        on_commit(_users_record)


@receiver(post_delete, sender=User)
def _user_deleted(instance: User, **_: object) -> None:
    revocations_add(_identity(instance))
