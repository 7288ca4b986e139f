from rest_framework.views import APIView

from harness_site.auth.caller import Caller
from harness_site.db import on_loop
from harness_site.rest.api import endpoint
from runs.services.apply import Applied, run_apply


class ApplyApi(APIView):
    @endpoint()
    def post(self, caller: Caller, run_id: str) -> Applied:
        """Merge an ended worktree run's branch into the user's checkout. A conflict changes nothing, and is a 409."""
        return on_loop(run_apply(caller=caller, run_id=run_id))
