"""Which of Django's permissions mean something here, and the page for a user who lacks one."""

from collections.abc import Iterable

from django.contrib import admin, messages
from django.contrib.auth.models import Permission
from django.http import HttpRequest, HttpResponse
from django.template.response import TemplateResponse

from harness_site.auth.rights import permission_label

# The permissions that allow something, apart from View. Each maps to the others that it needs.
ACTIONS = {
    "add_run": (),
    "change_run": (),
    "delete_run": ("delete_conversation",),
    "change_approval": (),
    "add_conversation": ("view_conversation",),
    "change_conversation": (),
    "delete_conversation": ("view_conversation", "delete_run"),
    "add_recipe": ("view_recipe",),
    "change_recipe": (),
    "delete_recipe": ("view_recipe",),
    "add_job": ("view_recipe",),
    "change_job": (),
    "add_schedule": ("view_schedule", "add_run"),
    "change_schedule": (),
    "delete_schedule": ("view_schedule",),
    "add_price": (),
    "change_price": (),
    "delete_price": ("view_price",),
    "delete_grant": ("view_grant",),
}


def permission_choices() -> list[tuple[int, str]]:
    views = [f"view_{model._meta.model_name}" for model in admin.site._registry]
    useful = Permission.objects.filter(codename__in=[*ACTIONS, *views]).order_by("content_type__model", "-codename")
    return [(each.pk, _choice(each)) for each in useful]


def _choice(permission: Permission) -> str:
    needs = " and ".join(map(permission_label, ACTIONS.get(permission.codename, ())))
    return permission.name.removeprefix("Can ").capitalize() + (f" (with {needs})" if needs else "")


def permission_gaps(held: Iterable[str]) -> list[str]:
    """A sentence for each held permission that has no effect without another one."""
    names = {name.rpartition(".")[2] for name in held}
    names |= {name.replace("change_", "view_") for name in names}
    return [
        f"“{permission_label(name)}” allows nothing without “{permission_label(need)}”."
        for name in sorted(names)
        for need in ACTIONS.get(name, ())
        if need not in names
    ]


def permission_denied(request: HttpRequest, exception: Exception) -> HttpResponse:
    """With the menu, so that the user can go elsewhere."""
    messages.error(request, "You lack the permission for this. A superuser can give it to you, under Users.")
    context = {**admin.site.each_context(request), "title": "Not allowed"}
    return TemplateResponse(request, "harness/page.html", context, status=403).render()
