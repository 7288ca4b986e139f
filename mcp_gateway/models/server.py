import hashlib
import shlex
from typing import Any
from urllib.parse import urlsplit

import msgspec
from django.db import models

from harness_site.auth.caller import DEFAULT_TENANT, Caller
from harness_site.fields import EncryptedField, StructField
from runs.toolkit.tool import Tier

DEFAULT_TIMEOUT_SECONDS = 300


class ListedTool(msgspec.Struct, frozen=True):
    """A tool as its server describes it."""

    name: str
    description: str
    schema: dict[str, Any]
    read_only: bool = False
    destructive: bool = True


class ToolRule(msgspec.Struct, frozen=True):
    """The owner's settings for one tool."""

    tier: Tier | None = None
    enabled: bool = True


class Server(models.Model):
    """An MCP server that Harness offers as an app. Change it through `apps.servers`, which tells every process."""

    name = models.CharField(max_length=64, unique=True, help_text="Its bundleId.")
    command = models.TextField(blank=True)
    args: EncryptedField[list[str]] = EncryptedField(list[str], default=list)
    env: EncryptedField[dict[str, str]] = EncryptedField(dict[str, str], default=dict)
    cwd = models.TextField(blank=True, help_text="Where it starts. Default: the user's home.")
    search_path = models.TextField(blank=True, help_text="The PATH of whoever added it; a host may give Harness none.")
    url: EncryptedField[str] = EncryptedField(str, default=str)
    headers: EncryptedField[dict[str, str]] = EncryptedField(dict[str, str], default=dict)
    sse = models.BooleanField(default=False, help_text="The URL speaks the older HTTP+SSE transport.")

    tier = models.CharField(max_length=16, blank=True, choices=[(tier.value, tier.value) for tier in Tier])
    timeout_seconds = models.FloatField(default=DEFAULT_TIMEOUT_SECONDS)
    enabled = models.BooleanField(default=True)
    rules: StructField[dict[str, ToolRule]] = StructField(dict[str, ToolRule], default=dict)
    tenant = models.SlugField(max_length=64, default=DEFAULT_TENANT)
    shared = models.BooleanField(default=False, help_text="Every tenant may use it.")
    declared_by = models.IntegerField(
        null=True, editable=False, help_text="The process whose HARNESS_MCP_SERVERS names it, if one does."
    )

    tools: StructField[list[ListedTool]] = StructField(list[ListedTool], default=list)
    tools_fingerprint = models.CharField(max_length=64, blank=True, editable=False)
    error = models.TextField(blank=True, editable=False)
    needs_sign_in = models.BooleanField(default=False, editable=False)
    created_at = models.DateTimeField(auto_now_add=True)

    class Meta:
        ordering = ["name"]
        verbose_name = "MCP server"

    def __str__(self) -> str:
        return self.name

    @property
    def fingerprint(self) -> str:
        """Identifies the program or URL behind this name. A new key or header does not change it."""
        return hashlib.sha256(msgspec.json.encode([self.name, self.command, self.args, self.cwd, self.url])).hexdigest()

    @property
    def is_listed(self) -> bool:
        return self.tools_fingerprint == self.fingerprint

    @property
    def connection(self) -> object:
        """A connection lasts while this stays the same."""
        return self.fingerprint, self.env, self.headers, self.sse, self.search_path, self.enabled

    @property
    def signs_in(self) -> bool:
        has_credentials = "authorization" in map(str.lower, self.headers) or urlsplit(self.url).username
        return bool(self.url) and not has_credentials

    @property
    def shown(self) -> str:
        """Its command line, or its URL without the login and query, where services put keys."""
        if not self.url:
            return shlex.join([self.command, *self.args])
        parts = urlsplit(self.url)
        return f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}{parts.path}{'?…' if parts.query else ''}"

    def tier_of(self, tool: ListedTool) -> Tier:
        own = Tier.SENSITIVE if tool.read_only or not tool.destructive else Tier.DANGEROUS
        return Tier(self.rules.get(tool.name, ToolRule()).tier or self.tier or own)

    def serves(self, caller: Caller) -> bool:
        return self.shared or self.tenant == caller.tenant


class SignInValue(models.Model):
    """A token, client registration or sign-in in progress, under the key that the MCP SDK gives it."""

    key = models.CharField(max_length=128, primary_key=True)
    value: EncryptedField[str] = EncryptedField(str)
    expires_at = models.DateTimeField(null=True)

    class Meta:
        default_permissions = ()

    def __str__(self) -> str:
        return self.key
