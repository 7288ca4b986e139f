from mcp_gateway.models.vault import VaultEntry

__all__ = ["VaultEntry"]
