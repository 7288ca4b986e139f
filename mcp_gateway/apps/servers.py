"""Adding, changing and removing MCP servers. Each change takes effect at once, in every process."""

import copy
from contextlib import suppress
from typing import Any

import msgspec

from harness_site import home
from harness_site.auth.caller import Caller, Scope
from harness_site.auth.keys import name_check
from harness_site.auth.rights import creator_name
from harness_site.db import bus, db, lock_name, transaction
from harness_site.errors import Conflict, HarnessError, Invalid, NotFound
from mcp_gateway.apps.app import AppError
from mcp_gateway.apps.configured import ServerApp, grants_expire, launch_of, servers_known
from mcp_gateway.apps.relay import sdk_loaded
from mcp_gateway.apps.server_spec import ServerSpec, spec_apply, spec_check, spec_of, spec_parse
from mcp_gateway.models import Server, SignInValue, ToolRule
from recipes.schedules import schedules_calling
from runs.models import AuditEntry
from runs.policy.audit import audit_store
from runs.policy.grants import grant_give, grants_forget
from runs.policy.scheduled import unscheduled_check
from runs.toolkit.registry import CHANGED_TOPIC
from runs.toolkit.tool import Tier, Tool

CALLBACK_PATH = "/admin/oauth/{issuer_hash}/callback"


async def server_list(*, caller: Caller) -> list[ServerApp]:
    """The servers that the caller may use. With `admin`, every tenant's."""
    caller.require(Scope.TOOLS_CALL)
    return [app for app in (await servers_known()).values() if caller.can(Scope.ADMIN) or app.server.serves(caller)]


async def server_get(*, caller: Caller, name: str) -> ServerApp:
    apps = {app.bundle_id: app for app in await server_list(caller=caller)}
    if name not in apps:
        raise NotFound(f"There is no MCP server {name!r}. The servers are: {', '.join(apps) or 'none'}.")
    return apps[name]


async def _server_to_change(caller: Caller, name: str, *, refuse_declared: bool = False) -> ServerApp:
    caller.require(Scope.ADMIN)
    app = await server_get(caller=caller, name=name)
    if refuse_declared and app.server.declared_by:
        raise Conflict(f"{name} comes from HARNESS_MCP_SERVERS. Change it there, and restart Harness.")
    return app


async def _connection_tested(server: Server) -> Server:
    """The server with its tool list, or with its error. Raises for a server that could never work."""
    if server.command and not launch_of(server):
        raise Invalid(f"There is no program {server.command!r} for {server.name}. Install it, or give its full path.")
    server.pk = None  # So that nothing is stored during the test.
    trial = ServerApp(server)
    try:
        if server.enabled:
            await trial.connect()
    except AppError as error:
        if error.code == "is_harness":
            raise Invalid(error.message, code=error.code) from None
    finally:
        await trial.close_and_wait()
    return server


def _audit(caller: Caller, name: str, change: str) -> None:
    audit_store(caller, name, AuditEntry.Decision.ALLOWED, f"{change}, by {creator_name(caller)}")


@transaction()
def _save(caller: Caller, server: Server) -> None:
    lock_name("server", server.name)
    old = Server.objects.select_for_update().filter(name=server.name).first()
    if old:
        server.pk, server.created_at = old.pk, old.created_at
        grants_expire(old, server)
    server.save()
    state = f"tier {server.tier or 'as each tool says'}, switched {'on' if server.enabled else 'off'}"
    _audit(caller, f"harness.server.{'change' if old else 'add'}", f"{server.name}: {state}")
    bus.publish(CHANGED_TOPIC)


async def server_add(*, caller: Caller, spec: ServerSpec, search_path: str = "", replace: bool = False) -> ServerApp:
    """Connect once, and store the tool list. A server that is down is stored too, with its error.

    One that has never worked may be added again without `replace`.
    """
    caller.require(Scope.ADMIN)
    server = spec_apply(spec_check(spec), Server(tenant=name_check(caller.tenant, "tenant"), search_path=search_path))
    if old := (await servers_known()).get(spec.name):
        await _server_to_change(caller, spec.name, refuse_declared=True)
        if old.server.tools_fingerprint and not replace:
            message = f"There is a server named {spec.name} already. Choose another name, or replace it (--replace)."
            raise Conflict(message, code="server_exists")
        server.rules = old.server.rules
    await db(_save, caller, await _connection_tested(server))
    return await server_get(caller=caller, name=spec.name)


