"""The same rules for macOS. The launcher loads this, so it imports only the standard library."""

import ctypes
import json
from collections.abc import Iterable

_BASE = """
(version 1)
(deny default)
(allow process-exec process-fork sysctl-read file-read-metadata user-preference-read ipc-posix-sem ipc-posix-shm)
(deny sysctl-read (sysctl-name-prefix "kern.procargs"))
(allow signal process-info* (target same-sandbox))
(allow file-read-data (literal "/"))
(allow file-read-data file-write-data (subpath "/dev/fd"))
(allow mach-lookup
  (global-name "com.apple.system.opendirectoryd.libinfo")
  (global-name "com.apple.system.opendirectoryd.membership")
  (global-name "com.apple.system.notification_center")
  (global-name "com.apple.bsd.dirhelper")
  (global-name "com.apple.FSEvents")
  (global-name "com.apple.logd"))
(allow system-socket (socket-domain AF_UNIX))
"""
_NETWORK = """
(allow system-socket)
(allow network-outbound (remote ip "*:*") (literal "/private/var/run/mDNSResponder"))
(allow network-bind network-inbound (local ip "*:*"))
(allow mach-lookup
  (global-name "com.apple.trustd.agent")
  (global-name "com.apple.networkd")
  (global-name "com.apple.SystemConfiguration.DNSConfiguration")
  (global-name "com.apple.SystemConfiguration.configd"))
"""
_ONLY_OFFLINE = '(version 1) (allow default) (deny network-outbound network-inbound (remote ip "*:*"))'
_RULES = {
    "list": "(allow file-read-data (literal {}))",
    "read": "(allow file-read* file-map-executable (subpath {}))",
    "write": "(allow file-read* file-map-executable file-write* file-ioctl network-bind network-outbound (subpath {}))",
    "share": "(allow file-read* file-write* (subpath {}))",
}


def profile(rules: Iterable[tuple[str, str]] | None, *, network: bool) -> str:
    if rules is None:
        return _ONLY_OFFLINE
    allowed = (_RULES[access].format(json.dumps(path, ensure_ascii=False)) for path, access in rules)
    return _BASE + (_NETWORK if network else "") + "\n".join(allowed)


def restrict(rules: Iterable[tuple[str, str]] | None, *, network: bool) -> None:
    error = ctypes.c_char_p()
    if ctypes.CDLL(None).sandbox_init(
        profile(rules, network=network).encode(), ctypes.c_uint64(0), ctypes.byref(error)
    ):
        raise OSError(f"Seatbelt refused the profile: {error.value!r}")
