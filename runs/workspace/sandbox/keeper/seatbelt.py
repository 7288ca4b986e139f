"""The same rules for macOS. Of two lines that match, the later one decides. This has not been run on a Mac."""

import ctypes
from collections.abc import Iterable
from os.path import dirname

_SERVICES = """
    system.opendirectoryd.libinfo system.opendirectoryd.membership system.DirectoryService.libinfo_v1 bsd.dirhelper
    system.notification_center system.logger logd logd.events diagnosticd secinitd cfprefsd.daemon cfprefsd.agent
    FSEvents PowerManagement.control fonts FontObjectsServer lsd.mapdb
"""
# Checking a certificate, and reading the proxy settings. They are allowed with any network access.
_TLS_SERVICES = "SecurityServer securityd.xpc trustd trustd.agent ocspd SystemConfiguration.configd"
_NAME_SERVICES = "networkd SystemConfiguration.DNSConfiguration"

_BASE = """
(version 1)
(deny default)
(allow process-exec process-fork)
(allow signal process-info* mach-priv-task-port (target same-sandbox))
(allow ipc-posix-sem ipc-posix-shm)
(allow iokit-open (iokit-registry-entry-class "RootDomainUserClient"))
(allow iokit-get-properties)

; Another process's arguments come with its environment. Java and V8 read the last two by writing them.
(allow sysctl-read)
(deny sysctl-read (sysctl-name-prefix "kern.procargs"))
(allow sysctl-write (sysctl-name "kern.grade_cputype") (sysctl-name "kern.tcsm_enable"))

; What the loader and the system's libraries do as a program starts.
(allow file-read-metadata file-test-existence)
(allow file-read-data (literal "/") (literal "/dev/autofs_nowait"))
(allow file-read-data file-write-data (subpath "/dev/fd"))
(allow file-read-data file-write-data file-ioctl (literal "/dev/dtracehelper"))
(allow system-mac-syscall (mac-policy-name "vnguard") (require-all (mac-policy-name "Sandbox") (mac-syscall-number 67)))
(allow system-socket (socket-domain AF_UNIX) (require-all (socket-domain AF_SYSTEM) (socket-protocol 2)))
(allow user-preference-read (preference-domain "kCFPreferencesAnyApplication") (preference-domain "com.apple.dt.Xcode"))

; The kernel marks the terminals that a sandbox has opened itself. The user's have no mark.
(allow pseudo-tty)
(allow file-read* file-write* file-ioctl (literal "/dev/ptmx"))
(allow file-read* file-write* (require-all (regex #"^/dev/ttys[0-9]+$") (extension "com.apple.sandbox.pty")))
(allow file-ioctl (regex #"^/dev/ttys[0-9]+$"))

; F_MAKECOMPRESSED and F_TRANSFEREXTENTS change a file that is open only for reading, despite the default.
(deny system-fcntl (fcntl-command 80 110))
"""
_RESOLVER = '(literal "/private/var/run/mDNSResponder")'
_OPEN_NETWORK = f"""
(allow system-socket)
(allow network-outbound (remote ip "*:*") {_RESOLVER})
(allow network-bind network-inbound (local ip "*:*"))
"""
_BY_PROXY = """
(allow system-socket (socket-domain AF_INET) (socket-domain AF_INET6))
(allow network-outbound (remote ip "localhost:{}"))
(allow network-bind (local ip "*:*"))
(allow network-inbound (local ip "localhost:*"))
"""
_ALL_BUT_NETWORK = f"""
(version 1)
(allow default)
(deny network-outbound (remote ip "*:*") {_RESOLVER})
(deny network-inbound (local ip "*:*"))
"""
_OTHER_RUNS = '(deny file-read-data file-write* (regex #"^/private/var/folders/[^/]+/[^/]+/T/harness-"))'
_RULES = {
    "list": "(allow file-read-data (literal {0}))",
    "read": "(allow file-read* file-map-executable (subpath {0}))",
    "share": "(allow file-read* file-map-executable file-write* (subpath {0}))",
    "write": """(allow file-read* file-map-executable file-write* file-ioctl (subpath {0}))
(allow network-bind network-inbound (local unix-socket (subpath {0})))
(allow network-outbound (remote unix-socket (subpath {0})))""",
    "protect": "(deny file-write* (subpath {0}))",
}


def profile(rules: Iterable[tuple[str, str]] | None, *, network: bool, proxy_port: int = 0) -> str:
    """With `proxy_port`, that port on loopback is the only way out."""
    online = _BY_PROXY.format(proxy_port) if proxy_port else _OPEN_NETWORK if network else ""
    if rules is None:
        return _ALL_BUT_NETWORK + online
    services = f"{_SERVICES} {_TLS_SERVICES * bool(online)} {_NAME_SERVICES * (online == _OPEN_NETWORK)}"
    names = " ".join(f'(global-name "com.apple.{name}")' for name in services.split())
    rules = sorted(rules, key=lambda rule: (len(rule[0]), rule[1] == "protect"))  # So the nearest rule decides.
    lines = [_BASE, f"(allow mach-lookup {names})", online]
    lines += (_RULES[access].format(_quoted(path)) for path, access in rules if access == "share")
    lines.append(_OTHER_RUNS)
    lines += (_RULES[access].format(_quoted(path)) for path, access in rules if access != "share")
    # Rules match by path, so moving a parent of a protected folder would remove its protection.
    for path in (path for path, access in rules if access == "protect"):
        while (path := dirname(path)) != "/":
            lines.append(f"(deny file-write-unlink (literal {_quoted(path)}))")
    return "\n".join(lines)


def _quoted(path: str) -> str:
    """A Scheme string, in which control characters stand for themselves. Scheme lacks JSON's escapes for them."""
    return '"{}"'.format(path.replace("\\", "\\\\").replace('"', '\\"'))


def restrict(rules: Iterable[tuple[str, str]] | None, *, network: bool, proxy_port: int = 0) -> None:
    error, text = ctypes.c_char_p(), profile(rules, network=network, proxy_port=proxy_port)
    if ctypes.CDLL(None).sandbox_init(text.encode(), ctypes.c_uint64(0), ctypes.byref(error)):
        raise OSError(f"Seatbelt refused the profile: {error.value!r}")
