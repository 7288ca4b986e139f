"""Which values in a secret file, or among a workspace's variables, are secrets."""

import io
import itertools
import re
from collections.abc import Iterable, Iterator
from typing import NamedTuple
from urllib.parse import unquote

from dotenv.parser import parse_stream

SHORTEST_MASKED_EVERYWHERE = 6

_PRIVATE_KEY = re.compile(r"-----BEGIN [A-Z ]*PRIVATE KEY[A-Z ]*-----(.*?)(?:-----END|\Z)", re.DOTALL)
_KEY_LINE = re.compile(r"[A-Za-z0-9+/]{8,}={0,2}")
_ENV_NAME = re.compile(r"^\.env|\.env$|^\.flaskenv$|^\.dev\.vars", re.IGNORECASE)
# As JSON, YAML, TOML, INI, HCL, shell scripts and .npmrc write a setting. The value is in the last group that matched.
_SETTING = re.compile(
    r"""(?<![\w.-])([\w.-]++)["']?[ \t]*+[=:][ \t]*+(?:"((?:[^"\\\n]|\\.)*+)"|'([^'\n]*+)'|([^\s{\[]\S*+))"""
)
_WHOLE_LINE = re.compile(r"""[\s-]*+([\w.-]++)[ \t]*+[=:][ \t]*+([^\s"'{\[]\S*+(?: [^\s#;]\S*+)+)""")
_NETRC = re.compile(r"\b(password)\s+(\S+)")
_PGPASS = re.compile(r"^(?:[^:\n#]*:){4}(.+)", re.MULTILINE)
_URL_PASSWORD = re.compile(r"://[^\s:/@]*+:(\S{1,256})@")
_URL_PARAMETER = re.compile(r"(?:^|[?&;\s])([\w.-]++)=([^\s&;]+)")
_URL_PIECE = re.compile(r"[\w%+~-]{16,}")
_NAME_WORD = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+")
_PASSWORD_WORD = re.compile(r"\w*(secret|password|passwd|passphrase|token|apikey)s?|pass|pwd|pw|pin|salt|pepper")
_KEY_WORD = re.compile(r"\w*keys?|auth|authorization|credentials?|creds|cookie|signature|sig|private")
_SURELY_SECRET = re.compile(r"(secret|token|pass(word|wd|phrase)?|pwd?|(api|access|secret|private).?key)$", re.I)
_PLAIN = re.compile(r"[A-Za-z][a-z_.-]{0,14}|\d{1,11}")
"""Under a name such as SORT_KEY or AUTH_GUARD, a value like this is more likely a setting."""
_NO_SECRET = re.compile(r"true|false|yes|no|on|off|null|none|\d?|\$\{?\w+\}?|\$\(.*|<.*>|[|>][+-]?", re.IGNORECASE)
_PATH = re.compile(r"(~|\.\.?)?(/[a-z0-9_. -]++)++/?|[\w./-]+\.(pem|key|json|crt|p12|pfx|jks|txt|ya?ml|db|sqlite3?)")


def _words(text: str) -> frozenset[str]:
    return frozenset(text.split())


# A name that ends in one of these says something about a secret: TOKEN_URL, PASSWORD_MIN_LENGTH.
_ABOUT = _words("""
    url uri path file dir name id ttl expiry expires expiration lifetime in at timeout length size algorithm alg type
    prefix header enabled required provider method mode host port domain issuer audience endpoint region user username
    email limit count seconds minutes hours days rounds version format alias driver store backend scope scopes
    tokens
""")
# Defaults and placeholders are made of these. Masking them everywhere would make code unreadable.
_COMMON = _words("""
    a access admin api app change changeit changeme client database db default demo dev development django docker dummy
    example fake guest here insecure is jwt key local localhost mariadb me minio minioadmin mongo mongodb my mysql not
    pass password placeholder postgres postgresql prod production rabbitmq redis replace root sample secret set staging
    test testing the this to todo token user value xxx your
""")


class Secret(NamedTuple):
    name: str
    value: str
    """Within one line, so that masking keeps a file's line numbers."""
    is_common: bool = False
    """Too short or ordinary to mask everywhere, so it is masked only after its name and in a URL."""


def looks_random(text: str) -> bool:
    """Whether it has a run of letters and digits that changes between digits and cases more often than words do."""
    for run in re.findall(r"[A-Za-z0-9]{8,}", text[:500]):
        parts = re.findall(r"\d+|[A-Z]?[a-z]+|[A-Z]+(?![a-z])", run)
        if len(parts) >= 4 and len(run) / len(parts) < 4:
            return True
    return False


