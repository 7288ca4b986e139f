"""Apps. Those that are configured MCP servers have a row, which can be changed; the others are only shown."""

from typing import Any

from django.contrib import admin, messages
from django.contrib.admin.views.decorators import staff_member_required
from django.core.exceptions import PermissionDenied
from django.http import Http404, HttpRequest, HttpResponse
from django.shortcuts import redirect
from django.urls import URLPattern, path, reverse

from harness_site.auth.caller import HOME_KEY
from harness_site.config import config
from harness_site.db import on_loop
from harness_site.errors import HarnessError
from harness_site.ui import markup
from harness_site.ui.base import HarnessAdmin, OwnerOnly, subpage, verb
from harness_site.ui.callers import caller_of
from mcp_gateway.apps import servers
from mcp_gateway.apps.app import App, Kind
from mcp_gateway.apps.configured import ServerApp, servers_known
from mcp_gateway.apps.server_spec import spec_of, spec_parse
from mcp_gateway.apps.services import app_problems, apps_known
from mcp_gateway.forms import ServerForm
from mcp_gateway.models import Server, ToolRule
from runs.models import Grant
from runs.policy.grants import GRANTS_TOPIC
from runs.toolkit.registry import CHANGED_TOPIC
from runs.toolkit.tool import Tier

KINDS = {Kind.BUILT_IN: "built in", Kind.PORT_FILE: "local app", Kind.SERVER: "MCP server"}
PLAIN_FIELDS = ("name", "tier", "timeout_seconds", "enabled", "tenant", "shared")


def _row(app: App) -> dict[str, Any]:
    link = reverse("admin:mcp_gateway_app", args=[app.bundle_id])
    if isinstance(app, ServerApp):
        link = markup.url_of(app.server, "status")
    return {"app": app, "url": link, "kind": KINDS[app.kind]}


def _grants_of(app: App) -> list[Grant]:
    return list(Grant.objects.filter(tool__in=[tool.full_name for tool in app.tools.values()]).order_by("tool", "key"))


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

    def edited(self, server: Server) -> Any:
        return [spec_of(server), server.tenant]

    def response_add(self, request: HttpRequest, server: Server, *args: Any) -> Any:
        return self._saved_but_down(request, server) or super().response_add(request, server, *args)

    def response_change(self, request: HttpRequest, server: Server) -> Any:
        return self._saved_but_down(request, server) or super().response_change(request, server)

    def _saved_but_down(self, request: HttpRequest, server: Server) -> HttpResponse | None:
        if not (server.enabled and server.error):
            return None
        problem = "you must sign in to it" if server.needs_sign_in else "Harness could not connect to it"
        messages.warning(request, f"{server.name} is saved, but {problem}.")
        return redirect(markup.url_of(server, "status"))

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
            [CHANGED_TOPIC, GRANTS_TOPIC],
            title=bundle_id,
            tools=[(tool, rules.get(name, ToolRule())) for name, tool in app.tools.items()],
            tiers=list(Tier),
            grants=_grants_of(app) if request.user.has_perm("runs.view_grant") else [],
            readers=servers.server_read_only_tools(app) if isinstance(app, ServerApp) else [],
            **_row(app),
        )

    @verb("change", "Restarted.")
    def restart(self, request: HttpRequest, server: Server) -> None:
        on_loop(servers.server_reconnect(caller=caller_of(request), name=server.name))

    @verb("change", "Changed a tool.")
    def set_tool(self, request: HttpRequest, server: Server) -> None:
        tier = next((tier for tier in Tier if tier == request.POST.get("tier")), None)
        tool, enabled = request.POST.get("tool", ""), "enabled" in request.POST
        on_loop(
            servers.server_tool_set(caller=caller_of(request), name=server.name, tool=tool, tier=tier, enabled=enabled)
        )

    @verb("change", "Allowed its read-only tools.")
    def allow_readers(self, request: HttpRequest, server: Server) -> str:
        app = on_loop(servers.server_get(caller=caller_of(request), name=server.name))
        servers.server_readers_allow(caller=caller_of(request), app=app, key=HOME_KEY)
        self.message_user(request, "Its read-only tools no longer ask. Grants lists them.", "success")
        return markup.url_of(server, "status")

    @verb("change", "Began a sign-in.")
    def sign_in(self, request: HttpRequest, server: Server) -> str:
        # The browser must return to the address for which it has a cookie.
        where = {
            "session_id": request.session.session_key or "",
            "base_url": config.public_url or request.build_absolute_uri("/"),
        }
        return on_loop(servers.server_sign_in_start(caller=caller_of(request), name=server.name, **where))


@staff_member_required
def sign_in_callback(request: HttpRequest, issuer: str) -> HttpResponse:
    """Where a remote server's sign-in page sends the browser back to."""
    url, session_id = request.build_absolute_uri(), request.session.session_key or ""
    try:
        app = on_loop(servers.server_sign_in_finish(caller=caller_of(request), callback_url=url, session_id=session_id))
    except HarnessError as error:
        messages.error(request, error.message)
        return redirect("admin:mcp_gateway_server_changelist")
    if app.error:
        messages.warning(request, f"Signed in, but {app.error}")
    else:
        messages.success(request, f"Signed in to {app.bundle_id}.")
    return redirect(markup.url_of(app.server, "status"))
