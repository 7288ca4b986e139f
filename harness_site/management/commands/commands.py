import sys
from typing import Any

from django.conf import settings
from django.core.management import get_commands, load_command_class

from harness_site.commands import HarnessCommand
from harness_site.screen import Screen

FIRST_STEPS = """\
In a project's folder:

  harness run "Fix the failing test"
  harness run --detach --worktree --check "make test" "Fix the rounding bug"
  harness runs
  harness show last"""
GROUPS = {
    "Runs": "run runs show attach steer continue cancel approve deny cost",
    "A run's work": "diff undo recheck apply push discard",
    "Setting up": "doctor init_hosts workspace network price login start stop serve service",
}
FOOTER = (
    "RUN is a run's id, any unique part of one, or last. Add --help to a command for its options. "
    "Django's own commands, such as shell, work too."
)


class Command(HarnessCommand):
    help = "List these commands, as --help does."
    needs_database = False

    def handle(self, **options: Any) -> None:
        screen = Screen(sys.stdout)
        ours = {name: app for name, app in get_commands().items() if app in settings.HARNESS_APPS}
        groups = {title: [name for name in names.split() if name in ours] for title, names in GROUPS.items()}
        groups["More"] = sorted(set(ours).difference(*groups.values()))
        lines = [*screen.wrap("Harness runs a coding agent in a sandbox, and checks its work."), FIRST_STEPS]
        for title, names in groups.items():
            lines += ["", screen.paint(f"{title}:", "dim")]
            for name in names:
                text = load_command_class(ours[name], name).help
                lines += screen.field(name, [(text, "")], indent=max(map(len, ours)) + 2)
        self.stdout.write("\n".join([*lines, "", *screen.wrap(FOOTER)]))
