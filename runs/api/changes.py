import asyncio

from rest_framework.views import APIView

from harness_site.auth.caller import Caller
from harness_site.db import on_loop
from harness_site.rest.api import endpoint
from runs.services.diff import Diff, DiffQuery, diff_finish, diff_gather
from runs.services.undo import Undone, UndoRequest, run_undo


class DiffApi(APIView):
    @endpoint()
    def get(self, caller: Caller, run_id: str, query: DiffQuery) -> Diff:
        """What the run and its subagents changed, their commits, and what could not be recorded."""
        return on_loop(asyncio.to_thread(diff_finish, diff_gather(caller=caller, run_id=run_id, query=query)))


class UndoApi(APIView):
    @endpoint()
    def post(self, caller: Caller, run_id: str, body: UndoRequest) -> Undone:
        """Restore the files that an ended run changed, except those that someone else changed too."""
        return on_loop(run_undo(caller=caller, run_id=run_id, request=body))
