from datetime import datetime
from typing import Any, Literal

from msgspec import Struct
from rest_framework.views import APIView

from harness_site.auth.caller import Caller
from harness_site.rest.api import PageQuery, endpoint
from runs.policy import approvals, grants
from runs.shapes import ApprovalView
from runs.toolkit.tool import Args


class ApprovalQuery(PageQuery, kw_only=True):
    status: Literal["pending", "approved", "denied", "expired", "withdrawn"] | None = None


class ApprovalPage(Struct):
    approvals: list[ApprovalView]
    next_cursor: str | None


class ApproveBody(Args):
    remember: Literal["once", "run", "workspace", "always"] = "once"
    answers: dict[str, Any] = {}
    """For an MCP server's question: the form's fields, by name."""


class DenyBody(Args):
    reason: str = ""


class GrantView(Struct):
    id: str
    key: str
    tool: str
    only_for: str | None
    given_by: str
    created_at: datetime


class GrantPage(Struct):
    grants: list[GrantView]
    next_cursor: str | None


class ApprovalsApi(APIView):
    @endpoint()
    def get(self, caller: Caller, query: ApprovalQuery) -> ApprovalPage:
        """List approvals, newest first."""
        page, cursor = approvals.approval_list(
            caller=caller, status=query.status or "", limit=query.limit, cursor=query.cursor
        )
        return ApprovalPage([approvals.approval_view(approval, caller=caller) for approval in page], cursor)


class ApprovalApi(APIView):
    @endpoint()
    def get(self, caller: Caller, approval_id: str) -> ApprovalView:
        """One approval."""
        return approvals.approval_view(approvals.approval_get(caller=caller, approval_id=approval_id), caller=caller)


def _approve(caller: Caller, approval_id: str, body: ApproveBody) -> ApprovalView:
    approval = approvals.approval_approve(
        caller=caller, approval_id=approval_id, remember=body.remember, answers=body.answers
    )
    return approvals.approval_view(approval, caller=caller)


def _deny(caller: Caller, approval_id: str, body: DenyBody) -> ApprovalView:
    approval = approvals.approval_deny(caller=caller, approval_id=approval_id, reason=body.reason)
    return approvals.approval_view(approval, caller=caller)


class ApproveApi(APIView):
    @endpoint()
    def post(self, caller: Caller, approval_id: str, body: ApproveBody) -> ApprovalView:
        """Allow the call. Needs the `approve` scope."""
        return _approve(caller, approval_id, body)


class DenyApi(APIView):
    @endpoint()
    def post(self, caller: Caller, approval_id: str, body: DenyBody) -> ApprovalView:
        """Refuse the call. The model is told the reason. Needs the `approve` scope."""
        return _deny(caller, approval_id, body)


class RunApproveApi(APIView):
    @endpoint()
    def post(self, caller: Caller, run_id: str, body: ApproveBody) -> ApprovalView:
        """Approve the one call that the run waits on."""
        return _approve(caller, run_id, body)


class RunDenyApi(APIView):
    @endpoint()
    def post(self, caller: Caller, run_id: str, body: DenyBody) -> ApprovalView:
        """Deny the one call that the run waits on."""
        return _deny(caller, run_id, body)


class GrantsApi(APIView):
    @endpoint()
    def get(self, caller: Caller, query: PageQuery) -> GrantPage:
        """List grants: stored consent."""
        page, cursor = grants.grant_list(caller=caller, limit=query.limit, cursor=query.cursor)
        return GrantPage(
            [GrantView(g.id, g.key, g.tool, g.only_for or None, g.given_by, g.created_at) for g in page], cursor
        )


class GrantApi(APIView):
    @endpoint(204)
    def delete(self, caller: Caller, grant_id: str) -> None:
        """Revoke a grant. Needs the `approve` scope."""
        grants.grant_revoke(caller=caller, grant_id=grant_id)
