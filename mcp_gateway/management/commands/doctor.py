import asyncio
from typing import Any

from django.core.management import CommandError

from harness_site import home
from harness_site.commands import HarnessCommand
from harness_site.config import config
from mcp_gateway.doctor.checks import findings
from runs.worker.supervisor import supervise


class Command(HarnessCommand):
    help = "Test the model, the sandbox, the daemon, each host's entry and each app, and say how to fix each problem."

    def handle(self, **options: Any) -> None:
        config.model_retry_seconds = 1  # Unlike a run, the doctor should not wait for a model that is down.
        if failures := asyncio.run(self._report()):
            raise CommandError(f"These checks failed: {', '.join(failures)}.")

    async def _report(self) -> list[str]:
        styles = {"ok": self.style.SUCCESS, "warn": self.style.WARNING, "FAIL": self.style.ERROR}
        failures = []
        async with supervise():
            async for state, subject, text in findings():
                line = home.for_this_shell(" ".join(text.splitlines()))
                self.stdout.write(f"{styles[state](state.ljust(4))}  {subject:<20}  {line}")
                self.stdout.flush()
                if state == "FAIL":
                    failures.append(subject)
        return failures
