import asyncio
from typing import Any

from harness_site.commands import HarnessCommand, database_prepare
from harness_site.engines import scale_out_require
from runs.toolkit import registry
from runs.worker import leases
from runs.worker.supervisor import supervise_until_stopped


class Command(HarnessCommand):
    help = "Scaled out: execute a share of the runs, jobs, schedules and webhooks."
    needs_database = False

    def handle(self, **options: Any) -> None:
        scale_out_require("A worker")
        database_prepare()
        registry.built_in()
        leases.leave_marks_to_servers = True
        asyncio.run(supervise_until_stopped("Harness is working."))
