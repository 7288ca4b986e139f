"""The home's `.env`: the only settings of a daemon that a host has started, since it inherits none from a shell."""

import io
import os
from collections.abc import Mapping

from dotenv import dotenv_values
from dotenv.parser import parse_stream

from conversations.providers import model_resolve
from harness_site import home
from harness_site.config import ENV_FILES, config
from harness_site.errors import HarnessError
from mcp_gateway.hosts.files import config_bytes, config_save, newline_of
from runs.workspace.sandbox.environment import CERTIFICATES, PROXIES, toolchain_variables, without_login

ENV_FILE = config.home / ".env"


def settings_saved() -> dict[str, str]:
    files = [dotenv_values(path, encoding="utf-8-sig", interpolate=False) for path in (*ENV_FILES, ENV_FILE)]
    return {name: value for file in files for name, value in file.items() if value}


def settings_save(*, values: Mapping[str, str]) -> None:
    """Each value replaces its existing line, or is appended. The other lines are unchanged."""
    old = config_bytes(path=home.path(ENV_FILE.name))
    text, left = old.decode("utf-8-sig"), dict(values)
    newline, parts = newline_of(text), []
    for binding in parse_stream(io.StringIO(text, newline="")):
        part = binding.original.string
        if binding.key and binding.key in values:
            part = part.removesuffix(part.lstrip()) + _line(binding.key, values[binding.key]) + newline
            left.pop(binding.key, None)
        parts.append(part if part.endswith("\n") else part + newline)
    parts += [_line(name, value) + newline for name, value in left.items()]
    config_save(path=ENV_FILE, old=old, text="".join(parts), back_up=False)


def _line(name: str, value: str) -> str:
    escaped = value.replace("\\", "\\\\").replace("'", "\\'")
    return f"{name}='{escaped}'"


def search_path() -> str:
    """This shell's PATH, in a form that means the same in another folder and after the shell has gone."""
    # fnm gives each shell a link of its own to the chosen Node.
    folders = [os.path.realpath(each) if "fnm_multishells" in each else each for each in os.get_exec_path()]
    return os.pathsep.join(dict.fromkeys(filter(os.path.isabs, folders)))


def toolchain_settings_unsaved() -> dict[str, str]:
    """This shell's toolchain settings that a daemon started by a host would lack. None of them is secret."""
    saved, unsaved = settings_saved(), {}
    for name, value in toolchain_variables().items():
        plain = without_login(name, value)
        # A proxy is useless without its login, so a proxy that has one is saved only if the user agrees.
        if value and saved.get(name) not in (value, plain) and (plain == value or not PROXIES.fullmatch(name)):
            unsaved[name] = plain
    return unsaved


def model_settings_unsaved() -> dict[str, str]:
    """This shell's model settings that a daemon started by a host would lack. A key always comes with its URL."""
    try:
        endpoint = model_resolve().endpoint
    except HarnessError:
        return {}
    names = [endpoint.key_variable, endpoint.url_variable, "HARNESS_MODEL", "HARNESS_PROVIDER", "HARNESS_FAKE_TURNS"]
    names.append("HARNESS_CONTEXT_WINDOW")
    saved = settings_saved()

    def unsaved(names: list[str]) -> dict[str, str]:
        return {name: value for name in names if (value := os.environ.get(name)) and value != saved.get(name)}

    network = [name for name in os.environ if PROXIES.fullmatch(name) or CERTIFICATES.fullmatch(name)]
    logins = [name for name in network if without_login(name, os.environ[name]) != os.environ[name]]
    return unsaved(names + network) if unsaved(names + logins) else {}
