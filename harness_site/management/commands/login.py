from typing import Any

from harness_site.auth.login import login_link_create
from harness_site.commands import HarnessCommand


class Command(HarnessCommand):
    help = "Print a one-time link that signs you in to the admin."

    def handle(self, **options: Any) -> None:
        self.stdout.write(login_link_create())
