"""Push a run's branch and open its pull request, with a person's consent."""

import shlex

from harness_site.db import db
from harness_site.errors import Conflict, HarnessError
from runs import gate
from runs.agent.session import RunSession
from runs.models import Run
from runs.notify.notices import notice_add
from runs.policy.approvals import ConsentDenied
from runs.policy.budget import delegated_load
from runs.services.lifecycle import Ending, StopReason
from runs.toolkit.tool import Args, Ask, Call, Tier, define
from runs.workspace.secrets import masked
from runs.workspace.worktrees.checkout import Checkout
from runs.workspace.worktrees.clones import Clone
from runs.workspace.worktrees.messages import pull_request_body, subject_of
from runs.workspace.worktrees.pull_requests import Forge
from runs.workspace.worktrees.remotes import Remote

PUSH_CALL = "push"


class PushArgs(Args):
    repository: str
    remote: str
    branch: str
    commit: str


async def publishing_forecast(session: RunSession) -> None:
    """Say before the work begins what would stop its push. The person can mend that while the run goes on."""
    run = session.run
    users = await Checkout.of(run)
    try:
        remote = await Remote.of(users.users_git, await users.git.current_branch())
        if run.request.deliver == "pull_request":
            await Forge.of(remote)
        if run.caller.unattended and not await remote.is_granted(run.caller):
            raise ConsentDenied(f"Nobody can be asked. To allow it, run: {remote.grant_command(run.caller)}")
    except HarnessError as error:
        await notice_add(run.caller, f"This could not be delivered when the run began. {error.message}")


async def publish(session: RunSession, ending: Ending) -> Ending:
    run = session.run
    try:
        await _publish(session, ending.output)
    except HarnessError as error:
        return Ending(StopReason.ERROR, ending.output, f"{error.message}\nThe work is on the branch {run.branch}.")
    finally:
        run.progress.logged.pop(PUSH_CALL, None)
    return ending


async def _publish(session: RunSession, answer: str) -> None:
    run = session.run
    if not (worker := await db(Run.objects.filter(id=run.winner).first) if run.winner else run):
        raise Conflict("The attempt that won has been deleted, so nothing was pushed.")
    users, state = await Checkout.of(run), Clone.of(worker).state
    # Not the branch's tip, which the user can move while the approval waits.
    commit, remote = state.commit, await Remote.of(users.users_git, state.onto)
    if not await users.git("rev-list", "-1", commit, "--not", *([state.start] if state.is_users_start else [])):
        await notice_add(run.caller, "The run changed nothing, so nothing was pushed.")
        return
    may_have_request = bool(run.pushed_to) or await db(_had_pull_request, run)

    async def push(call: Call, args: PushArgs) -> None:
        session.doing(f"pushing to {remote.name}")
        if (await Remote.of(users.users_git, state.onto)).shown != remote.shown:
            raise Conflict("The remote changed while the approval waited, so nothing was pushed. Continue the run.")
        try:
            await remote.push(users, commit, run.branch)
        except Conflict as error:
            by_hand = shlex.join(["git", "-C", str(users.top), "push", remote.name, run.branch])
            raise Conflict(f"{error.message}\nOnce that is mended: {by_hand}") from None

    async def ask(call: Call, args: PushArgs) -> Ask:
        more = " and open a pull request" * (run.request.deliver == "pull_request")
        unpushed = state.is_users_start and await users.git(
            "rev-list", "-1", state.start, "--not", f"--remotes={remote.name}"
        )
        holds = " It includes work of yours that is not there yet." * bool(unpushed)
        return Ask(f"This would push {run.branch} to {remote.shown}{more}, with your login.{holds}", remote.grant)

    tool = define(
        push, tier=Tier.DANGEROUS, workspace=True, resumable=True, must_ask=ask, fingerprint=remote.fingerprint
    )
    arguments = {"repository": str(users.top), "remote": remote.shown, "branch": run.branch, "commit": commit}
    try:
        await gate.call(Call(run.caller.replace(allowed_tools=None), session, PUSH_CALL), tool, arguments)
    except ConsentDenied as denial:
        raise ConsentDenied(f"The branch was not pushed. {denial.message}") from None
    if run.pushed_to != (pushed_to := f"{remote.name}/{run.branch}"):
        run.pushed_to = pushed_to
        session.journal.changed("pushed_to")
        session.journal.emit("branch.pushed", pushed_to=run.pushed_to)
        await session.journal.commit()
    if run.request.deliver == "pull_request" and not run.pull_request_url:
        forge = await Forge.of(remote)
        session.doing("opening the pull request")
        found = await forge.find(run.branch) if may_have_request else ""
        run.pull_request_url = found or await _pull_request_open(run, forge, users, state.onto, answer)
        session.journal.changed("pull_request_url")
        session.journal.emit("pull_request.opened", url=run.pull_request_url)
        await session.journal.commit()


def _had_pull_request(run: Run) -> bool:
    return Run.objects.filter(conversation_id=run.conversation_id, branch=run.branch).exclude(pushed_to="").exists()


async def _pull_request_open(run: Run, forge: Forge, users: Checkout, onto: str, answer: str) -> str:
    await db(delegated_load, run)
    cost = "unknown" if run.cost_usd is None else f"${run.cost_usd:.{2 if run.cost_usd >= 0.1 else 4}f}"
    task, answer = await masked(run.caller, run.prompt), await masked(run.caller, answer)
    body = pull_request_body(task=task, answer=answer, check=run.checked, cost=cost, run_id=run.id)
    is_on_remote = onto and await users.git.commit_of(f"refs/remotes/{forge.remote.name}/{onto}")
    return await forge.open(run.branch, onto=onto if is_on_remote else "", title=subject_of(task), body=body)
