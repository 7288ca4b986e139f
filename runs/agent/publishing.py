"""Push a run's branch and open its pull request, with a person's consent."""

from harness_site import home
from harness_site.db import db
from harness_site.errors import Conflict, HarnessError
from harness_site.text import short_id
from runs import gate
from runs.agent.session import RunSession
from runs.notify.notices import notice_add
from runs.policy.approvals import ConsentDenied, PersonDenied
from runs.services.lifecycle import Ending, StopReason
from runs.services.publishing import MOVED, Push, PushArgs
from runs.services.review import UNCHECKED
from runs.toolkit.tool import Ask, Call, Tier, define
from runs.workspace.worktrees.checkout import Checkout
from runs.workspace.worktrees.pull_requests import Forge
from runs.workspace.worktrees.remotes import Remote

PUSH_CALL = "push"
FORECAST = "The push will fail unless this is fixed."


async def publishing_forecast(session: RunSession) -> None:
    """Warn at the start if the run's push would fail. The user can fix the problem while the run works."""
    run = session.run
    users = await Checkout.of(run)
    try:
        remote = await Remote.of(users.users_git, await users.git.current_branch())
        if run.request.deliver == "pull_request":
            await Forge.of(remote)
        if run.caller.unattended and not await remote.is_granted(run.caller):
            raise ConsentDenied(f"Nobody can be asked. To allow it, run: {remote.grant_command(run.caller)}")
    except HarnessError as error:
        await notice_add(run.caller, f"{FORECAST} {error.message}")


async def publish(session: RunSession, ending: Ending) -> Ending:
    run = session.run
    try:
        await _publish(session, ending.output)
    except HarnessError as error:
        await db(run.notices.filter(text=f"{FORECAST} {error.message}").delete)  # The error repeats it.
        return Ending(StopReason.ERROR, ending.output, f"{error.message}\nThe work is on the branch {run.branch}.")
    finally:
        session.call_forget(PUSH_CALL)
    await db(run.notices.filter(text__startswith=FORECAST).delete)  # It has been fixed.
    return ending


async def _publish(session: RunSession, answer: str) -> None:
    run = session.run
    planned, with_pull_request = await Push.of(run), run.request.deliver == "pull_request"
    if planned.is_changed_since_check:
        raise Conflict(f"{UNCHECKED} Check it again, and push it.")
    if not await planned.has_work():
        await notice_add(run.caller, "The run changed nothing, so nothing was pushed.")
        return
    remote, may_exist = planned.remote, await planned.may_have_pull_request()

    async def push(call: Call, args: PushArgs) -> None:
        session.doing(f"pushing to {remote.name}")
        await planned.send()
        if await planned.is_branch_moved():
            await notice_add(run.caller, f"{MOVED} To push your change too, run: {planned.by_hand}")

    async def ask(call: Call, args: PushArgs) -> Ask:
        grant = "" if planned.has_users_work else remote.grant
        return Ask(planned.description(with_pull_request=with_pull_request), grant)

    tool = define(
        push, tier=Tier.DANGEROUS, workspace=True, resumable=True, must_ask=ask, fingerprint=remote.fingerprint
    )
    try:
        call = Call(run.caller.replace(allowed_tools=None), session, PUSH_CALL)
        await gate.call(call, tool, planned.arguments)
    except PersonDenied:  # Not a failure of the run.
        await notice_add(run.caller, f"The push was denied, so the work is only on the branch {run.branch}.")
        return
    except ConsentDenied as denial:
        by_hand = f" To push it anyway, run: {home.command('push', short_id(run.id))}" * planned.has_users_work
        raise ConsentDenied(f"The branch was not pushed. {denial.message}{by_hand}") from None
    if run.pushed_to != planned.destination:
        run.pushed_to = planned.destination
        session.journal.changed("pushed_to")
        session.journal.emit("branch.pushed", pushed_to=run.pushed_to)
        await session.journal.commit()
    if with_pull_request and not run.pull_request_url:
        session.doing("opening the pull request")
        run.pull_request_url = await planned.pull_request_open(answer, may_exist=may_exist)
        session.journal.changed("pull_request_url")
        session.journal.emit("pull_request.opened", url=run.pull_request_url)
        await session.journal.commit()
