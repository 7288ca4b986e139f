"""Every setting, read once from the environment and then the `.env` files.

Free of Django, so that the proxy and the bridge read the same settings and still start at once.
"""

import os
from pathlib import Path
from typing import Annotated, Literal
from urllib.parse import urlsplit

import msgspec
from msgspec import Meta

import harness_site

CHECKOUT = Path(__file__).resolve().parent.parent
LOOPBACK_HOSTS = frozenset({"localhost", "127.0.0.1", "::1"})
MIB = 1024 * 1024

Count = Annotated[int, Meta(gt=0)]
Amount = Annotated[float, Meta(gt=0)]


def _variable(field: str) -> str:
    return field.upper() if field.startswith(("webharness_", "database_", "redis_")) else f"HARNESS_{field.upper()}"


class Config(msgspec.Struct, kw_only=True, rename=_variable):
    """The text under each field is its entry in the settings reference."""

    addr: str = "127.0.0.1:8080"
    """`host:port` or a URL, for the daemon and its clients alike."""
    public_url: str = ""
    """The address that others use: an allowed Host and Origin, and the base of admin links."""
    home: Path = Path("~/.harnessd")
    """Holds the database, the token and the other secrets. Mode 0700."""
    webharness_home: Path = Path("~/.webharness")
    """Holds port-files and recipe files."""
    webharness_default_app: str = ""
    """The app that a bare capability such as `vault.read` means, when several apps have it."""
    mcp_servers: str = ""
    """More MCP servers: a JSON array of `{name, command, args, env}` or `{name, url, headers}`, and `tier`."""
    workspace: str = ""
    """The folder in which runs work unless they name another. Default: the current folder."""
    default_workspace: str = ""
    """Used instead of the current folder when `HARNESS_WORKSPACE` is not set. `make run` sets it."""
    api_key: str = ""
    """A client's key. Without it a client sends the home's token, and only to that home's daemon."""
    auth_disabled: bool = False
    """Give requests without a key the token's scopes. Refused unless the address is loopback."""
    allowed_private_hosts: str = ""
    """Private hosts that `fetch`, `network.connect` and webhooks may reach: names, `host:port` or CIDR, with commas."""
    network: Literal["ask", "allow", "deny"] = "ask"
    """The default of a run's `permissions.network`."""
    database_url: str = ""
    """A PostgreSQL URL. Default: SQLite in the home."""
    redis_url: str = ""
    """With `DATABASE_URL`, turns on scale-out mode."""
    log_level: Literal["DEBUG", "INFO", "WARNING", "ERROR"] = "INFO"
    """The least severe message that is logged."""

    model: str = ""
    """`name` or `provider/name`. Default: `gpt-6.2-sol`, or `claude-sonnet-5-6` with only an Anthropic key."""
    context_window: Count | None = None
    """The default model's window in tokens, if its server does not report it."""
    provider: str = ""
    """The provider of a model name that has none. `fake` answers for every model, from a script."""
    fake_turns: str = ""
    """The scripted model's turns: JSON, or the path of a JSON file."""
    model_retry_seconds: Amount = 60
    """How long to keep trying a model that is busy or down."""
    model_idle_seconds: Amount = 300
    """How long a model may send nothing before the request is sent again."""

    max_steps: Count = 500
    """Model turns in one run."""
    max_cost_per_run_usd: Amount = 5
    """What a run and its subagents may spend, unless the request sets a limit."""
    max_cost_per_day_usd: Amount = 50
    """What all runs together may spend in a UTC day."""
    max_check_rounds: Count = 4
    """How many times the check may run in one run."""
    max_check_seconds: Amount = 1800
    """How long a check, or a worktree's setup, may take."""
    max_run_memory_mb: Count | None = None
    """For all of one run's commands. Default: half of the machine's memory."""
    max_run_processes: Count = 4096
    """For all of one run's commands."""
    max_concurrent_runs: Count = 64
    """Runs that one process works on at once. When all are in use, a caller with less than an equal share gets more."""
    ask_user_timeout_seconds: Amount = 86400
    """After this time, the model is told that its question or approval was not answered."""
    sse_keepalive_seconds: Amount = 15
    """The pause between pings on a quiet stream."""
    max_wait_seconds: Amount | None = None
    """Caps each blocking MCP call. Default: 45, unless the host is known to wait or the call asks for longer."""
    desktop_notifications: bool = True
    """Announce questions, approvals and ended runs on the desktop, where there is one."""
    notify_urls: str = ""
    """Apprise URLs, separated by spaces or commas, that are notified of questions, approvals and ended runs."""
    keep_changes_days: Amount = 30
    """How long an ended run's diff and undo, and an idle conversation's clone, are kept."""
    keep_events_days: Amount = 30
    """How long an ended run's events and webhook deliveries are kept. Its result and conversation stay."""
    keep_jobs_days: Amount = 30
    """How long an ended job is kept."""
    keep_audit_days: Amount = 365
    """How long the audit log and answered approvals are kept."""
    keep_cache_days: Amount = 30
    """How long the package caches of an idle workspace are kept."""
    lease_seconds: Amount = 9
    """How long a silent process keeps its work before another takes it over."""

    max_body_bytes: Count = 8 * MIB
    """An HTTP body or a stdio line."""
    max_log_bytes: Count = 8 * MIB
    """The size at which the file of `serve --log-file` is rotated. One older file is kept."""
    max_json_depth: Count = 64
    """Nesting in a JSON message."""
    max_prompt_bytes: Count = MIB
    """A prompt, steering message or answer."""
    max_intent_bytes: Count = 4096
    """An intent given to `wh_do`."""
    max_tool_output_bytes: Annotated[int, Meta(ge=1000, le=90_000)] | None = None
    """What a catalog tool shows at a time. Default: 50,000, and 7,000 over `mcp_stdio`, since some hosts cut more."""
    max_page_size: Count = 200
    """Items in one page of a list."""
    max_queued_runs: Count = 10_000
    """For each caller: queued runs, runs that wait for a person, unfinished jobs, and pending webhooks."""
    max_open_streams: Count = 2_500
    """Event streams and long polls on one process. One caller may use four fifths of what others leave."""
    max_open_requests: Count = 1_250
    """Other REST and admin requests in progress on one process, and likewise MCP calls. Shared in the same way."""
    max_waiting_requests: Count = 80
    """Those REST and admin requests that wait for a model, git or another server. Shared in the same way."""
    max_schedules: Count = 1_000
    """Schedules of one tenant."""
    max_subagent_depth: Count = 3
    """Runs started by runs."""
    max_plan_steps: Count = 100
    """Steps in a plan or a recipe."""
    max_sandbox_version: Annotated[int, Meta(ge=0)] | None = None
    """Act as on a kernel with this Landlock version, or with 0 as with no sandbox. `bash` then asks where it must."""
    sandbox_listener: bool = True
    """With false, act as on a machine where Harness cannot have a seccomp listener."""

    @property
    def is_scaled_out(self) -> bool:
        return bool(self.database_url and self.redis_url)

    @property
    def url(self) -> str:
        """`HARNESS_ADDR` as a URL. A bare `:port` means loopback."""
        addr = f"127.0.0.1{self.addr}" if self.addr.startswith(":") else self.addr
        return (addr if "://" in addr else f"http://{addr}").rstrip("/")

    @property
    def host(self) -> str:
        return urlsplit(self.url).hostname or ""

    @property
    def port(self) -> int:
        parts = urlsplit(self.url)
        return parts.port if parts.port is not None else 443 if parts.scheme == "https" else 80


