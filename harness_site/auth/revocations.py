"""A file in the home that lists what was revoked. A restore keeps it, so that an older database revives nothing."""

import os
from contextlib import suppress

from django.contrib.auth.models import User
from django.db.models.signals import post_delete, post_save
from django.dispatch import Signal, receiver

from harness_site import home

FILE = "revoked"
_GIVEN_BACK = "+"
"""Before an identity, it cancels the earlier lines for that identity."""


def revocations_add(*identities: str) -> None:
    """Each identity is one word that is never used again, such as a key's digest."""
    with home.path(FILE).open("a") as file:
        file.writelines(f"{identity}\n" for identity in identities)
        file.flush()
        os.fsync(file.fileno())


def revocations() -> set[str]:
    with suppress(FileNotFoundError):
        latest = {word.removeprefix(_GIVEN_BACK): word for word in home.path(FILE).read_text(errors="replace").split()}
        return {identity for identity, word in latest.items() if word == identity}
    return set()


def user_identity(user: User) -> str:
    """A user can be renamed, and a restored database gives the same ids again."""
    return f"user-{user.pk}@{user.date_joined.timestamp()}"


@receiver([post_save, post_delete], sender=User)
def _user_record(signal: Signal, instance: User, **_: object) -> None:
    has_access = signal is post_save and instance.is_active and instance.is_staff
    if has_access == ((identity := user_identity(instance)) in revocations()):
        revocations_add(_GIVEN_BACK * has_access + identity)
