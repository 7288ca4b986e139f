"""The admin site: its menu, its home page and its login page."""

from typing import Any

from django.core.exceptions import ValidationError
from django.http import HttpRequest, HttpResponse
from django.urls import reverse
from django.utils.text import capfirst
from unfold.forms import AuthenticationForm
from unfold.sites import UnfoldAdminSite

from harness_site import home
from harness_site.auth.login import password_attempt
from harness_site.config import config
from harness_site.errors import Busy
from harness_site.ui.base import HarnessAdmin
from harness_site.ui.live import live_page

MENU = {
    "": {"runs.Run": "play_circle", "runs.Approval": "front_hand", "conversations.Conversation": "forum"},
    "Automation": {
        "recipes.Recipe": "receipt_long",
        "recipes.Job": "conveyor_belt",
        "runs.Schedule": "schedule",
        "runs.Delivery": "webhook",
    },
    "Setup": {"mcp_gateway.Server": "apps", "runs.Workspace": "folder", "conversations.Price": "sell"},
    "Access": {
        "harness_site.ApiKey": "key",
        "runs.Grant": "verified_user",
        "runs.AllowedHost": "public",
        "runs.AuditEntry": "history_edu",
        "auth.User": "person",
        "auth.Group": "group",
    },
}


class LoginForm(AuthenticationForm):  # type: ignore[misc]
    def clean(self) -> Any:
        if self.errors:  # A field is empty, so no password is checked, and Django's check would pass.
            return self.cleaned_data
        try:
            with password_attempt(self.cleaned_data["username"]):
                return super().clean()
        except Busy as error:
            raise ValidationError(error.message) from None


class Site(UnfoldAdminSite):  # type: ignore[misc]
    index_title = "Home"
    login_form = LoginForm

    def each_context(self, request: HttpRequest) -> dict[str, Any]:
        # The colours are in theme.css, since Unfold would put them in an inline style sheet.
        return {**super().each_context(request), "colors": None}

    def get_sidebar_list(self, request: HttpRequest) -> list[dict[str, Any]]:
        admins = {admin.opts.label: admin for admin in self._registry.values() if admin.has_view_permission(request)}
        groups: list[dict[str, Any]] = [
            {"title": title, "items": [_item(request, admins[name], icons[name]) for name in icons if name in admins]}
            for title, icons in MENU.items()
        ]
        index = reverse("admin:index")
        first = {"title": "Home", "icon": "home", "link": index, "active": request.path == index}
        groups[0]["items"].insert(0, {**first, "has_permission": True})
        return groups

    def index(self, request: HttpRequest, extra_context: dict[str, Any] | None = None) -> HttpResponse:
        """Each model's admin adds its own part."""
        context = {**self.each_context(request), "title": self.index_title}
        topics: list[str] = []
        for admin in self._registry.values():
            if isinstance(admin, HarnessAdmin) and admin.has_home_permission(request):
                context |= admin.home(request)
                topics += admin.home_topics
        return live_page(request, "harness/home.html", context, topics, pause_seconds=2)

    def login(self, request: HttpRequest, extra_context: dict[str, Any] | None = None) -> HttpResponse:
        # The full command names folders on the server, so it is shown only to local visitors.
        is_local = request.META.get("REMOTE_ADDR") in ("127.0.0.1", "::1") and not config.public_url
        command = home.command("login") if is_local else "harness login"
        response: HttpResponse = super().login(request, {"login_command": command})
        return response


def _item(request: HttpRequest, admin: Any, icon: str) -> dict[str, Any]:
    link = reverse(f"admin:{admin.opts.app_label}_{admin.opts.model_name}_changelist")
    return {
        "title": getattr(admin, "menu_title", capfirst(admin.opts.verbose_name_plural)),
        "icon": icon,
        "link": link,
        "active": request.path.startswith(link),
        "has_permission": True,
    }
