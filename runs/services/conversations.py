"""Compact a conversation, and report how much of the model's context window it fills."""

import asyncio
import logging
from functools import partial

from conversations.compaction import compact
from conversations.history import history_load
from conversations.models import Conversation
from conversations.prices import pricing_get
from conversations.providers import model_resolve
from conversations.services import conversation_get
from conversations.tokens import tokens_used
from harness_site.auth.caller import Caller, Scope
from harness_site.config import config
from harness_site.db import db, db_batch, transaction
from harness_site.errors import Conflict, HarnessError, internal_error
from harness_site.serving.admission import Limit
from runs import shapes
from runs.models import Run
from runs.policy import budget
from runs.services.runs import run_get, run_get_to_direct, size_check, steer_post
from runs.services.settings import conversation_settings
from runs.worker.supervisor import spawn

logger = logging.getLogger(__name__)

_compacting: dict[tuple[Caller, str], asyncio.Future[shapes.Compacted | HarnessError]] = {}
_compactions = Limit(config.max_waiting_requests, "compactions are in progress (HARNESS_MAX_WAITING_REQUESTS)")


def _compaction_check(caller: Caller, conversation_id: str) -> tuple[Conversation, str]:
    """The conversation, and the model that compacts it."""
    caller.require(Scope.RUNS_WRITE)
    conversation = conversation_get(caller=caller, conversation_id=conversation_id)
    if run := conversation.runs.order_by("id").last():
        run_get_to_direct(caller=caller, run_id=run.id)
    kept = conversation_settings(tenant=caller.tenant, conversation_id=conversation.id)
    return conversation, (kept and kept.model) or ""


async def conversation_compact(
    *, caller: Caller, conversation_id: str, keep_from_step: int | None = None, summary: str = ""
) -> shapes.Compacted:
    """Summarise the older messages for the model. An active run loads the summary before its next step."""
    size_check(summary, "summary")
    conversation, model_name = await db(_compaction_check, caller, conversation_id)
    model = model_resolve(model_name)
    if not summary.strip() and (cap := await db(budget.limit_reached, caller.lineage)):
        raise Conflict(f"{cap} Give a summary of your own, or try later.", code="cost_limit")
    before, pricing = await db_batch(history_load, conversation.id), await pricing_get(model)
    on_lost = partial(budget.lost_reply_charge, model, caller.lineage)
    turn = await compact(conversation.id, model, keep_from_step=keep_from_step, summary=summary, on_lost=on_lost)

    if turn:
        if turn.model:
            spend = budget.spend_of(turn, pricing)
            await db(transaction()(budget.spend_store), spend, model=model.name, ancestors=caller.lineage)
        await db(_active_run_tell, conversation.id)
    after = await db_batch(history_load, conversation.id)
    return shapes.Compacted(conversation.name, bool(turn), len(before), len(after), turn.cost_usd if turn else 0)


@transaction()
def _active_run_tell(conversation_id: str) -> None:
    """An empty steer makes the run load its history again."""
    if active := Run.objects.filter(conversation_id=conversation_id, due_at__isnull=False).first():
        steer_post(active, "")


async def conversation_compact_within(
    *, caller: Caller, conversation_id: str, seconds: float | None
) -> shapes.Compacted:
    """Compact with a time limit. The summary is billed anyway, so it continues, and a second call waits for it."""

    async def work(outcome: asyncio.Future[shapes.Compacted | HarnessError]) -> None:
        try:
            with _compactions.held_by(caller.key):
                outcome.set_result(await conversation_compact(caller=caller, conversation_id=conversation_id))
        except HarnessError as error:
            logger.info("A conversation was not compacted: %s", error.message)
            outcome.set_result(error)
        finally:
            del _compacting[request]
            if not outcome.done():
                outcome.set_result(internal_error())

    request = caller.untraced(), conversation_id
    if not (outcome := _compacting.get(request)):
        outcome = _compacting[request] = asyncio.get_running_loop().create_future()
        spawn(work(outcome), "a compaction")
    await asyncio.wait([outcome], timeout=seconds)
    if not outcome.done():
        note = "The model is still writing the summary. It takes effect by itself, so there is no need to call again."
        return shapes.Compacted(conversation_id, False, None, None, None, timed_out=True, next=note)
    if isinstance(result := outcome.result(), HarnessError):
        raise result
    return result


async def run_context(*, caller: Caller, run_id: str) -> shapes.Context:
    """How full the model's window is, for the run's conversation as it stands."""
    run = await db(run_get, caller=caller, run_id=run_id)
    turns = await db(history_load, run.conversation_id)
    window = (await pricing_get(model_resolve(run.model))).context_window
    used = tokens_used(turns)
    is_compacted = bool(turns) and turns[0].role == "summary"
    return shapes.Context(len(turns), used, window, round(100 * used / window, 1), is_compacted)
