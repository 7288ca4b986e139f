from argparse import ArgumentParser
from typing import Any

from harness_site.auth.caller import DEFAULT_TENANT, owner
from harness_site.commands import HarnessCommand, command
from runs.models import Workspace
from runs.workspace.workspaces import workspace_add, workspace_remove


class Command(HarnessCommand):
    help = "Choose the folders in and under which runs may work."

    def add_arguments(self, parser: ArgumentParser) -> None:
        actions = parser.add_subparsers(dest="action", required=True)
        add = actions.add_parser("add", help="Let runs work in a folder.")
        add.add_argument("path")
        add.add_argument("--name", default="", help="Default: the folder's name.")
        add.add_argument("--tenant", default=DEFAULT_TENANT, help="The tenant that owns it.")
        add.add_argument("--shared", action="store_true", help="Let every tenant work there.")
        actions.add_parser("list", help="List the workspaces.")
        actions.add_parser("remove", help="Forget a workspace. Its files stay.").add_argument(
            "name", help="Or its path."
        )

    def handle(self, *, action: str, **options: Any) -> None:
        if action == "add":
            terms = {name: options[name] for name in ("path", "name", "shared")}
            workspace = workspace_add(caller=owner(options["tenant"]), **terms)
            self.stdout.write(f"Runs may now work in and under {workspace.path}, by the name {workspace.name!r} too.")
        elif action == "remove":
            workspace_remove(caller=owner(), name=options["name"])
            self.stdout.write(f"Removed {options['name']}.")
        else:
            self.write_table(
                ("NAME", "PATH", "TENANT"),
                [(w.name, w.path, "(all)" if w.shared else w.tenant) for w in Workspace.objects.all()],
                if_empty=f"There are no workspaces. Add one with: {command('workspace', 'add', 'FOLDER')}",
            )
