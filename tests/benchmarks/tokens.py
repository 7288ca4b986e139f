"""What a run sends its model. These are counts, so a busy machine does not change them."""

import json
import random
import subprocess
import sysconfig
from pathlib import Path

from tests.benchmarks.rig import Row, harness
from tests.support.model_server import ModelServer, call, say

STEPS = 100
READ_BYTES = 10_000
CACHED_SHARE = 0.1
TARGETS = {"Bytes sent": 0.5, "Cost, as uncached bytes,": 0.75}
MODELS = {
    "Chat Completions": "gpt-6.2-sol",
    "Responses": "openai-responses/gpt-6.2-sol",
    "Messages": "claude-sonnet-5-6",
}


def first_request(daemon, model, name):
    subprocess.run(["git", "init", "-q", folder := daemon.folder()], check=True)
    script = model.script(say("Done."), prompt="Add a README that says hello.")
    assert daemon.run(script, workspace=folder, model=name)["status"] == "completed"
    return script.requests[0].size


def long_run(daemon, model):
    """The requests of a run that reads the starts of files of Python's own library, one a step."""
    root = Path(sysconfig.get_path("stdlib"))
    library = sorted(path for part in (".", "asyncio", "email", "http") for path in (root / part).glob("*.py"))
    large = {path.name: path for path in library if path.stat().st_size > READ_BYTES}
    sources, folder = random.Random(1).sample(list(large.values()), STEPS), daemon.folder()
    for source in sources:
        (folder / source.name).write_bytes(source.read_bytes()[:READ_BYTES].rpartition(b"\n")[0])
    script = model.script(*(call("read", path=each.name) for each in sources), say("Done."), context_window=1_000_000)
    status = daemon.run(script, workspace=folder, max_cost_usd=1000)
    assert (status["output"], script.summary_requests) == ("Done.", [])
    return [[request.body["tools"], *request.body["messages"]] for request in script.requests]


def unmasked(requests):
    """The same requests, with each message as it was when it was first sent."""
    whole = []
    for parts in requests:
        whole += parts[len(whole) :]
        yield list(whole)


def bytes_and_cost(requests):
    """The cost is in bytes too, of which those that repeat the last request's start count a tenth."""
    sent, cost, previous = 0, 0, []
    for parts in requests:
        sizes = [len(json.dumps(part, ensure_ascii=False, separators=(",", ":")).encode()) for part in parts]
        same = next((index for index, part in enumerate(previous) if part != parts[index]), len(previous))
        sent += sum(sizes)
        cost += CACHED_SHARE * sum(sizes[:same]) + sum(sizes[same:])
        previous = parts
    return sent, cost


async def tokens():
    with ModelServer() as model, harness(model, ANTHROPIC_BASE_URL=model.anthropic_url) as daemon:
        sizes = {wire: first_request(daemon, model, name) for wire, name in MODELS.items()}
        requests = long_run(daemon, model)
    for wire, size in sizes.items():
        yield Row(f"The first request, {wire}", f"{size:,} bytes", "", size / 1000, 8, True, " KB")
    ours, whole = bytes_and_cost(requests), bytes_and_cost(unmasked(requests))
    for (what, target), our, other in zip(TARGETS.items(), ours, whole, strict=True):
        work = f"{what} in {STEPS} steps that each read 10 KB"
        yield Row(work, f"{our / 1e6:.1f} MB", f"Unmasked: {other / 1e6:.1f} MB", our / other, target, True)
