from typing import Any

from django.conf import settings
from django.core.management import get_commands, load_command_class

from harness_site.commands import HarnessCommand


class Command(HarnessCommand):
    help = "List these commands, as --help does."
    needs_database = False

    def handle(self, **options: Any) -> None:
        ours = sorted((name, app) for name, app in get_commands().items() if app in settings.HARNESS_APPS)
        self.write_table(("COMMAND", "DOES"), ((name, load_command_class(app, name).help) for name, app in ours))
        self.stdout.write("\nAdd --help to a command for its options. Django's own, such as shell, work too.")
