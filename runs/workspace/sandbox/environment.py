"""The variables and settings that a child is given. Everything is left out unless it is named here."""

import functools
import os
import re

_BASIC = re.compile(r"HOME|LOGNAME|PATH|SHELL|TERM|USER|TMPDIR|TZ|LANG|LANGUAGE|LC_[A-Z]+")
CERTIFICATES = re.compile(
    r"(NIX_)?SSL_CERT_(FILE|DIR)|(REQUESTS|CURL|AWS)_CA_BUNDLE|NODE_EXTRA_CA_CERTS|GIT_SSL_CA(INFO|PATH)|PIP_CERT"
    r"|CARGO_HTTP_CAINFO|DENO_CERT|(?i:npm_config_cafile)|HTTPLIB2_CA_CERTS|GRPC_DEFAULT_SSL_ROOTS_FILE_PATH"
    r"|CONDA_SSL_VERIFY|YARN_HTTPS_CA_FILE_PATH|BUNDLE_SSL_CA_CERT|HEX_CACERTS_PATH"
)
PROXIES = re.compile(r"(https?|all|no)_proxy", re.IGNORECASE)
_SOURCES = re.compile(
    r"(?i:npm_config_registry)|(YARN|COREPACK)_NPM_REGISTRY(_SERVER)?|GO(PROXY|PRIVATE|SUMDB|INSECURE)"
    r"|GONO(PROXY|SUMDB)|(PIP|UV)_((DEFAULT_|EXTRA_)?INDEX(_URL)?|NO_INDEX|FIND_LINKS|TRUSTED_HOST|NATIVE_TLS)"
    r"|PIP_(DEFAULT_TIMEOUT|DISABLE_PIP_VERSION_CHECK)|COREPACK_INTEGRITY_KEYS"
)
TOOLCHAIN_FOLDERS = re.compile(
    r"(PYENV|RBENV|NODENV|GOENV|JENV|DOTNET|ANDROID_SDK|VCPKG|MAMBA)_ROOT|(RUSTUP|VOLTA|JAVA|ANDROID|MAVEN|M2|CUDA)_HOME"
    r"|(NVM|SDKMAN|FNM|ASDF|ASDF_DATA|MISE_DATA|UV_PYTHON_INSTALL|DEVELOPER|OPENSSL)_DIR|GOROOT|SDKROOT|CONDA_PREFIX"
    r"|(PLAYWRIGHT_BROWSERS|PUPPETEER_EXECUTABLE|LIBCLANG)_PATH|CHROME_BIN"
)
SEARCH_PATHS = re.compile(
    r"(PKG_CONFIG|LD_LIBRARY|LIBRARY|C_INCLUDE|CPLUS_INCLUDE)_PATH|CPATH|CMAKE_TOOLCHAIN_FILE"
    r"|(PIP|UV)_((BUILD_)?CONSTRAINT|FIND_LINKS)"
)
"""Each lists files or folders that a build reads."""
_BUILDING = re.compile(
    r"(PYENV|RBENV|NODENV|GOENV|JENV|ASDF_\w+|MISE_\w+)_VERSION|GO(FLAGS|TOOLCHAIN|EXPERIMENT)|CGO_[A-Z]+|CC|CXX|AR|FC"
    r"|(C|CXX|CPP|LD|MAKE|RUST|RUSTDOC)FLAGS|MACOSX_DEPLOYMENT_TARGET|RUST_(BACKTRACE|MIN_STACK)|CMAKE_PREFIX_PATH"
    r"|NODE_(OPTIONS|USE_SYSTEM_CA|USE_ENV_PROXY)|(JAVA|MAVEN|GRADLE|SBT)_OPTS|(JAVA_TOOL|JDK_JAVA)_OPTIONS|MAVEN_ARGS"
    r"|PYTHON(DONTWRITEBYTECODE|UTF8)|OPENBLAS_[A-Z0-9_]+|OMP_NUM_THREADS|GIT_(AUTHOR|COMMITTER)_(NAME|EMAIL)|EMAIL"
    r"|(?i:npm_config_(strict_ssl|nodedir|legacy_peer_deps|ignore_scripts|(https_)?proxy|noproxy))"
    # These tools take each of their options as a variable. Those that hold a login, or name a place, are left out.
    r"|(?!\w*(TOKEN|PASS|SECRET|AUTH|CREDENTIAL|KEY|USER|LOGIN|CLIENT_CERT|PUBLISH))"
    r"(?!\w*(HOME|DIR|FOLDER|FILE|PATH|ROOT|PREFIX|TARGET|LOG|ENVIRONMENT|PROJECT|WRAPPER|RECURSION_DEPTH)$)"
    r"(PIP|UV|POETRY|COREPACK|YARN|CARGO|RUSTUP|CMAKE|DOTNET|PLAYWRIGHT|PUPPETEER)_\w+"
)
_SETTINGS_PLACES = re.compile(r"XDG_(CONFIG|DATA)_HOME|CARGO_HOME|(PIP|UV)_CONFIG_FILE|NPM_CONFIG_USERCONFIG")
_USERS_OWN = re.compile(r"SSH_AUTH_SOCK|GNUPGHOME|DBUS_SESSION_BUS_ADDRESS|XDG_[A-Z_]+|GOPATH")
_TOOLS = (CERTIFICATES, PROXIES, _SOURCES, TOOLCHAIN_FOLDERS, SEARCH_PATHS, _BUILDING)

