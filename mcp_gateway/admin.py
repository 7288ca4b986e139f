"""Apps. Those that are configured MCP servers have a row, which can be changed; the others are only shown."""

import shlex
from typing import Any

from django import forms
from django.contrib import admin
from django.core.exceptions import PermissionDenied
from django.http import Http404, HttpRequest, HttpResponse
from django.urls import URLPattern, path, reverse

from harness_site.caller import HOME_KEY
from harness_site.config import config
from harness_site.db import on_loop
from harness_site.ui import markup
from harness_site.ui.base import HarnessAdmin, OwnerOnly, caller_of, subpage, verb
from harness_site.ui.fields import TextField, line_field
from mcp_gateway.apps import servers
from mcp_gateway.apps.app import App, Kind
from mcp_gateway.apps.configured import ServerApp, servers_known
from mcp_gateway.apps.server_spec import spec_parse
from mcp_gateway.apps.services import app_problems, apps_known
from mcp_gateway.models import Server, ToolRule
from runs.registry import CHANGED_TOPIC
from runs.tool import Tier

HIDDEN = "••••••"
KINDS = {Kind.BUILT_IN: "built in", Kind.PORT_FILE: "local app", Kind.SERVER: "MCP server"}
PLAIN_FIELDS = ("name", "tier", "timeout_seconds", "enabled", "tenant", "shared")


class SecretsField(TextField):
    """Names and values, one pair a line. Stored values are never sent to the browser."""

    def __init__(self, separator: str, example: str, **options: Any) -> None:
        attrs = {"class": "source", "placeholder": example, "spellcheck": "false"}
        super().__init__(rows=2, required=False, attrs=attrs, **options)
        self.separator = separator

    def prepare_value(self, value: Any) -> Any:
        return "\n".join(f"{name}{self.separator}{HIDDEN}" for name in value) if isinstance(value, list) else value

    def clean(self, value: Any) -> dict[str, str]:
        pairs = [line.partition(self.separator.strip()) for line in super().clean(value).split("\n") if line.strip()]
        if not all(separator for _, separator, _ in pairs):
            raise forms.ValidationError(f"Write each line like {self.widget.attrs['placeholder']}")
        return {name.strip(): text.strip() for name, _, text in pairs}

    def has_changed(self, initial: Any, data: Any) -> bool:
        return super().has_changed(self.prepare_value(initial), data)


class ServerForm(forms.ModelForm):  # type: ignore[type-arg]
    address = line_field(
        required=True,
        label="Command or URL",
        example="npx -y @playwright/mcp, or https://example.com/mcp",
        help_text="A command runs outside the sandbox, as the daemon's user.",
    )
    cwd = line_field(label="Folder", help_text="Where a command starts. Default: the user's home.")
    variables = SecretsField("=", "NAME=value", help_text="For a command.")
    http_headers = SecretsField(": ", "Authorization: Bearer TOKEN", label="Headers", help_text="For a URL.")

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        if (server := self.instance).pk:
            self.initial = {
                **self.initial,
                "address": server.url or server.shown,
                "variables": list(server.env),
                "http_headers": list(server.headers),
            }

    def clean_address(self) -> dict[str, Any]:
        if (address := self.cleaned_data["address"]).lower().startswith(("http://", "https://")):
            return {"url": address, "command": "", "args": []}
        try:
            command, *args = shlex.split(address)
        except ValueError as error:
            raise forms.ValidationError(f"{error}.") from None
        return {"url": "", "command": command, "args": args}

    def spec(self) -> dict[str, Any]:
        """In which None removes a variable or a header."""
        typed = self.cleaned_data

        def merged(stored: dict[str, str], lines: dict[str, str]) -> dict[str, str | None]:
            return dict.fromkeys(stored) | {
                name: stored.get(name) if text == HIDDEN else text for name, text in lines.items()
            }

        return {
            **{name: typed[name] for name in ("cwd", "sse", "timeout_seconds", "enabled", "shared")},
            **typed["address"],
            "tier": typed["tier"] or None,
            "env": merged(self.instance.env, typed["variables"]),
            "headers": merged(self.instance.headers, typed["http_headers"]),
        }


def _row(app: App) -> dict[str, Any]:
    link = reverse("admin:mcp_gateway_app", args=[app.bundle_id])
    if isinstance(app, ServerApp):
        link = markup.url_of(app.server, "status")
    return {"app": app, "url": link, "kind": KINDS[app.kind]}


