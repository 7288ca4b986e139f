"""`vault.*`: an app's secrets, encrypted in Harness's database."""

from typing import Annotated, Any

from msgspec import Meta

from harness_site import logs
from harness_site.db import db
from harness_site.errors import NotFound
from mcp_gateway.capabilities.base import NoArgs, capability
from mcp_gateway.models import VaultEntry
from recipes.steps import secrets_in
from runs.toolkit.tool import Args, Call, Tier


class KeyArgs(Args):
    key: Annotated[str, Meta(min_length=1, max_length=200)]


class WriteArgs(KeyArgs):
    value: Any


@capability("vault.read", Tier.SENSITIVE, read_only=True, returns_secret=True, tags=("password", "token"))
async def read(call: Call, args: KeyArgs, app: str) -> Any:
    """Get the secret that is stored under a key in the app's encrypted vault."""
    if not (entry := await db(VaultEntry.objects.filter(app=app, key=args.key).first)):
        raise NotFound(f"The vault of {app} has no key {args.key!r}. vault.list shows its keys.", code="key_not_found")
    logs.conceal(*secrets_in(entry.value))
    return entry.value


@capability("vault.write", Tier.SENSITIVE, tags=("password", "token", "save"))
async def write(call: Call, args: WriteArgs, app: str) -> dict[str, Any]:
    """Store a secret under a key in the app's encrypted vault, replacing any existing one."""
    logs.conceal(*secrets_in(args.value))
    await call.session.write(
        lambda: VaultEntry.objects.update_or_create(app=app, key=args.key, defaults={"value": args.value})
    )
    return {"key": args.key, "stored": True}


@capability("vault.list", Tier.CAUTION, read_only=True, tags=("passwords", "credentials"))
async def list_keys(call: Call, args: NoArgs, app: str) -> list[str]:
    """List the names of the secrets in the app's vault, without their values."""
    return await db(lambda: sorted(VaultEntry.objects.filter(app=app).values_list("key", flat=True)))


@capability("vault.delete", Tier.DANGEROUS, tags=("password", "token", "forget"))
async def delete(call: Call, args: KeyArgs, app: str) -> dict[str, Any]:
    """Remove a secret from the app's vault permanently."""
    deleted, _ = await call.session.write(VaultEntry.objects.filter(app=app, key=args.key).delete)
    return {"key": args.key, "deleted": bool(deleted)}
