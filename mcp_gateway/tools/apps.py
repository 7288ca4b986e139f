"""Brings apps' tools to the registry and to name resolution."""

from mcp_gateway.apps import services
from runs.toolkit import names, registry

registry.source(services.app_tools)
names.directory(services.apps_known)