@admin.register(Server)
class ServerAdmin(OwnerOnly, HarnessAdmin):
    about = "Hosts, runs and recipes reach these servers' tools through Harness, with its consent and audit."
    form = ServerForm
    change_form_outer_before_template = "mcp_gateway/tabs.html"
    list_after_template = "mcp_gateway/other_apps.html"
    list_view = "status"
    menu_title = "Apps and servers"
    search_fields = ("name",)
    home_topics = (CHANGED_TOPIC,)

    def get_fieldsets(self, request: HttpRequest, server: Any = None) -> Any:
        if not self.has_change_permission(request, server):
            return ((None, {"fields": PLAIN_FIELDS}),)
        more = {"classes": ("collapse",), "fields": ("cwd", "sse", "timeout_seconds", "tenant", "shared")}
        return ((None, {"fields": ("name", "address", "variables", "http_headers", "tier", "enabled")}), ("More", more))

    def formfield_for_choice_field(self, db_field: Any, request: HttpRequest, **options: Any) -> Any:
        choices = [("", "As each tool describes itself"), *db_field.choices]
        return super().formfield_for_choice_field(db_field, request, choices=choices, **options)

    def get_readonly_fields(self, request: HttpRequest, server: Any = None) -> tuple[str, ...]:
        return ("name",) if server else ()

    def _apps(self, request: HttpRequest) -> dict[str, App]:
        return {**on_loop(servers_known()), **on_loop(apps_known(caller_of(request)))}

    def home(self, request: HttpRequest) -> dict[str, Any]:
        return {"apps": [_row(app) for app in self._apps(request).values()]}

    def changelist_view(self, request: HttpRequest, extra_context: Any = None) -> Any:
        others = [_row(app) for app in self._apps(request).values() if app.kind is not Kind.SERVER]
        return super().changelist_view(request, {"apps": others, "problems": on_loop(app_problems(caller_of(request)))})

    def get_list_display(self, request: HttpRequest) -> Any:
        apps, is_owner = on_loop(servers_known()), self.has_change_permission(request)

        def server(row: Server) -> str:
            return markup.two_lines(row.name, row.shown if is_owner else "")  # An argument may be a secret.

        def status(row: Server) -> str:
            return markup.app_pill(apps[row.name].status if row.name in apps else "off")

        return (server, status, "tool_count", "tenant")

    @admin.display(description="tools")
    def tool_count(self, server: Server) -> int:
        return len(server.tools)

    def store(self, request: HttpRequest, form: ServerForm) -> Server:
        row, caller = form.instance, caller_of(request, form.instance.tenant)
        if row.pk:
            changes = form.spec() | {"tenant": row.tenant}
            return on_loop(servers.server_change(caller=caller, name=row.name, changes=changes)).server
        return on_loop(servers.server_add(caller=caller, spec=spec_parse(form.spec() | {"name": row.name}))).server

    def delete_model(self, request: HttpRequest, server: Server) -> None:
        on_loop(servers.server_remove(caller=caller_of(request), name=server.name))

    def get_urls(self) -> list[URLPattern]:
        other = path("app/<str:bundle_id>/", self.admin_site.admin_view(self.other_app), name="mcp_gateway_app")
        return [other, *super().get_urls()]

    def other_app(self, request: HttpRequest, bundle_id: str) -> HttpResponse:
        if not self.has_view_permission(request):
            raise PermissionDenied
        return self._app_page(request, bundle_id)

    @subpage
    def status(self, request: HttpRequest, server: Server) -> HttpResponse:
        return self._app_page(request, server.name, server)

    def _app_page(self, request: HttpRequest, bundle_id: str, server: Server | None = None) -> HttpResponse:
        if not (app := self._apps(request).get(bundle_id)):
            raise Http404
        rules = server.rules if server else {}
        return self.page(
            request,
            server,
            "mcp_gateway/app.html",
            [CHANGED_TOPIC],
            title=bundle_id,
            tools=[(tool, rules.get(name, ToolRule())) for name, tool in app.tools.items()],
            tiers=list(Tier),
            readers=servers.server_readers(app) if isinstance(app, ServerApp) else [],
            **_row(app),
        )

    @verb("change", "Restarted.")
    def restart(self, request: HttpRequest, server: Server) -> None:
        on_loop(servers.server_reconnect(caller=caller_of(request), name=server.name))

    @verb("change", "Changed a tool.")
    def set_tool(self, request: HttpRequest, server: Server) -> None:
        tier = next((tier for tier in Tier if tier == request.POST.get("tier")), None)
        rule = {"tool": request.POST.get("tool", ""), "tier": tier, "enabled": "enabled" in request.POST}
        on_loop(servers.server_tool_set(caller=caller_of(request), name=server.name, **rule))  # type: ignore[arg-type]

    @verb("change", "Allowed its read-only tools.")
    def allow_readers(self, request: HttpRequest, server: Server) -> str:
        app = on_loop(servers.server_get(caller=caller_of(request), name=server.name))
        servers.server_readers_allow(caller=caller_of(request), app=app, key=HOME_KEY)
        self.message_user(request, "Its read-only tools no longer ask. Grants lists them.", "success")
        return markup.url_of(server, "status")

    @verb("change", "Began a sign-in.")
    def sign_in(self, request: HttpRequest, server: Server) -> str:
        # The browser must come back to the address whose cookie it holds.
        where = {
            "session_id": request.session.session_key or "",
            "base_url": config.public_url or request.build_absolute_uri("/"),
        }
        return on_loop(servers.server_sign_in_start(caller=caller_of(request), name=server.name, **where))
