import asyncio

from runs.toolkit import registry
from runs.toolkit.tool import Args, Call, Tier
from runs.workspace import paths


class SortArgs(Args):
    path: str


@registry.tool(tier=Tier.SENSITIVE, workspace=True, writes=lambda args: [args.path])
async def sort_lines(call: Call, args: SortArgs) -> str:
    """Sort the lines of a file."""
    file = paths.Root.of(call.caller).resolve(args.path, write=True)
    lines = (await asyncio.to_thread(paths.read_bytes, file, max_bytes=1_000_000)).splitlines()
    await asyncio.to_thread(paths.write_bytes, file, b"".join(line + b"\n" for line in sorted(lines)))
    return f"Sorted {len(lines)} lines."
