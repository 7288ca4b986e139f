"""Push a run's branch and open its pull request: as the run ends, for `deliver`, or later, when a person asks."""

import asyncio
import shlex
from dataclasses import dataclass
from typing import Self

from harness_site.auth.caller import Caller, Scope
from harness_site.db import db
from harness_site.errors import Conflict, Forbidden
from harness_site.ui.markup import usd
from runs.models import AuditEntry, Run
from runs.policy.audit import audit_add
from runs.policy.budget import delegated_load
from runs.services.review import (
    UNCHECKED,
    delivery_record,
    earlier_work,
    is_changed_since_check,
    latest_check,
    run_get_to_review,
)
from runs.signals import tool_call_starting
from runs.toolkit.tool import Args, Call, Session, Tier, Tool, define
from runs.workspace.secrets import masked
from runs.workspace.worktrees.checkout import Checkout
from runs.workspace.worktrees.clones import Clone, author_of, task_of
from runs.workspace.worktrees.messages import UNCOMMITTED_TRAILER, pull_request_body, subject_of
from runs.workspace.worktrees.pull_requests import Forge
from runs.workspace.worktrees.remotes import Remote
from runs.workspace.worktrees.state import State

USERS_WORK = "It includes work from your checkout that is on no remote yet."
MOVED = "The branch has been changed in your repository, and Harness pushes only the run's own commit."


def push_refusal(run: Run, stop_reason: str) -> str:
    """Why a run that ends for that reason may not be pushed. Empty if it may."""
    if stop_reason != Run.StopReason.FINISHED:
        return "Only a run that finished can be pushed. Continue this one."
    if run.check_command and not (run.checked and run.checked.passed):
        return "Only a run that passed its check can be pushed. Check it again, or continue it."
    return ""


class PushArgs(Args):
    repository: str
    remote: str
    branch: str
    commit: str


@dataclass(frozen=True)
class Push:
    """The run's own commit, to its own branch. Not the branch's tip, which the user can move."""

    run: Run
    users: Checkout
    state: State
    remote: Remote
    is_changed_since_check: bool
    has_users_work: bool
    """It would publish work from the user's checkout that is on no remote. A grant does not cover that."""

    @classmethod
    async def of(cls, run: Run) -> Self:
        users, state = await Checkout.of(run), Clone.of(await db(author_of, run)).state
        if not (run.branch and state.commit):
            raise Conflict(f"Run {run.id} has no worktree of its own, or it has been deleted. Push its work with git.")
        remote = await Remote.of(users.users_git, state.onto)
        is_changed = await db(is_changed_since_check, run)
        return cls(run, users, state, remote, is_changed, await _has_users_work(users, state))

    @property
    def version(self) -> str:
        """Changes with what would be pushed, or where."""
        return f"{self.state.commit}:{self.remote.fingerprint}"

    @property
    def destination(self) -> str:
        return f"{self.remote.name}/{self.run.branch}"

    @property
    def arguments(self) -> dict[str, str]:
        """As `PushArgs`, for an approval and for plugins."""
        where = {"repository": str(self.users.top), "remote": self.remote.shown, "branch": self.run.branch}
        return {**where, "commit": self.state.commit}

    @property
    def by_hand(self) -> str:
        return shlex.join(["git", "-C", str(self.users.top), "push", self.remote.name, self.run.branch])

    async def has_work(self) -> bool:
        start = [self.state.start] if self.state.is_users_start else []
        return bool(await self.users.git("rev-list", "-1", self.state.commit, "--not", *start))

    async def is_branch_moved(self) -> bool:
        return await self.users.git.commit_of(f"refs/heads/{self.run.branch}") not in ("", self.state.commit)

    def description(self, *, with_pull_request: bool) -> str:
        """For the person who consents."""
        more = " and open a pull request" * with_pull_request
        holds = f" {USERS_WORK}" * self.has_users_work + f" {UNCHECKED}" * self.is_changed_since_check
        return f"This would push {self.run.branch} to {self.remote.shown}{more}, with your login.{holds}"

    async def send(self) -> None:
        if (await Remote.of(self.users.users_git, self.state.onto)).shown != self.remote.shown:
            raise Conflict("The remote changed while the approval waited, so nothing was pushed. Continue the run.")
        try:
            await self.remote.push(self.users, self.state.commit, self.run.branch)
        except Conflict as error:
            raise Conflict(f"{error.message}\nOnce that is fixed: {self.by_hand}") from None

    async def may_have_pull_request(self) -> bool:
        """Call it before `send`."""
        same = Run.objects.filter(conversation_id=self.run.conversation_id, branch=self.run.branch)
        return await db(same.exclude(pushed_to="").exists)

    async def pull_request_open(self, answer: str, *, may_exist: bool) -> str:
        """Returns the pull request's URL."""
        run, onto, forge = self.run, self.state.onto, await Forge.of(self.remote)
        if may_exist and (found := await forge.find(run.branch)):
            return found
        await db(delegated_load, run)
        earlier = await db(earlier_work, run)
        costs = [each.cost_usd for each in (*earlier, run)]
        cost = "unknown" if None in costs else usd(sum(filter(None, costs)))
        task = await masked(run.caller, await db(task_of, [*earlier, run][0]))
        answer = await masked(run.caller, "\n\n".join(filter(None, [*(each.output for each in earlier), answer])))
        check = None if self.is_changed_since_check else run.checked
        body = pull_request_body(task=task, answer=answer, check=check, cost=cost, run_id=run.id)
        is_on_remote = onto and await self.users.git.commit_of(f"refs/remotes/{self.remote.name}/{onto}")
        return await forge.open(run.branch, onto=onto if is_on_remote else "", title=subject_of(task), body=body)