# Nobody is at the keyboard, so make programs fail or continue instead of waiting for input.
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
    "COREPACK_ENABLE_DOWNLOAD_PROMPT": "0",
    "PYTHONUNBUFFERED": "1",
    "DEBIAN_FRONTEND": "noninteractive",
}

_SECRET = r"(token|passw(or)?d|passphrase|secret|auth(?!or)|authoriz|credential|\bkey\b|api.?key|extraheader)"
# Before the host, or in the query.
_URL_LOGIN = re.compile(r"""(?<=://)[^/\s]+@|(?<=[?&])\w*(token|key|secret)=[^&\s"']*""", re.IGNORECASE)
_CONDA_TOKEN = re.compile(r"(https?://\S*?)/t/[\w-]{16,}(?=/)")
_SECRET_OPTION = re.compile(rf"""(?<!\S)-[\w.-]*{_SECRET}[\w.-]*=("[^"]*"|'[^']*'|\S*)""", re.IGNORECASE)
# A secret's name, as the line's key or inside its value. Section headers and switches hold no secret.
_SECRET_SETTING = re.compile(
    rf"""^(?![ \t]*\[[^\]\n]*\][ \t\r]*$)(?![^=:\n]*[=:][ \t]*(true|false)[ \t\r]*$)"""
    rf""".*{_SECRET}[\w.-]*["']?[ \t]*(=|:\s|(?<=[ \t])["']).*$""",
    re.IGNORECASE | re.MULTILINE,
)
_SECRET_ELEMENT = re.compile(
    r"<!--.*?-->|<(servers|properties|username|password|localRepository)\b[^>/]*>.*?</\1\s*>", re.DOTALL
)
_WRITTEN_PLACE = re.compile(
    r"""^[ \t]*((cache|store|state|target|build)[-_]?(dir|folder)|cache|prefix|GO(MOD)?CACHE|GOPATH)"""
    r"""[ \t]*[=: ][ \t]*["']?/.*$""",
    re.IGNORECASE | re.MULTILINE,
)


def _named(*patterns: re.Pattern[str]) -> dict[str, str]:
    return {name: os.environ[name] for name in _matching(tuple(os.environ), patterns)}


@functools.lru_cache(16)
def _matching(names: tuple[str, ...], patterns: tuple[re.Pattern[str], ...]) -> list[str]:
    return [name for name in names if any(each.fullmatch(name) for each in patterns)]


def child_environment() -> dict[str, str]:
    """The environment of any program that Harness starts: user, location and network settings. No keys."""
    return {"PATH": os.defpath} | _named(_BASIC, CERTIFICATES, PROXIES, _SOURCES)


def toolchain_variables() -> dict[str, str]:
    """The variables that configure the user's tools, besides PATH. Some of the values may hold logins."""
    variables = _named(*_TOOLS, _SETTINGS_PLACES)
    # An empty value cannot be saved, and Corepack treats it differently from an unset one.
    return variables | {name: "0" for name in ["COREPACK_INTEGRITY_KEYS"] if variables.get(name) == ""}


def command_environment(*, confined: bool) -> dict[str, str]:
    variables = {"PATH": os.defpath} | _named(_BASIC, *_TOOLS) | _UNATTENDED
    if not confined:
        return variables | _named(_SETTINGS_PLACES, _USERS_OWN)
    return {name: without_login(name, value) for name, value in variables.items()}


def _without_url_logins(text: str) -> str:
    return _CONDA_TOKEN.sub(r"\1", _URL_LOGIN.sub("", text))


@functools.lru_cache(256)
def without_login(name: str, value: str) -> str:
    if name.lower().endswith("_proxy") and "://" not in value:  # A proxy may be written without a scheme.
        return value.rpartition("@")[2]
    return _SECRET_OPTION.sub("", _without_url_logins(value))


def without_secrets(settings: str) -> str:
    """A settings file without its logins.

    A private index keeps its address, so that an install fails there and does not get a public package of the same
    name.
    """
    settings = _without_url_logins(settings)
    return (_SECRET_ELEMENT if settings.lstrip().startswith("<") else _SECRET_SETTING).sub("", settings)


def for_sandbox(settings: str) -> str:
    """Like `without_secrets`, and also without cache and build folders, which a sandbox could not write."""
    return _WRITTEN_PLACE.sub("", without_secrets(settings))
