"""The servers of `HARNESS_MCP_SERVERS`, which exist only while a process with that setting runs."""

import functools
import logging
import os

from harness_site import home
from harness_site.config import config
from harness_site.db import bus, lock_name, transaction
from harness_site.errors import HarnessError, Invalid
from harness_site.text import json_decode
from mcp_gateway.apps.server_spec import ServerSpec, spec_apply, spec_check, spec_parse, with_absolute_paths
from mcp_gateway.models import Server
from runs.toolkit.registry import CHANGED_TOPIC

logger = logging.getLogger(__name__)

environment_problems: list[str] = []


def _specs() -> tuple[dict[str, ServerSpec], list[str]]:
    """The servers of `HARNESS_MCP_SERVERS` by name, and what is wrong with the others."""
    specs, problems = {}, []
    try:
        entries = json_decode(config.mcp_servers or "[]")
    except HarnessError as error:
        return {}, [f"HARNESS_MCP_SERVERS: {error.message}"]
    if not isinstance(entries, list):
        return {}, ['HARNESS_MCP_SERVERS must be an array, like [{"name": "files", "command": "my-server"}].']
    for number, entry in enumerate(entries, 1):
        try:
            if (spec := with_absolute_paths(spec_parse(entry))).name in specs:
                raise Invalid(f"An earlier entry is named {spec.name!r} too.")
            specs[spec.name] = spec_check(spec)
        except HarnessError as error:
            problems.append(f"HARNESS_MCP_SERVERS, entry {number}: {error.message}")
    return specs, problems


@functools.cache
def _declare() -> dict[str, ServerSpec]:
    """Give each server of `HARNESS_MCP_SERVERS` a row, which keeps its tool list and the owner's rules."""
    specs, problems = _specs()
    for name, spec in list(specs.items()):
        with transaction():
            lock_name("server", name)
            server = Server.objects.filter(name=name).first() or Server(declared_by=os.getpid())
            if server.declared_by is None:
                problems.append(f"HARNESS_MCP_SERVERS: a server named {specs.pop(name).name!r} was added already.")
            elif not server.pk or _daemon_pid() in (None, os.getpid()):
                server.declared_by, server.error = os.getpid(), ""
                spec_apply(spec, server).save()
                bus.publish(CHANGED_TOPIC)
    for problem in problems:
        logger.warning(problem)
    environment_problems[:] = problems
    return specs


def _daemon_pid() -> int | None:
    return running.pid if (running := home.daemon_running()) else None


def servers_load() -> list[Server]:
    """The servers that were added, and those that this process or the daemon declares."""
    specs, daemon = _declare(), _daemon_pid()
    return [
        spec_apply(specs[server.name], server) if server.declared_by and server.name in specs else server
        for server in Server.objects.all()
        if server.declared_by in (None, daemon) or server.name in specs
    ]
