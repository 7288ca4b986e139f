"""Adds apps' tools to the registry and to name resolution."""

from mcp_gateway.apps import services
from runs.toolkit import registry

registry.source_add(registry.Source(tools=services.app_tools, apps=services.apps_known))
