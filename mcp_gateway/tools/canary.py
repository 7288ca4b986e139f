"""The canary: the app that is built in, always running, and has every capability."""

from mcp_gateway.apps.app import CANARY_APP
from mcp_gateway.capabilities import capability_tools
from runs.toolkit import registry

for _tool in capability_tools(CANARY_APP):
    registry.add(_tool)