def secrets_in_file(file_name: str, text: str) -> Iterator[Secret]:
    for key in _PRIVATE_KEY.finditer(text):
        lines = _KEY_LINE.findall(re.sub(r"\\+[nr]", "\n", key[1]))
        yield from (Secret(file_name, line) for line in lines)
    if "-----BEGIN " in text and file_name.lower().endswith((".pem", ".key")):
        return  # The rest is certificates, which are public.
    if re.fullmatch(r"[^\s=:]+=*", bare := text.strip()) and not bare.startswith(("#", "{", "[")):
        if not _ENV_NAME.search(file_name) and len(bare) >= SHORTEST_MASKED_EVERYWHERE:
            yield Secret(file_name, bare, _is_common(bare))  # The whole file is one key.
        return
    yield from secrets_among(_settings(file_name.lower(), text))


def _settings(file_name: str, text: str) -> Iterator[tuple[str, str]]:
    if file_name in (".netrc", "_netrc"):
        yield from _NETRC.findall(text)
    elif file_name == ".pgpass":
        yield from (("password", value) for value in _PGPASS.findall(text))
    elif file_name == ".git-credentials":
        yield from (("url", line) for line in text.split())
    else:
        if _ENV_NAME.search(file_name):
            yield from ((each.key, each.value) for each in parse_stream(io.StringIO(text)) if each.key and each.value)
        # Values as the file spells them, and those in comments, where old keys are often kept.
        for line in dict.fromkeys(text.split("\n")):  # Most lines of a large file are repeats.
            line = re.sub(r"^\s*//\S+:(?=_)", "", line)  # .npmrc puts the registry before the name.
            several_words = _WHOLE_LINE.match(line)
            for found in [several_words] if several_words and "=" not in several_words[2] else _SETTING.finditer(line):
                yield found[1], found[found.lastindex or 0]


def secrets_among(settings: Iterable[tuple[str, str]]) -> Iterator[Secret]:
    settings = [(name, value.strip()) for name, value in settings if "-----BEGIN " not in value]
    # A password equal to the user or database name is the project's name, which appears all over its code.
    plain = {value for name, value in settings if not _is_secret_name(name) and not looks_random(value)}
    for name, value in settings:
        for found in _secret_parts(name, value):
            for line in filter(None, map(str.strip, found.split("\n"))):
                is_setting = found == value and not _SURELY_SECRET.search(name) and bool(_PLAIN.fullmatch(line))
                yield Secret(name, line, is_setting or line in plain or _is_common(line))


def _secret_parts(name: str, value: str) -> Iterator[str]:
    if _NO_SECRET.fullmatch(value):
        return
    for parameter, given in _URL_PARAMETER.findall(value):
        if _is_secret_name(parameter) and not _NO_SECRET.fullmatch(given):
            yield given
    if "://" in value:
        for password in _URL_PASSWORD.findall(value):
            if not _NO_SECRET.fullmatch(password):
                yield from (password, unquote(password))
        # The token of a webhook or a DSN. The host stays readable.
        login, _, place = value.partition("://")[2].rpartition("@")
        pieces = _URL_PIECE.findall(f"{login.partition(':')[0]} {place.partition('/')[2]}")
        yield from filter(looks_random, pieces)
    elif value.startswith("{") and value.count("{") < 20:
        inner = ((found[1], found[found.lastindex or 0]) for found in _SETTING.finditer(value))
        yield from itertools.chain.from_iterable(itertools.starmap(_secret_parts, inner))
    elif not _PATH.fullmatch(value) and (_is_secret_name(name) or looks_random(value)):
        yield value


def _has_word(name: str, pattern: re.Pattern[str]) -> bool:
    return any(pattern.fullmatch(word.lower()) for word in _NAME_WORD.findall(name))


def _is_secret_name(name: str) -> bool:
    is_about = "".join(_NAME_WORD.findall(name)[-1:]).lower() in _ABOUT
    return not is_about and (_has_word(name, _PASSWORD_WORD) or _has_word(name, _KEY_WORD))


def _is_common(value: str) -> bool:
    is_number = value.isdigit() and len(value) < 8
    return len(value) < SHORTEST_MASKED_EVERYWHERE or is_number or _COMMON.issuperset(re.split("[-_ ]", value.lower()))
