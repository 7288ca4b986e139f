from mcp_gateway.models.server import ListedTool, Server, SignInValue, ToolRule
from mcp_gateway.models.vault import VaultEntry

__all__ = ["ListedTool", "Server", "SignInValue", "ToolRule", "VaultEntry"]
