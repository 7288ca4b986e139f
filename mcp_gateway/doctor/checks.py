"""Test each thing that Harness depends on, and say how to fix what fails."""

import asyncio
import difflib
import os
import time
from collections.abc import AsyncIterator, Iterator
from contextlib import suppress
from pathlib import Path

from conversations.messages import Turn
from conversations.providers import ProviderError, Request, model_resolve
from conversations.providers.endpoints import FAKE
from harness_site import home, upgrades
from harness_site.auth.caller import owner
from harness_site.config import ENV_FILES, LOOPBACK_HOSTS, Config, config
from harness_site.errors import HarnessError
from harness_site.serving import server
from harness_site.text import Json
from mcp_gateway.apps.app import App, Status
from mcp_gateway.apps.configured import ServerApp
from mcp_gateway.apps.relay import RelayedApp
from mcp_gateway.apps.services import app_list, app_problems
from mcp_gateway.doctor.finding import Finding
from mcp_gateway.doctor.hosts import HostChecks
from mcp_gateway.doctor.toolchains import toolchain_findings
from mcp_gateway.hosts.saved import ENV_FILE
from mcp_gateway.server.daemon import Daemon, Interrupted
from runs.workspace import sandbox
from runs.workspace.sandbox.protection import workspace_protections

MODEL_SECONDS = 60
DAEMON_SECONDS = 10


async def findings() -> AsyncIterator[Finding]:
    daemon, its_model = await _daemon()
    yield await _model(its_model)
    for finding in await _sandbox():
        yield finding
    yield daemon
    for finding in _misspelt_settings():
        yield finding
    for check in (HostChecks().check, _apps):
        for finding in await check():
            yield finding


async def _model(of_daemon: str) -> Finding:
    try:
        model = model_resolve()
    except HarnessError as error:
        if of_daemon:
            return Finding(
                "warn", "model", f"The daemon uses {of_daemon}. Not tested, since this shell has no key for it."
            )
        return Finding("FAIL", "model", error.message)
    if model.endpoint is FAKE:
        return Finding("warn", "model", "It is the fake model. For real work, unset HARNESS_PROVIDER and set a key.")
    request = Request("Answer in one word.", [Turn(role="user", content="Say OK.")], [])
    began = time.monotonic()
    try:
        async with asyncio.timeout(MODEL_SECONDS):
            await model.complete(request, lambda *_: None)
    except TimeoutError:
        fix = f"Check {model.endpoint.url_variable} and any proxy."
        return Finding("FAIL", "model", f"{model.name} did not answer within {MODEL_SECONDS} s. {fix}")
    except ProviderError as error:
        return Finding("FAIL", "model", error.message_without_run)
    return Finding("ok", "model", f"{model.name} answered in {time.monotonic() - began:.1f} s.")


async def _sandbox() -> list[Finding]:
    (folder := home.path("doctor")).mkdir(exist_ok=True)
    caller = owner().replace(workspace=str(folder))
    try:
        done = await sandbox.git(caller, "--version")
    except HarnessError as error:
        return [Finding("FAIL", "sandbox", error.message)]
    if not done.ok:
        return [Finding("FAIL", "sandbox", f"git does not run in it: {done.error} Check that git runs outside it.")]
    here = sandbox.enforcement()
    found = [Finding("warn" if here.gaps else "ok", "sandbox", here.summary)]
    for name, holds, text in (*here.protections, *workspace_protections()):
        found.append(Finding("ok" if holds else "warn", f"  {name}", text))
    return found + await toolchain_findings(caller)


async def _daemon_list(things: str) -> list[Json]:
    client = Daemon(start=False)
    try:
        page = await client.json(dict[str, list[Json]], "GET", f"/v1/{things}", timeout=DAEMON_SECONDS)
    finally:
        await client.close()
    return page.get(things.rpartition("/")[2], [])


async def _daemon() -> tuple[Finding, str]:
    """The daemon's finding, and its default model if it is running and has one."""
    running = home.daemon_running()
    try:
        if not running and not config.api_key and config.host in LOOPBACK_HOSTS:
            server.listen()[0].close()
            return Finding("ok", "daemon", f"Not running. A host starts it, and so does: {home.command('start')}"), ""
        models = await _daemon_list("models")
    except HarnessError as error:
        silent = f"It did not answer. Stop it, so that it can start again: {home.command('stop')}"
        return Finding("FAIL", "daemon", silent if isinstance(error, Interrupted) else error.message), ""
    where = f"Running at {running.url} (process {running.pid})" if running else f"Running at {config.url}"
    if not (model := next((each["id"] for each in models if each["default"]), "")):
        fix = f"With a key in {ENV_FILE}, stop it, so that it can start again: {home.command('stop')}"
        return Finding("FAIL", "daemon", f"{where}, with no model. {fix}"), ""
    if running and (changed := _changed_since_start()):
        fix = f"Stop it, so that it can start again: {home.command('stop')}"
        return Finding("warn", "daemon", f"{where}, with {model}, but {changed} has changed since. {fix}"), model
    return Finding("ok", "daemon", f"{where}, with {model}."), model


def _changed_since_start() -> Path | None:
    """A file of settings or code that is newer than the running daemon."""
    started = home.path("daemon.lock").stat().st_mtime
    return next((path for path in (*ENV_FILES, *upgrades.code_files()) if path.stat().st_mtime > started), None)


def _misspelt_settings() -> Iterator[Finding]:
    known = Config.__struct_encode_fields__
    for name in sorted(os.environ.keys() - known):
        if name.startswith("HARNESS_") and (close := difflib.get_close_matches(name, known, 1, cutoff=0.85)):
            yield Finding("warn", "settings", f"{name} is not a setting. Did you mean {close[0]}?")


async def _apps() -> list[Finding]:
    # A second copy of a server could conflict with the daemon's copy over a port or a lock.
    in_use = set()
    with suppress(HarnessError):
        if home.daemon_running():
            in_use = {each["name"] for each in await _daemon_list("mcp/servers") if each["status"] == Status.RUNNING}
    found = await asyncio.gather(*(_app(app, app.bundle_id in in_use) for app in await app_list(owner())))
    return found + [Finding("FAIL", "apps", problem) for problem in await app_problems(owner())]


async def _app(app: App, in_use: bool) -> Finding:
    if app.status is Status.OFF:
        return Finding("ok", app.bundle_id, "Switched off.")
    try:
        if isinstance(app, RelayedApp) and not in_use:
            await app.connect()
    except HarnessError as error:
        fix = ""
        if isinstance(app, ServerApp) and error.code != "unauthorized":
            remove = home.command("server", "remove", app.bundle_id)
            fix = " Correct it in " + ("HARNESS_MCP_SERVERS." if app.server.declared_by else f"the admin, or: {remove}")
        return Finding("FAIL", app.bundle_id, error.message + fix)
    kind = "Connected" if isinstance(app, RelayedApp) else "An app that runs inside Harness"
    return Finding("ok", app.bundle_id, f"{kind}, with {len(app.tools)} tool{'s' * (len(app.tools) != 1)}.")
