"""The capabilities that Harness implements for any app: the canary has them all, and a manifest picks some."""

from dataclasses import replace
from functools import partial

from mcp_gateway.capabilities import desktop, files, reach, sql, vault, vectors  # noqa: F401 (They fill `KNOWN`.)
from mcp_gateway.capabilities.base import KNOWN
from runs.tool import Tier, Tool

__all__ = ["CANARY", "KNOWN", "TEXT_IS_JSON", "TIERS", "capability_tools"]

CANARY = "io.webharness.canary"
TEXT_IS_JSON = "io.webharness/textIsJson"
"""In a result's `_meta`. Until 2026-07-28 only an object can be structured content, and many values here are lists."""

# Our `mcp.call` takes its target through the gate. What another process does under that name cannot be seen.
TIERS: dict[str, Tier] = {name: tool.tier for name, tool in KNOWN.items()} | {"mcp.call": Tier.DANGEROUS}
"""The lowest tier that a port-file may give each known capability."""


def capability_tools(bundle_id: str) -> list[Tool]:
    """Every capability, working on that app's own vault, database, vectors and folder."""
    return [replace(tool, app=bundle_id, handler=partial(tool.handler, app=bundle_id)) for tool in KNOWN.values()]  # type: ignore[call-arg]
