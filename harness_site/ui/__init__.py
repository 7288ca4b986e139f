"""The shared parts of the admin. A command imports only this module, so it must stay light."""

from collections.abc import Callable

from django.apps import AppConfig
from django.contrib.admin.apps import SimpleAdminConfig
from django.http import HttpRequest, HttpResponse

View = Callable[[HttpRequest], HttpResponse]

# Unfold's Alpine evaluates its attributes, and its templates have style attributes. No inline script runs.
POLICY = (
    "default-src 'none'; script-src 'self' 'unsafe-eval'; style-src 'self'; style-src-attr 'unsafe-inline'; "
    "img-src 'self' data:; font-src 'self'; connect-src 'self'; form-action 'self'; base-uri 'none'; "
    "frame-ancestors 'none'"
)


class UnfoldConfig(AppConfig):
    """Replaces Unfold's own configs, which import its site, forms and widgets at each start."""

    name = "unfold"


class AdminConfig(SimpleAdminConfig):
    default_site = "harness_site.ui.site.Site"


def content_security_policy(get_response: View) -> View:
    def middleware(request: HttpRequest) -> HttpResponse:
        response = get_response(request)
        response["Content-Security-Policy"] = POLICY
        return response

    return middleware
