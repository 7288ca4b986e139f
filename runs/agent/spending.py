"""Charge a run for its model's replies, and tell the user where the figure is an estimate."""

from functools import partial

from conversations.messages import Turn, Usage
from conversations.prices import HIGH_PRICE, price_command
from conversations.providers import OnEstimate, OnLost
from runs.agent.session import RunSession
from runs.models import Run
from runs.notify.notices import notice_add
from runs.policy import budget


def charge(session: RunSession, turn: Turn) -> None:
    run = session.run
    _add(session, spend := budget.spend_of(turn, session.pricing))
    session.journal.emit(
        "usage.delta",
        usage=turn.usage,
        turn_cost_usd=spend.usd if spend.status == Run.CostStatus.AVAILABLE else None,
        cumulative_cost_usd=run.cost_usd,
        cost_status=run.cost_status,
    )


def _add(session: RunSession, spend: budget.Spend) -> None:
    run, journal, status_before = session.run, session.journal, session.run.cost_status
    run.progress.open_reply = None
    budget.spend_add(run, spend)
    journal.changed("progress", *budget.SPEND_FIELDS)
    if run.cost_status != status_before:  # Otherwise this would overwrite a subagent's update.
        journal.changed("cost_status")
    journal.write(partial(budget.spend_store, spend, model=run.model, ancestors=run.caller.lineage[:-1]))


def callbacks(session: RunSession) -> tuple[OnLost, OnEstimate]:
    """For each request that the run makes to its model."""
    return partial(_lost_reply_charge, session), partial(_open_reply_note, session)


def _open_reply_note(session: RunSession, estimate: Usage | None) -> None:
    """Store the estimate, so that the reply is counted even if this process dies."""
    pricing = session.pricing
    status = Run.CostStatus.AVAILABLE if pricing.known else Run.CostStatus.UNPRICED_MODEL
    session.run.progress.open_reply = (pricing.counted(estimate), str(status)) if estimate else None
    session.journal.changed("progress")


async def open_reply_charge(session: RunSession) -> None:
    """Charge for a reply that a cancel or a crash interrupted. The provider bills it, but reports no usage."""
    if not (reply := session.run.progress.open_reply):
        return
    usd, status = reply
    _add(session, budget.Spend(Usage(), usd, Run.CostStatus(status)))
    if usd:
        text = "A reply from the model was interrupted and may be billed. The cost includes an estimate for it."
        await notice_add(session.run.caller, text)


async def _lost_reply_charge(session: RunSession, turn: Turn) -> None:
    """The caps are checked before the model is asked again."""
    charge(session, turn)
    if not turn.usage and not session.pricing.is_local:
        text = "A reply from the model ended early and may be billed. An estimate for it counts toward the caps."
        await notice_add(session.run.caller, text)
    await session.commit_step()
    if session.cap_reached:
        raise budget.CapReached(session.cap_reached)


def unpriced_notice(session: RunSession, turn: Turn) -> str:
    if session.pricing.is_local or session.pricing.known or session.pricing.cost(turn.usage) is not None:
        return ""
    return (
        f"{session.model.name} has no known price, so it counts toward the caps at ${HIGH_PRICE.input_usd:g} for a "
        f"million tokens in and ${HIGH_PRICE.output_usd:g} out. Set its real price: {price_command(session.model)}"
    )
