"""How the admin handles a model's form: a submission applies once, is refused if stale, and keeps typed text."""

from typing import Any

from django import forms
from django.contrib import admin, messages
from django.contrib.admin.utils import unquote
from django.http import HttpRequest
from django.shortcuts import redirect

from harness_site.errors import Conflict, HarnessError
from harness_site.ui.markup import url_of
from harness_site.ui.submissions import fingerprint, once

VERSION_FIELD = "seen_version"
CHANGED_MEANWHILE = "changed_meanwhile"


class FormAdmin(admin.ModelAdmin):  # type: ignore[type-arg]
    """Unlike Django's admin, has no transaction around a whole form: services open their own, and some wait."""

    error_fields: dict[str, str] = {}
    """The field beside which each of a service's error codes is shown."""

    def edited(self, obj: Any) -> Any:
        """The values that the object's form overwrites. The form is refused if they changed after it was opened."""
        return [field.value_from_object(obj) for field in self.opts.concrete_fields]

    def changeform_view(self, request: HttpRequest, *args: Any, **kwargs: Any) -> Any:
        return once(request, lambda: self._form_view(request, *args, **kwargs))

    def _form_view(self, request: HttpRequest, *args: Any, **kwargs: Any) -> Any:
        try:
            return self._changeform_view(request, *args, **kwargs)  # type: ignore[attr-defined]
        except (HarnessError, forms.ValidationError) as refusal:
            # Run the view again, so that the form is shown as it was typed, with the service's error.
            request.__dict__["refusal"] = refusal
            return self._changeform_view(request, *args, **kwargs)  # type: ignore[attr-defined]

    def delete_view(self, request: HttpRequest, object_id: str, extra_context: Any = None) -> Any:
        try:
            return self._delete_view(request, object_id, extra_context)  # type: ignore[attr-defined]
        except HarnessError as refusal:
            messages.error(request, refusal.message)
            return redirect(url_of(self.model, pk=unquote(object_id)))

    def get_form(self, request: HttpRequest, obj: Any = None, change: bool = False, **options: Any) -> Any:
        # Before the form writes what was typed into the object.
        if change:
            request.__dict__["version"] = fingerprint("version", self.edited(obj))
        form_class = super().get_form(request, obj, change, **options)
        if not (refusal := getattr(request, "refusal", None)):
            return form_class

        def clean(form: forms.Form) -> None:
            if isinstance(refusal, forms.ValidationError):
                raise refusal
            field = refusal.details.get("field") or self.error_fields.get(refusal.code)
            form.add_error(field if field in form.fields else None, refusal.message)

        return type(form_class.__name__, (form_class,), {"clean": clean})

    def save_form(self, request: HttpRequest, form: Any, change: bool) -> Any:
        if not form.is_valid():  # Django also calls this for a form with errors.
            return form.instance
        if change and request.POST.get(VERSION_FIELD) not in (None, request.__dict__["version"]):
            raise Conflict(
                f"Nothing was saved: this {self.opts.verbose_name} has changed since you opened it. Look at it in "
                "another tab, or save again to replace it with what is below.",
                code=CHANGED_MEANWHILE,
            )
        return self.store(request, form)

    def store(self, request: HttpRequest, form: Any) -> Any:
        """The object of a valid form."""
        return form.save(commit=False)

    def render_change_form(self, request: HttpRequest, context: dict[str, Any], *args: Any, **kwargs: Any) -> Any:
        if (version := getattr(request, "version", "")) and self.has_change_permission(request):
            # A form with errors keeps its old version, unless the error is that the object has a newer version.
            is_warned = getattr(getattr(request, "refusal", None), "code", "") == CHANGED_MEANWHILE
            _version_add(context["adminform"], version if is_warned else request.POST.get(VERSION_FIELD, version))
        context.update(show_save_and_add_another=False, show_save_and_continue=False)
        return super().render_change_form(request, context, *args, **kwargs)


def _version_add(admin_form: Any, version: str) -> None:
    form = admin_form.form
    form.fields[VERSION_FIELD] = forms.CharField(required=False, widget=forms.HiddenInput, initial=version)
    form.data = form.data.copy()
    form.data[VERSION_FIELD] = version
    (title, options), *rest = admin_form.fieldsets
    admin_form.fieldsets = [(title, {**options, "fields": (VERSION_FIELD, *options["fields"])}), *rest]
