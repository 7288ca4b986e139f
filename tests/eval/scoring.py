"""Gives the tasks to the agents, and prints what they solved and spent."""

import asyncio
import tempfile
from contextlib import ExitStack, contextmanager
from pathlib import Path

import msgspec

from conversations.prices import pricing_get
from conversations.providers import model_resolve
from conversations.providers.endpoints import FAKE
from tests.eval import judge
from tests.eval.agents import AGENTS
from tests.eval.meter import SPENT, Meter, serving

_ROW = "{:<30} {:<8} {:>7} {:>6} {:>10} {:>10} {:>8} {:>9}  {}"
HEADER = _ROW.format("task", "agent", "solved", "steps", "input", "cached", "output", "USD", "ended")


class Result(msgspec.Struct):
    task: str
    agent: str
    solved: bool
    steps: int
    input_tokens: int
    cached_tokens: int
    output_tokens: int
    cost_usd: float | None
    ended: str
    changed_files: list[str]


@contextmanager
def agents_started(root, options):
    """Gives `attempt(agent, task, logs)`, which returns a `Result`."""
    model = model_resolve(options.model)
    if model.endpoint is FAKE:
        raise SystemExit("mini-swe-agent cannot use the fake model. To try this with no key, pass --prove.")
    pricing = asyncio.run(pricing_get(model))

    def attempt(agent, task, logs):
        (log := logs / agent / f"{task.name}.json").parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=root / "workspace") as name:
            task.write_workspace(folder := Path(name))
            ended = workers[agent](task, folder, log)
            before, after = task.files, judge.read_tree(folder)
        steps = meter.take()
        costs = [pricing.cost(usage) for usage in steps]
        return Result(
            task=task.name,
            agent=agent,
            solved=judge.is_solved(task, after),
            steps=len(steps),
            input_tokens=sum(usage.prompt_tokens for usage in steps if usage),
            cached_tokens=sum(usage.cache_read_tokens for usage in steps if usage),
            output_tokens=sum(usage.completion_tokens for usage in steps if usage),
            cost_usd=_total(costs),
            ended=SPENT if SPENT in ended else ended,
            changed_files=[path for path in sorted(before) if before[path] != after.get(path)],
        )

    (root / "workspace").mkdir(exist_ok=True)
    with ExitStack() as stack:
        limits = {"max_steps": options.max_steps, "max_cost_usd": options.max_cost_usd}
        meter = stack.enter_context(serving(Meter(model.endpoint, pricing, **limits)))
        workers = {name: stack.enter_context(AGENTS[name](root, model, meter, options)) for name in options.agents}
        yield attempt


def _total(costs):
    return None if None in costs else sum(costs)


def row(label, results):
    """One result, or the sum of one agent's."""
    counts = ("steps", "input_tokens", "cached_tokens", "output_tokens")
    cost = _total([each.cost_usd for each in results])
    return _ROW.format(
        label,
        results[0].agent,
        f"{sum(each.solved for each in results)}/{len(results)}",
        *(f"{sum(getattr(each, name) for each in results):,}" for name in counts),
        "unknown" if cost is None else f"{cost:.4f}",
        ascii(results[0].ended[:200])[1:-1] if label == results[0].task else "",
    )


def score(attempt, tasks, agents, logs):
    """A task's row is printed and stored as soon as it is known."""
    results = []
    print(HEADER)
    for task in tasks:
        for agent in agents:
            results.append(result := attempt(agent, task, logs))
            print(row(task.name, [result]), flush=True)
            (logs / "results.json").write_bytes(msgspec.json.format(msgspec.json.encode(results)))
            if not result.steps:
                raise SystemExit(f"The model never answered {agent}: {result.ended}")
    for agent in agents:
        print(row("all", [each for each in results if each.agent == agent]))
    return results
