"""The canary: the app that is built in, always running, and has every capability."""

from mcp_gateway.capabilities import CANARY, capability_tools
from runs import registry

for _tool in capability_tools(CANARY):
    registry.add(_tool)
