"""Charge a run for its model's replies, and tell its person where the figure is an estimate."""

from functools import partial

from conversations.messages import Turn
from conversations.prices import HIGH_PRICE, price_command
from runs.agent.session import RunSession
from runs.models import Run
from runs.notify.notices import notice_add
from runs.policy import budget


def charge(session: RunSession, turn: Turn) -> None:
    run, journal, status_before = session.run, session.journal, session.run.cost_status
    spend = budget.spend_of(turn, session.pricing)
    budget.spend_add(run, spend)
    journal.changed(*budget.SPEND_FIELDS)
    if run.cost_status != status_before:  # Or it would overwrite what a subagent has stored there.
        journal.changed("cost_status")
    journal.write(partial(budget.spend_store, spend, model=run.model, ancestors=run.caller.lineage[:-1]))
    journal.emit(
        "usage.delta",
        usage=turn.usage,
        turn_cost_usd=session.pricing.cost(turn.usage),
        cumulative_cost_usd=run.cost_usd,
        cost_status=run.cost_status,
    )


async def lost_reply_charge(session: RunSession, turn: Turn) -> None:
    """An `OnLost`. The caps are looked at before the model is asked again."""
    charge(session, turn)
    if not turn.usage and not session.pricing.is_local:
        text = "A reply of the model's broke off and may be charged for. It counts toward the caps at an estimate."
        await notice_add(session.run.caller, text)
    await session.commit_step()
    if session.cap_reached:
        raise budget.CapReached(session.cap_reached)


def unpriced_notice(session: RunSession, turn: Turn) -> str:
    if session.pricing.is_local or budget.spend_of(turn, session.pricing).status != Run.CostStatus.UNPRICED_MODEL:
        return ""
    return (
        f"{session.model.name} has no known price, so it counts toward the caps at ${HIGH_PRICE.input_usd:g} for a "
        f"million tokens in and ${HIGH_PRICE.output_usd:g} out. Set its real price: {price_command(session.model)}"
    )
