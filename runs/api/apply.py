from rest_framework.views import APIView

from harness_site.auth.caller import Caller
from harness_site.db import on_loop
from harness_site.rest.api import endpoint
from runs import shapes
from runs.services.apply import Applied, run_apply
from runs.services.review import run_recheck
from runs.services.status import run_started
from runs.toolkit.tool import Args


class CheckBody(Args):
    check: str | None = None


class CheckApi(APIView):
    @endpoint(202)
    def post(self, caller: Caller, run_id: str, body: CheckBody) -> shapes.Started:
        """Start a run that calls no model, and only runs the check on an ended worktree run's branch."""
        return run_started(run_recheck(caller=caller, run_id=run_id, check=body.check))


class ApplyApi(APIView):
    @endpoint()
    def post(self, caller: Caller, run_id: str) -> Applied:
        """Merge an ended worktree run's branch into the user's checkout. A conflict changes nothing, and is a 409."""
        return on_loop(run_apply(caller=caller, run_id=run_id))
