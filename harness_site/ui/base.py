"""The base of every model's admin: Django checks the permission, and then a service does the work."""

import inspect
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, ClassVar, NamedTuple, TypeVar

from django.contrib import admin, messages
from django.contrib.admin.utils import unquote
from django.core.exceptions import PermissionDenied
from django.db import models
from django.http import Http404, HttpRequest, HttpResponse, JsonResponse
from django.shortcuts import redirect
from django.urls import URLPattern, path
from django.utils.http import url_has_allowed_host_and_scheme
from django.views.decorators.http import require_POST, require_safe
from unfold.admin import ModelAdmin
from unfold.paginator import InfinitePaginator
from unfold.views import ChangeList

from harness_site.db import transaction
from harness_site.errors import HarnessError
from harness_site.ui.forms import FormAdmin
from harness_site.ui.live import is_scripted, live_page
from harness_site.ui.markup import url_of
from harness_site.ui.submissions import once

F = TypeVar("F", bound=Callable[..., Any])


class _Route(NamedTuple):
    """What `verb` and `subpage` attach to a method."""

    require_method: Callable[[Any], Any]
    permission: str
    history: str = ""


def verb(permission: str, history: str = "") -> Callable[[F], F]:
    """Make `method(request, obj)` a POST to `<id>/<its name>/`. It returns the URL to go to, or None to stay."""

    def mark(method: F) -> F:
        vars(method)["route"] = _Route(require_POST, permission, history)
        return method

    return mark


def subpage(method: F) -> F:
    """Make `method(request, obj)` a GET of `<id>/<its name>/`, for whoever may view the object."""
    vars(method)["route"] = _Route(require_safe, "view")
    return method


class HarnessChangeList(ChangeList):  # type: ignore[misc]
    def url_for_result(self, result: models.Model) -> str:
        return url_of(result, self.model_admin.list_view)

    def get_queryset(self, request: HttpRequest, exclude_parameters: Any = None) -> Any:
        return super().get_queryset(request, exclude_parameters).defer(*self.model_admin.list_defer)

    def get_results(self, request: HttpRequest) -> None:
        super().get_results(request)
        self.model_admin.list_prepare(request, self.result_list)


