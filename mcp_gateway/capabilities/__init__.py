"""The capabilities that Harness implements for any app: the canary has them all, and a manifest picks some."""

from collections.abc import Iterable
from dataclasses import replace

from mcp_gateway.capabilities import desktop, files, outbound, sql, vault, vectors  # noqa: F401 (They fill `KNOWN`.)
from mcp_gateway.capabilities.base import KNOWN, bound
from runs.toolkit.tool import Tier, Tool

__all__ = ["KNOWN", "SECRET_READERS", "TIERS", "capability_tools"]

# Our `mcp.call` passes its target through the gate. We cannot check what another process does under that name.
TIERS: dict[str, Tier] = {name: tool.tier for name, tool in KNOWN.items()} | {"mcp.call": Tier.DANGEROUS}
"""The lowest tier that a port-file may give each known capability."""
SECRET_READERS = frozenset(name for name, tool in KNOWN.items() if tool.returns_secret)
"""A tool of one of these names returns a secret, whichever app serves it."""


def capability_tools(bundle_id: str, names: Iterable[str] = KNOWN) -> list[Tool]:
    """The capabilities, working on that app's own vault, database, vectors and folder."""
    tools = {name: replace(KNOWN[name], app=bundle_id) for name in names}
    # `mcp.call` has no data, and its failures are its target's.
    return [
        tool if name == "mcp.call" else replace(tool, handler=bound(tool.handler, bundle_id))
        for name, tool in tools.items()
    ]