async def server_change(*, caller: Caller, name: str, changes: dict[str, Any]) -> ServerApp:
    """Set some of `ServerSpec`'s fields, or `tenant`. `env` and `headers` are merged, and None removes an entry."""
    app = await _server_to_change(caller, name, refuse_declared=True)
    values = msgspec.structs.asdict(spec_of(app.server)) | changes
    for field in ("env", "headers"):
        if isinstance(changes.get(field), dict):
            merged = getattr(app.server, field) | changes[field]
            values[field] = {key: value for key, value in merged.items() if value is not None}
    tenant = name_check(str(values.pop("tenant", app.server.tenant)), "tenant")
    if (spec := spec_check(spec_parse(values | {"tier": values["tier"] or None}))).name != name:
        raise Invalid("A server cannot be renamed. Add it again with the new name, and remove the old one.")
    server = spec_apply(spec, await db(Server.objects.get, name=name))
    server.tenant = tenant
    await db(_save, caller, await _connection_tested(server) if server.connection != app.server.connection else server)
    return await server_get(caller=caller, name=name)


async def server_tool_set(*, caller: Caller, name: str, tool: str, tier: Tier | None, enabled: bool) -> ServerApp:
    """Set one tool's tier (None: the server's tier), and enable or disable it."""
    app = await _server_to_change(caller, name)
    if tool not in app.tools:
        raise NotFound(f"{name} has no tool {tool!r}. Its tools are: {', '.join(app.tools) or 'none'}.")

    @transaction()
    def store() -> None:
        lock_name("server", name)
        old = Server.objects.select_for_update().get(name=name)
        server = copy.copy(old)
        server.rules = old.rules | {tool: ToolRule(tier, enabled)}
        server.save(update_fields=["rules"])
        grants_expire(old, server)
        state = f"tier {tier or 'default'} (was {app.tools[tool].tier}), switched {'on' if enabled else 'off'}"
        _audit(caller, "harness.server.set_tool", f"{name}.{tool}: {state}")
        bus.publish(CHANGED_TOPIC)

    await db(store)
    return await server_get(caller=caller, name=name)


async def server_remove(*, caller: Caller, name: str) -> None:
    """Stop it, and delete its grants and its sign-in."""
    app = await _server_to_change(caller, name, refuse_declared=True)

    @transaction()
    def delete() -> None:
        lock_name("server", name)
        unscheduled_check(caller, name, schedules_calling(name))
        Server.objects.filter(name=name).delete()
        grants_forget(fingerprint=app.server.fingerprint)
        _audit(caller, "harness.server.remove", name)
        bus.publish(CHANGED_TOPIC)

    await db(delete)
    await servers_known()
    await app.close_and_wait()
    may_have_tokens = await db(SignInValue.objects.exists)
    if app.server.url and may_have_tokens:
        await sdk_loaded()
        from mcp_gateway.apps import oauth

        await oauth.forget(app.server)


def server_read_only_tools(app: ServerApp) -> list[Tool]:
    """The tools that declare themselves read-only, and would still need consent."""
    return [tool for tool in app.tools.values() if tool.enabled and tool.read_only and tool.tier is Tier.SENSITIVE]


@transaction()
def server_readers_allow(*, caller: Caller, app: ServerApp, key: str) -> None:
    for tool in server_read_only_tools(app):
        grant_give(caller=caller, key=key, tool=tool.full_name, fingerprint=tool.fingerprint)


async def server_reconnect(*, caller: Caller, name: str) -> ServerApp:
    """Restart it, or reconnect to its URL, and read its tools again. Its status shows any failure."""
    app = await _server_to_change(caller, name)
    with suppress(HarnessError):
        await app.reconnect()
    return app


async def _server_to_sign_in(caller: Caller, name: str) -> ServerApp:
    if not (app := await _server_to_change(caller, name)).server.signs_in:
        raise Invalid(f"{name} needs no sign-in. That is only for a server with a url and no Authorization header.")
    await sdk_loaded()
    return app


async def server_sign_in_start(*, caller: Caller, name: str, session_id: str, base_url: str = "") -> str:
    """The page to send the browser to. It comes back to `CALLBACK_PATH`, where only the same session can finish."""
    app = await _server_to_sign_in(caller, name)
    from mcp_gateway.apps import oauth

    back = (base_url or home.base_url()).rstrip("/") + CALLBACK_PATH
    return await oauth.start(app.server, app.challenge, session_id=session_id, redirect_uri=back)


async def server_sign_in_finish(*, caller: Caller, callback_url: str, session_id: str) -> ServerApp:
    caller.require(Scope.ADMIN)
    await sdk_loaded()
    from mcp_gateway.apps import oauth

    return await server_reconnect(caller=caller, name=await oauth.finish(callback_url, session_id=session_id))


async def server_sign_in_here(*, caller: Caller, name: str) -> ServerApp:
    """The whole sign-in, in this machine's browser. It needs no daemon."""
    app = await _server_to_sign_in(caller, name)
    from mcp_gateway.apps import oauth

    await oauth.in_browser(app.server, app.challenge)
    return await server_reconnect(caller=caller, name=name)
