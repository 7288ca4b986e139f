from argparse import ArgumentParser
from typing import Any

from harness_site.auth.caller import DEFAULT_TENANT, HOME_KEY, TOKEN_SCOPES, Scope, owner
from harness_site.auth.keys import key_create, key_revoke
from harness_site.commands import HarnessCommand
from harness_site.models import ApiKey


class Command(HarnessCommand):
    help = "Create, list and revoke API keys."

    def add_arguments(self, parser: ArgumentParser) -> None:
        actions = parser.add_subparsers(dest="action", required=True)
        create = actions.add_parser("create", help="Print a new key, alone, on stdout.")
        create.add_argument("name")
        create.add_argument(
            "--scope",
            action="append",
            default=[],
            choices=[scope.value for scope in Scope],
            help="Default: the first three.",
        )
        create.add_argument("--tenant", default=DEFAULT_TENANT, help="Tenants cannot see each other's work.")
        actions.add_parser("list", help="List the keys that are not revoked.")
        actions.add_parser("revoke", help=f"Revoke a key. Revoking {HOME_KEY} replaces the token.").add_argument("name")

    def handle(self, *, action: str, **options: Any) -> None:
        if action == "create":
            scopes = map(Scope, options["scope"])
            self.stdout.write(key_create(caller=owner(), name=options["name"], scopes=scopes, tenant=options["tenant"]))
        elif action == "revoke":
            key_revoke(caller=owner(), name=options["name"])
            self.stdout.write(f"Revoked {options['name']}.")
        else:
            keys = [
                ApiKey(name=HOME_KEY, scopes=TOKEN_SCOPES),
                *ApiKey.objects.filter(revoked_at=None).order_by("name"),
            ]
            self.write_table(
                ("NAME", "TENANT", "SCOPES"), [(k.name, k.tenant, " ".join(sorted(k.scopes))) for k in keys]
            )
