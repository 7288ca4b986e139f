"""Links to the run or job that asked for something."""

from collections.abc import Iterable

from django.apps import apps
from django.http import HttpRequest
from django.utils.html import format_html

from harness_site.ui.markup import url_of

_MODELS = {"run_": "runs.Run", "job_": "recipes.Job"}


def asker_urls(request: HttpRequest, ids: Iterable[str]) -> dict[str, str]:
    """URLs for the ids whose page this user may see. Connections, and calls that never became jobs, have no page."""
    urls: dict[str, str] = {}
    ids = set(ids)
    for prefix, label in _MODELS.items():
        model = apps.get_model(label)
        if request.user.has_perm(f"{model._meta.app_label}.view_{model._meta.model_name}"):
            stored = model.objects.filter(id__in=[id for id in ids if id.startswith(prefix)])
            urls |= {id: url_of(model, pk=id) for id in stored.values_list("id", flat=True)}
    return urls


def link(url: str | None, label: str) -> str:
    return format_html('<a class="link" href="{}">{}</a>', url, label) if url else label


def asker_link(request: HttpRequest, asked_by: str) -> str:
    return link(asker_urls(request, [asked_by]).get(asked_by), asked_by)
