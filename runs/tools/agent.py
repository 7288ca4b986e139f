"""The tools with which an agent manages itself: questions, its plan, its context, and subagents."""

from functools import partial
from typing import Annotated

from msgspec import Meta

from conversations.tokens import tokens_used
from harness_site.auth.caller import Scope
from harness_site.db import db
from harness_site.errors import Invalid
from runs import shapes
from runs.agent.asking import question_ask
from runs.agent.session import RunSession
from runs.models import Run
from runs.models.run import Progress
from runs.services.questions import TOOL_NAME
from runs.services.runs import run_get, run_start
from runs.services.status import run_wait
from runs.toolkit import registry
from runs.toolkit.tool import Args, Call, Result, Tier

MARKS = {"pending": "[ ]", "in_progress": "[~]", "completed": "[x]"}


class AskArgs(Args):
    questions: Annotated[list[shapes.Question], Meta(min_length=1, max_length=4)]


class TodosArgs(Args):
    todos: Annotated[list[shapes.Todo], Meta(max_length=100)] | None = None


class GiveUpArgs(Args):
    reason: Annotated[str, Meta(min_length=1, max_length=5000)]


class NoArgs(Args):
    pass


class SpawnArgs(Args):
    prompt: Annotated[str, Meta(description="The whole task. The subagent sees nothing else.")]
    model: shapes.Id | None = None
    allowed_tools: list[str] | None = None
    max_steps: Annotated[int, Meta(gt=0, le=100_000)] | None = None
    max_cost_usd: Annotated[float, Meta(gt=0)] | None = None


def _run_of(call: Call, otherwise: str) -> RunSession:
    if not isinstance(call.session, RunSession):
        raise Invalid(f"This tool works only inside a Harness run. {otherwise}", code="needs_a_run")
    return call.session


@registry.tool(name=TOOL_NAME, tier=Tier.SAFE, tags=("agent",), read_only=True, workspace=True)
async def ask_user_question(call: Call, args: AskArgs) -> str:
    """Ask the user and wait, perhaps for hours. Only for a choice that is theirs, where a wrong guess is costly."""
    session = _run_of(call, "You are already talking to the user: ask them yourself.")
    if call.caller.unattended or session.run.parent_id:
        return "Nobody can answer in this run. Make the most sensible choice, and say in your answer what you assumed."
    if shapes.size(args.questions) > 5000:
        raise Invalid("The questions and their options may have at most 5,000 bytes. Shorten them.")
    if not (answers := await question_ask(session, call.id, args.questions)):
        return "The question is unanswered. Continue with the safest choice and say so, or stop and say what you need."
    return "\n\n".join(f"{asked.question}\nAnswer: {answers.get(asked.question, '(none)')}" for asked in args.questions)


@registry.tool(tier=Tier.SAFE, tags=("agent",), read_only=True, workspace=True)
async def todos(call: Call, args: TodosArgs) -> str:
    """Keep your plan for a long task, which the user sees. Send the whole list, or none to read it."""
    session = call.session
    progress = session.run.progress if isinstance(session, RunSession) else session.state(Progress)
    if args.todos is not None:
        progress.todos = args.todos
    return "\n".join(f"{MARKS[todo.status]} {todo.text}" for todo in progress.todos) or "The list is empty."


@registry.tool(tier=Tier.SAFE, tags=("agent",), read_only=True, workspace=True)
async def give_up(call: Call, args: GiveUpArgs) -> str:
    """End the run as failed, when the task cannot be done. Say what blocks it."""
    _run_of(call, "Tell the user yourself.").run.progress.gave_up = args.reason
    return "The run ends here, and the user is told why."


@registry.tool(tier=Tier.SAFE, tags=("agent", "context"), read_only=True, deferred=True, workspace=True)
async def context_status(call: Call, args: NoArgs) -> str:
    """See how full your context window is, and how many steps and dollars of the budget you have used."""
    session = _run_of(call, "Here the context is your host's, and Harness cannot see it.")
    run, window = session.run, session.pricing.context_window
    used = tokens_used(session.history)
    cost = "The cost is unknown" if run.cost_usd is None else f"${run.cost_usd:.4f} of ${run.max_cost_usd:g} spent"
    return (
        f"{len(session.history)} messages take about {used:,} of {window:,} tokens ({used / window:.0%}). "
        f"Step {run.steps} of {run.max_steps}. {cost}."
    )


@registry.tool(tier=Tier.SAFE, tags=("agent", "context"), read_only=True, deferred=True, workspace=True)
async def compact_history(call: Call, args: NoArgs) -> str:
    """Replace your older messages with a summary, to free context before a new stage of work."""
    _run_of(call, "Here the history is your host's, and only it can compact it.").wants_compaction = True
    return "The history will be compacted before your next turn."


@registry.tool(tier=Tier.CAUTION, tags=("agent", "runs"), scope=Scope.RUNS_WRITE, resumable=True, deferred=True)
async def spawn_agent(call: Call, args: SpawnArgs) -> Result:
    """Delegate a self-contained task to a subagent with a fresh context, and wait for its answer. It shares your
    workspace and budget, and has at most your permissions. Several calls in one turn run in parallel."""
    parent = call.session.run if isinstance(call.session, RunSession) else None
    request = shapes.RunRequest(
        prompt=args.prompt,
        model=args.model or (parent.model if parent else None),
        allowed_tools=args.allowed_tools,
        max_steps=min(args.max_steps or parent.max_steps, parent.max_steps) if parent else args.max_steps,
        max_cost_usd=args.max_cost_usd,
        # After a crash, the repeated call finds the child that it started.
        idempotency_key=f"{call.session.id}:{call.id}",
    )
    start = partial(run_start, parent_id=parent.id if parent else None, job_id=call.session.job_id)
    child = await call.session.write(lambda: start(caller=call.caller, request=request))
    async with call.session.awaiting_work():
        status = await run_wait(caller=call.caller, run_id=child.id, seconds=call.max_wait_seconds, until=Run.ENDED)
    if status.timed_out:
        return Result(f"The subagent, {child.id}, is still working. Its result will be at {child.admin_url}")
    child = await db(run_get, caller=call.caller, run_id=child.id)
    if child.stop_reason == Run.StopReason.FINISHED:
        return Result(f"{child.output}\n\n[Subagent {child.id} finished in {child.steps} steps.]")
    return Result(
        f"Subagent {child.id} did not finish ({child.stop_reason}). {child.error or child.output}", failed=True
    )