class HarnessAdmin(ModelAdmin, FormAdmin):  # type: ignore[misc]
    actions = None
    list_per_page = 50
    list_defer: Sequence[str] = ()
    """Large or encrypted fields that the list does not show."""
    list_view = "change"
    """The page that a row of the list, and a saved form, lead to."""
    about = ""
    """A line above the list."""
    show_facets = admin.ShowFacets.NEVER
    home_topics: Sequence[str] = ()

    def has_home_permission(self, request: HttpRequest) -> bool:
        return bool(self.has_view_permission(request))

    def home(self, request: HttpRequest) -> dict[str, Any]:
        """What this model adds to the home page's context."""
        return {}

    def store(self, request: HttpRequest, form: Any) -> models.Model:
        """Save a valid form, through a service."""
        raise NotImplementedError

    def list_prepare(self, request: HttpRequest, rows: Any) -> None:
        """Add to a page's rows the data that their columns need from other tables."""

    def is_own(self, request: HttpRequest, obj: Any) -> bool:
        """Whether this user started the object. If so, the add permission is enough to see and direct it."""
        return False

    def save_model(self, *args: Any) -> None:
        """`store` has saved it."""

    def save_related(self, *args: Any) -> None:
        """`store` has saved it."""

    def response_post_save_add(self, request: HttpRequest, obj: Any) -> Any:
        return self.response_post_save_change(request, obj)

    def response_post_save_change(self, request: HttpRequest, obj: Any) -> Any:
        if self.list_view == "change":
            return super().response_post_save_change(request, obj)
        return redirect(url_of(obj, self.list_view))

    def lookup_allowed(self, lookup: str, value: str, request: Any) -> bool:
        # Django lets a URL filter by any column, which would reveal a hidden one letter by letter.
        offered = {getattr(each, "parameter_name", each) for each in self.list_filter}
        if not (request.user.is_superuser or lookup.partition("__")[0] in offered):
            raise PermissionDenied
        return bool(super().lookup_allowed(lookup, value, request))

    def get_changelist(self, request: HttpRequest, **kwargs: Any) -> type[HarnessChangeList]:
        return HarnessChangeList

    def get_urls(self) -> list[URLPattern]:
        prefix = f"{self.opts.app_label}_{self.opts.model_name}"
        routed = inspect.getmembers_static(type(self), lambda member: hasattr(member, "route"))
        own = [
            path(f"<str:object_id>/{name}/", self._view(getattr(self, name)), name=f"{prefix}_{name}")
            for name, _ in routed
        ]
        return [*own, *super().get_urls()]

    def has_direct_permission(self, request: HttpRequest) -> bool:
        """For an action that the user who started the object may also use."""
        return bool(self.has_change_permission(request))

    def object_for(self, request: HttpRequest, object_id: str, permission: str = "view") -> Any:
        found = self.get_object(request, unquote(object_id))
        is_own = bool(found) and self.is_own(request, found)
        needs_no_permission = is_own and permission in ("view", "direct")
        may_act = needs_no_permission or getattr(self, f"has_{permission}_permission")(request)
        if not (may_act and (is_own or self.has_view_permission(request))):
            raise PermissionDenied
        if not found:
            raise Http404
        return found

    def _view(self, method: Any) -> Any:
        route: _Route = method.route

        def view(request: HttpRequest, object_id: str) -> Any:
            found = self.object_for(request, object_id, route.permission)
            here = request.POST.get("next", "")
            if not url_has_allowed_host_and_scheme(here, None):
                here = url_of(found)
            try:
                outcome = method(request, found)
            except HarnessError as error:
                if is_scripted(request):
                    return JsonResponse({"error": error.message})
                messages.error(request, error.message)
                return redirect(here)
            if route.history:
                with transaction():
                    self.log_change(request, found, route.history)
            if isinstance(outcome, HttpResponse):
                return outcome
            return JsonResponse({"url": outcome}) if is_scripted(request) else redirect(outcome or here)

        def view_once(request: HttpRequest, object_id: str) -> Any:
            # A script does not submit twice by accident, and may send the same form again on purpose.
            work = partial(view, request, object_id)
            return work() if is_scripted(request) else once(request, work)

        return self.admin_site.admin_view(route.require_method(view_once))

    def page(
        self, request: HttpRequest, obj: Any, template: str, topics: Sequence[str] = (), **context: Any
    ) -> HttpResponse:
        """One of an object's own pages. It refreshes when one of the `topics` is published."""
        may = {name: getattr(self, f"has_{name}_permission")(request) for name in ("view", "add", "change", "delete")}
        may["direct"] = may["change"] or self.is_own(request, obj)
        common = {"opts": self.opts, "original": obj, "title": str(obj), "may": may}
        return live_page(request, template, {**self.admin_site.each_context(request), **common, **context}, topics)


class RecordAdmin(HarnessAdmin):
    """For the very large tables that Harness writes. Their rows are not edited, counted or re-sorted."""

    paginator = InfinitePaginator
    show_full_result_count = False
    ordering: ClassVar[tuple[str, ...]] = ("-pk",)
    sortable_by = ()

    def has_add_permission(self, request: HttpRequest) -> bool:
        return False

    def has_delete_permission(self, request: HttpRequest, obj: Any = None) -> bool:
        return False

    def show(self, request: HttpRequest, obj: Any) -> HttpResponse:
        """The object's page, in place of a form."""
        raise NotImplementedError

    def change_view(self, request: HttpRequest, object_id: str, *args: Any, **kwargs: Any) -> HttpResponse:
        if request.method == "POST":
            raise PermissionDenied
        try:
            return self.show(request, self.object_for(request, object_id))
        except Http404:
            gone: HttpResponse = self._get_obj_does_not_exist_redirect(request, self.opts, object_id)
            return gone


class OwnerOnly:
    """For models that a user could use to gain any other permission. Only a superuser changes them."""

    def has_add_permission(self, request: Any) -> bool:
        return bool(request.user.is_superuser)

    def has_change_permission(self, request: Any, obj: Any = None) -> bool:
        return bool(request.user.is_superuser)

    def has_delete_permission(self, request: Any, obj: Any = None) -> bool:
        return bool(request.user.is_superuser)
