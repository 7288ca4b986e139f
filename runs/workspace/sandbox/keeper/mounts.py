"""Gives a command its own /tmp and /dev/shm, on machines that let a user have a mount namespace."""

import os
from collections.abc import Mapping

from . import linux

_NEW_MOUNTS, _NEW_IPC, _NEW_USERS = 0x20000, 0x8000000, 0x10000000
_BIND, _RECURSIVE, _SLAVE = 0x1000, 0x4000, 0x80000


def mount_privately(mounts: Mapping[str, str]) -> None:
    """Put each source in its target's place. System V memory and queues become the command's own as well."""
    user, group = os.geteuid(), os.getegid()
    if user == 0:
        linux.call("unshare", _NEW_MOUNTS | _NEW_IPC)
    else:
        linux.call("unshare", _NEW_MOUNTS | _NEW_IPC | _NEW_USERS)
        for name, text in (("setgroups", "deny"), ("uid_map", f"{user} {user} 1"), ("gid_map", f"{group} {group} 1")):
            with open(f"/proc/self/{name}", "wb", buffering=0) as file:
                file.write(text.encode())
    linux.call("mount", None, b"/", None, _RECURSIVE | _SLAVE, None)  # So that no mount shows outside.
    sources = {target: os.open(source, os.O_PATH | os.O_NOFOLLOW) for target, source in mounts.items()}
    for target, source in sources.items():
        linux.call("mount", b"/proc/self/fd/%d" % source, os.fsencode(target), None, _BIND, None)
        os.close(source)
