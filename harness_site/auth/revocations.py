"""A file in the home that lists what was revoked. A restore keeps it, so that an older database revives nothing."""

import os
from contextlib import suppress

from harness_site import home

FILE = "revoked"


def revocations_add(*identities: str) -> None:
    """Each identity is one word that is never used again, such as a key's digest."""
    with home.path(FILE).open("a") as file:
        file.writelines(f"{identity}\n" for identity in identities)
        file.flush()
        os.fsync(file.fileno())


def revocations() -> set[str]:
    with suppress(FileNotFoundError):
        return set(home.path(FILE).read_text(errors="replace").split())
    return set()
