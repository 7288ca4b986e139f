"""Read the servers in a host's config. Each host has its own entry format."""

import os
import re
from pathlib import Path
from typing import Any

from harness_site.errors import Invalid
from mcp_gateway.apps.server_spec import ServerSpec, spec_parse
from mcp_gateway.hosts.files import config_bytes, config_parse, is_switched_off, servers_in, servers_read
from recipes.variables import map_strings

PROJECT_FOLDERS = (".vscode", ".cursor", ".gemini", ".codex", ".zed", ".claude-plugin")
_PLACEHOLDER = re.compile(r"\$\{(?:env:)?([^}]*?)(?::-([^}]*))?\}")


def host_entries_read(path: Path) -> dict[str, Any]:
    """The entries by name, with the placeholders for folders filled in."""
    document = config_parse(path=path, data=config_bytes(path=path))
    # Claude Code stores a server under its project by default, so include the current folder's servers.
    projects = document.get("projects")
    here = projects.get(os.getcwd()) if isinstance(projects, dict) else None
    own = servers_in(path=path, document=here, key="mcpServers") if isinstance(here, dict) else {}
    # A plugin's .mcp.json may list its servers at the top level.
    bare = {name: entry for name, entry in document.items() if isinstance(entry, dict) and _is_entry(entry)}
    folders = _folders(Path(os.path.abspath(path)))
    entries: dict[str, Any] = map_strings(
        servers_read(path=path) | own or bare,
        lambda text: _PLACEHOLDER.sub(lambda found: folders.get(found[1], found[0]), text),
    )
    return entries


def _is_entry(entry: dict[str, Any]) -> bool:
    return any(isinstance(entry.get(field), str) for field in ("command", "url", "serverUrl", "httpUrl"))


def _folders(path: Path) -> dict[str, str]:
    """The placeholders' values. The workspace is the project that holds the file, or else the current folder."""
    owner = path.parent.parent if path.parent.name in PROJECT_FOLDERS else path.parent
    is_in_project = (path.parent.name in PROJECT_FOLDERS or path.name == ".mcp.json") and owner != Path.home()
    is_in_plugin = (owner / ".claude-plugin").is_dir()
    project = owner if is_in_project and not is_in_plugin else Path.cwd()
    return {
        **dict.fromkeys(("workspaceFolder", "workspaceRoot", "CLAUDE_PROJECT_DIR"), str(project)),
        **dict.fromkeys(("pathSeparator", "/"), os.sep),
        "workspaceFolderBasename": project.name,
        "userHome": str(Path.home()),
        "CLAUDE_PLUGIN_ROOT": str(owner),
    }


def spec_of_host_entry(name: str, entry: Any) -> ServerSpec:
    """Convert an entry of any host's config. Environment references are resolved now, from this process."""
    if not isinstance(entry, dict):
        raise Invalid("Its entry is not an object.")
    if isinstance(old := entry.get("command"), dict):  # Zed's old format.
        entry = entry | old | {"command": old.get("path")}
    if entry.get("envFile"):
        raise Invalid("It reads an envFile. Add it by hand, with --env for each variable.")
    values = {
        "name": re.sub(r"[^A-Za-z0-9_.-]+", "-", name).strip("-."),
        "url": entry.get("url") or entry.get("serverUrl") or entry.get("httpUrl"),
        "headers": entry.get("headers") or entry.get("http_headers"),
        "timeout_seconds": entry.get("tool_timeout_sec"),
        "enabled": not is_switched_off(entry),
        **{field: entry.get(field) for field in ("command", "args", "env", "cwd")},
    }
    spec = spec_parse(_expanded(values))
    spec.sse = entry.get("type", entry.get("transport")) == "sse" or spec.url.rstrip("/").endswith("/sse")
    try:  # Codex lists the names of environment variables to copy.
        spec.env |= {name: os.environ[name] for name in entry.get("env_vars", ()) if name in os.environ}
        spec.headers |= {header: _variable(name) for header, name in entry.get("env_http_headers", {}).items()}
        if name := entry.get("bearer_token_env_var", ""):
            spec.headers["Authorization"] = f"Bearer {_variable(name)}"
    except (TypeError, AttributeError):
        raise Invalid("Its env_vars, env_http_headers and bearer_token_env_var must name variables.") from None
    spec.cwd = os.path.expanduser(spec.cwd)
    return spec


def _variable(name: str, default: str | None = None) -> str:
    if (value := os.environ.get(name, default)) is None:
        raise Invalid(f"It needs ${{{name}}}, which has no value here. Set that, or add the server by hand.")
    return value


def _expanded(value: Any, *, inside: bool = False) -> Any:
    if isinstance(value, dict):
        return {key: _expanded(item, inside=inside or key in ("args", "env", "headers")) for key, item in value.items()}
    if isinstance(value, list):
        return [_expanded(item, inside=inside) for item in value]
    if isinstance(value, str):
        return _PLACEHOLDER.sub(lambda found: _variable(found[1], found[2]), value)
    return str(value).lower() if inside and isinstance(value, int | float) else value  # `"PORT": 80` is valid.
