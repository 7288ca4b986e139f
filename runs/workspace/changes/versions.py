"""One state of one file, named as git names it."""

import msgspec


class Version(msgspec.Struct, frozen=True, array_like=True):
    digest: str
    mode: str
    private: bool = False
    """Whether only the owner may read it. 1.0.0 stored no other permissions."""
    permissions: int | None = None
    size: int = 0
    is_text: bool = True
    inode: int = 0
    """Only of a file that has other hard links."""

    @property
    def is_in_row(self) -> bool:
        """Whether 1.0.0 stored this version, with its content in the database."""
        return self.permissions is None


def version_of(saved: tuple[str, str, int, int, bool, int] | None) -> Version | None:
    """The version of a file that a keeper read."""
    if not saved:
        return None
    digest, mode, permissions, size, is_text, inode = saved
    return Version(digest, mode, False, permissions, size, is_text, inode)


def same(one: Version | None, other: Version | None) -> bool:
    if not one or not other:
        return one is other
    has_same_permissions = one.permissions == other.permissions or one.is_in_row or other.is_in_row
    return (one.digest, one.mode) == (other.digest, other.mode) and has_same_permissions