def desktop_address() -> dict[str, str]:
    """The variables by which programs find the user's desktop session. Empty outside one."""
    places = ("DISPLAY", "WAYLAND_DISPLAY", "DBUS_SESSION_BUS_ADDRESS")
    found = {name: value for name in (*places, "XAUTHORITY", "XDG_RUNTIME_DIR") if (value := os.environ.get(name))}
    return found if found.keys() & places else {}


def _read_env_file(path: Path) -> dict[str, str]:
    if not path.is_file():
        return {}
    from dotenv.parser import parse_stream

    try:
        with path.open(encoding="utf-8-sig") as file:
            bindings = list(parse_stream(file))
    except (OSError, UnicodeDecodeError) as error:
        raise SystemExit(f"Cannot read {path}: {error}. It must be readable UTF-8 text.") from None
    for binding in bindings:
        if binding.error or (binding.key and binding.value is None):
            text = binding.original.string
            line = binding.original.line + text[: len(text) - len(text.lstrip())].count("\n")
            raise SystemExit(f"{path}, line {line}: expected NAME=value.")
    return {binding.key: binding.value for binding in bindings if binding.key and binding.value}


def _load() -> tuple[Config, list[Path]]:
    beside_checkout = _read_env_file(CHECKOUT / ".env") if (CHECKOUT / "manage.py").exists() else {}
    home = Path(os.environ.get("HARNESS_HOME") or beside_checkout.get("HARNESS_HOME") or "~/.harnessd").expanduser()
    if not harness_site.reads_settings:
        return Config(home=home.resolve()), []
    # Copied to `os.environ`, where provider keys and proxies are looked up. Children get only allowlisted variables.
    for name, value in (beside_checkout | _read_env_file(home / ".env")).items():
        os.environ.setdefault(name, value)
    try:
        values = {name: value.strip() for name, value in os.environ.items() if value.strip()}
        loaded = msgspec.convert(values, Config, strict=False, dec_hook=lambda kind, value: kind(value))
    except msgspec.ValidationError as error:
        problem = str(error).replace("$.", "")
        raise SystemExit(f"A setting is wrong: {problem}. Correct it in the environment or in {home}/.env.") from None
    loaded.home = home.resolve()
    loaded.webharness_home = loaded.webharness_home.expanduser().resolve()
    loaded.public_url = loaded.public_url.rstrip("/")
    try:
        if not loaded.host or loaded.host.isdigit() or loaded.port < 0:
            raise ValueError
    except ValueError:
        raise SystemExit(f"HARNESS_ADDR is {loaded.addr!r}; write host:port or a URL, like 127.0.0.1:8080.") from None
    if loaded.public_url and not loaded.public_url.startswith(("http://", "https://")):
        raise SystemExit(f"HARNESS_PUBLIC_URL is {loaded.public_url!r}; write a URL, like https://harness.example.com.")
    return loaded, [path for path in (CHECKOUT / ".env", loaded.home / ".env") if path.is_file()]


config, ENV_FILES = _load()
