"""The variables and settings that a child is given. Everything is left out unless it is named here."""

import os
import re

_BASIC = re.compile(r"HOME|LOGNAME|PATH|SHELL|TERM|USER|TMPDIR|TZ|LANG|LANGUAGE|LC_[A-Z]+")
CERTIFICATES = re.compile(
    r"(NIX_)?SSL_CERT_(FILE|DIR)|(REQUESTS|CURL|AWS)_CA_BUNDLE|NODE_EXTRA_CA_CERTS|GIT_SSL_CA(INFO|PATH)|PIP_CERT"
    r"|CARGO_HTTP_CAINFO|DENO_CERT|(?i:npm_config_cafile)"
)
_SOURCES = re.compile(
    r"(?i:(https?|all|no)_proxy|npm_config_registry)|(YARN|COREPACK)_NPM_REGISTRY(_SERVER)?|GO(PROXY|PRIVATE|SUMDB)"
    r"|GONO(PROXY|SUMDB)|(PIP|UV)_((DEFAULT_|EXTRA_)?INDEX(_URL)?|NO_INDEX|FIND_LINKS|TRUSTED_HOST|NATIVE_TLS)"
    r"|PIP_(DEFAULT_TIMEOUT|DISABLE_PIP_VERSION_CHECK)"
)
TOOLCHAIN_FOLDERS = re.compile(
    r"(PYENV|RBENV|DOTNET)_ROOT|(NVM|SDKMAN|FNM|ASDF|ASDF_DATA|MISE_DATA|UV_PYTHON_INSTALL|DEVELOPER)_DIR"
    r"|(RUSTUP|VOLTA|JAVA|ANDROID)_HOME|GOROOT|SDKROOT|CONDA_PREFIX"
)
_BUILDING = re.compile(
    r"(PYENV|RBENV)_VERSION|RUSTUP_TOOLCHAIN|GO(FLAGS|TOOLCHAIN)|CC|CXX|(C|CXX|CPP|LD)FLAGS|PKG_CONFIG_PATH"
    r"|LD_LIBRARY_PATH|GIT_(AUTHOR|COMMITTER)_(NAME|EMAIL)|EMAIL"
)
_USERS_OWN = re.compile(r"SSH_AUTH_SOCK|GNUPGHOME|DBUS_SESSION_BUS_ADDRESS|XDG_[A-Z_]+|CARGO_HOME|GOPATH")

# Nobody is at the keyboard, so whatever would wait for a person fails or goes on instead.
_UNATTENDED = {
    "TERM": "dumb",
    "NO_COLOR": "1",
    "PAGER": "cat",
    "GIT_PAGER": "cat",
    "EDITOR": "true",
    "GIT_EDITOR": "true",
    "GIT_TERMINAL_PROMPT": "0",
    "PIP_NO_INPUT": "1",
    "PIP_DISABLE_PIP_VERSION_CHECK": "1",
    "NPM_CONFIG_UPDATE_NOTIFIER": "false",
    "PYTHONUNBUFFERED": "1",
    "DEBIAN_FRONTEND": "noninteractive",
}

# Before the host, in conda's /t/TOKEN/, or in the query.
_URL_LOGIN = re.compile(
    r"""(?<=://)[^/\s]+@|(?<=/)t/[\w-]{16,}/|(?<=[?&])\w*(token|key|secret)=[^&\s"']*""", re.IGNORECASE
)
_SECRET_SETTING = re.compile(
    r"^[^=\n]*(token|passw(or)?d|secret|auth|credential|\bkey\b|api.?key)[^=\n]*[=:].*$", re.IGNORECASE | re.MULTILINE
)


def _named(*patterns: re.Pattern[str]) -> dict[str, str]:
    return {name: value for name, value in os.environ.items() if any(each.fullmatch(name) for each in patterns)}


def child_environment() -> dict[str, str]:
    """For any program that Harness starts: who and where the user is, and how to reach the network. No keys."""
    return {"PATH": os.defpath} | _named(_BASIC, CERTIFICATES, _SOURCES)


def command_environment(*, confined: bool) -> dict[str, str]:
    variables = child_environment() | _named(TOOLCHAIN_FOLDERS, _BUILDING) | _UNATTENDED
    if not confined:
        return variables | _named(_USERS_OWN)
    # A proxy may be written without a scheme.
    return {
        name: value.rpartition("@")[2]
        if name.lower().endswith("_proxy") and "://" not in value
        else _URL_LOGIN.sub("", value)
        for name, value in variables.items()
    }


def without_secrets(settings: str) -> str:
    """A settings file without its logins.

    A private index keeps its address, so that an install fails there and does not take a public namesake.
    """
    return _SECRET_SETTING.sub("", _URL_LOGIN.sub("", settings))