async def _has_users_work(users: Checkout, state: State) -> bool:
    """The branch may start from such work, or the agent may have merged it in since."""
    unpushed = ("rev-list", "--count", state.commit, "--not", "--remotes")
    committed = (*[state.start] * state.is_users_start, "--exclude=harness[/-]*", "--branches")
    uncommitted = ("--invert-grep", f"--grep=^{UNCOMMITTED_TRAILER}$")
    return await users.git(*unpushed) != await users.git(*unpushed, *committed, *uncommitted)


def _pushable(caller: Caller, run_id: str) -> Run:
    caller.require(Scope.APPROVE)  # The push uses the owner's login.
    run = run_get_to_review(caller=caller, run_id=run_id)
    if refusal := push_refusal(run, run.stop_reason):
        raise Conflict(refusal)
    if run.verdict == Run.Verdict.DISCARDED:
        raise Conflict("This run's work has been discarded.")
    latest_check(author_of(run))
    return run


async def push_prepare(*, caller: Caller, run_id: str) -> Push:
    """The push that `run_push` would make for an ended run. Raises if it would refuse."""
    push = await Push.of(await db(_pushable, caller, run_id))
    if not await push.has_work():
        raise Conflict("The run changed nothing, so there is nothing to push.")
    if await push.is_branch_moved():
        raise Conflict(f"{MOVED} To push the branch as it is now, check it again first, or run: {push.by_hand}")
    return push


async def run_push(*, caller: Caller, run_id: str, version: str, with_pull_request: bool) -> None:
    """`version` is that of the `Push` which the person was shown. Repeating it changes nothing."""
    planned = await push_prepare(caller=caller, run_id=run_id)
    if planned.version != version:
        raise Conflict("The work or the remote has changed since this page was loaded. Load it again.")
    if with_pull_request:
        await Forge.of(planned.remote)  # A missing program is reported before anything is pushed.

    async def push(call: Call, args: PushArgs) -> None:
        may_exist = await planned.may_have_pull_request()
        await planned.send()
        await db(delivery_record, caller, planned.run, pushed_to=planned.destination)
        if with_pull_request and not planned.run.pull_request_url:
            try:
                address = await planned.pull_request_open(planned.run.output, may_exist=may_exist)
            except Conflict as error:
                raise Conflict(f"The branch was pushed, but {error.message}") from None
            await db(delivery_record, caller, planned.run, pull_request_url=address)

    # The person's request is the consent, but a plugin may refuse this push as it may a run's own.
    call = Call(caller.replace(workspace=planned.run.workspace), Session(run_id))
    tool = define(push, tier=Tier.DANGEROUS, workspace=True)
    detail = f"{planned.state.commit} to {planned.run.branch} at {planned.remote.shown}"
    try:
        await tool_call_starting.asend(Tool, call=call, tool=tool, arguments=planned.arguments)
    except Forbidden as refusal:
        await audit_add(call, tool.full_name, AuditEntry.Decision.REFUSED, f"{refusal.code} {detail}")
        raise
    await audit_add(call, tool.full_name, AuditEntry.Decision.APPROVED, detail)
    await asyncio.shield(push(call, PushArgs(**planned.arguments)))
