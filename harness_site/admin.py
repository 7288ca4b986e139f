"""Keys, users and groups."""

from typing import Any

from django import forms
from django.contrib import admin
from django.contrib.auth import admin as auth_admin
from django.contrib.auth.models import Group, Permission, User
from django.http import HttpRequest, HttpResponse
from unfold import forms as unfold_forms
from unfold.admin import ModelAdmin
from unfold.widgets import UnfoldAdminCheckboxSelectMultipleWidget

from harness_site.auth.caller import TOKEN_SCOPES, Scope
from harness_site.auth.keys import key_create, key_revoke
from harness_site.models import ApiKey
from harness_site.ui import markup
from harness_site.ui.base import OwnerOnly, RecordAdmin, verb
from harness_site.ui.callers import caller_of
from harness_site.ui.columns import moment_column
from harness_site.ui.forms import FormAdmin
from harness_site.ui.permissions import permission_choices, permission_gaps
from harness_site.ui.submissions import fingerprint, submission_of

SCOPES = {
    Scope.RUNS_READ: "read runs and conversations",
    Scope.RUNS_WRITE: "start and direct runs",
    Scope.TOOLS_CALL: "call tools and recipes",
    Scope.APPROVE: "answer approvals (never for a model)",
    Scope.ADMIN: "everything, even runs outside the sandbox",
}


class KeyForm(forms.ModelForm):  # type: ignore[type-arg]
    allowed = forms.TypedMultipleChoiceField(
        label="Scopes",
        coerce=Scope,
        choices=[(scope.value, f"{scope}: {meaning}") for scope, meaning in SCOPES.items()],
        initial=sorted(TOKEN_SCOPES),
        widget=UnfoldAdminCheckboxSelectMultipleWidget,
    )

    def validate_unique(self) -> None:
        """Skipped: the service checks this, and can distinguish a repeated request from a duplicate name."""


@admin.register(ApiKey)
class KeyAdmin(OwnerOnly, RecordAdmin):
    form = KeyForm
    fields = ("name", "allowed", "tenant")
    list_display = ("name", "state", "scope_list", "tenant", "created")
    created = moment_column("created_at", "created")
    search_fields = ("name",)

    def has_delete_permission(self, request: HttpRequest, obj: Any = None) -> bool:
        return False  # A revoked key keeps its name.

    @admin.display(description="status")
    def state(self, key: ApiKey) -> str:
        return markup.pill("revoked" if key.revoked_at else "live")

    @admin.display(description="scopes")
    def scope_list(self, key: ApiKey) -> str:
        return ", ".join(sorted(key.scopes))

    def store(self, request: HttpRequest, form: Any) -> ApiKey:
        name, scopes, tenant = (form.cleaned_data[field] for field in self.fields)
        # After a double click the browser shows only the second response, so that response must contain the key too.
        random = fingerprint("key", submission) if (submission := submission_of(request)) else ""
        secret = key_create(caller=caller_of(request), name=name, scopes=scopes, tenant=tenant, random=random)
        request.__dict__["secret"] = secret
        return ApiKey.objects.get(name=name)

    def response_add(self, request: HttpRequest, key: ApiKey, *args: Any) -> HttpResponse:
        # No redirect: a message would put the secret in a cookie.
        return self.show(request, key)

    def show(self, request: HttpRequest, key: ApiKey) -> HttpResponse:
        scopes = {scope: meaning for scope, meaning in SCOPES.items() if scope in key.scopes}
        return self.page(request, key, "harness/key.html", scopes=scopes, secret=getattr(request, "secret", ""))

    @verb("change", "Revoked.")
    def revoke(self, request: HttpRequest, key: ApiKey) -> None:
        key_revoke(caller=caller_of(request), name=key.name)


admin.site.unregister([User, Group])


class PermissionsAdmin(OwnerOnly, ModelAdmin, FormAdmin):  # type: ignore[misc]
    """For users and groups."""

    actions = None

    def edited(self, obj: Any) -> Any:
        values = forms.model_to_dict(obj, exclude=("password", "last_login"))
        return {name: sorted(map(str, value)) if isinstance(value, list) else value for name, value in values.items()}

    def formfield_for_manytomany(self, *args: Any, **kwargs: Any) -> Any:
        field = super().formfield_for_manytomany(*args, **kwargs, widget=UnfoldAdminCheckboxSelectMultipleWidget)
        if field and field.queryset is not None and field.queryset.model is Permission:
            field.choices = permission_choices()
        return field


@admin.register(User)
class UserAdmin(auth_admin.UserAdmin, PermissionsAdmin):  # type: ignore[type-arg,misc]
    list_display = ("username", "email", "is_active", "is_staff", "is_superuser", "last_login")
    readonly_fields = ("last_login", "date_joined")
    form = unfold_forms.UserChangeForm
    add_form = unfold_forms.UserCreationForm
    change_password_form = unfold_forms.AdminPasswordChangeForm

    def add_view(self, request: HttpRequest, form_url: str = "", extra_context: Any = None) -> Any:
        """Skip Django's transaction, inside which a repeated request would never see the first request finish."""
        return self._add_view(request, form_url, extra_context)

    def save_related(self, request: HttpRequest, form: Any, *args: Any, **kwargs: Any) -> None:
        super().save_related(request, form, *args, **kwargs)
        for gap in permission_gaps(form.instance.get_all_permissions()):
            self.message_user(request, gap, "warning")


@admin.register(Group)
class GroupAdmin(auth_admin.GroupAdmin, PermissionsAdmin):
    pass
