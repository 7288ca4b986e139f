from django.contrib import admin
from django.urls import include, path, re_path
from django.views.generic import RedirectView

from harness_site.auth import login
from harness_site.rest import api, views
from mcp_gateway.admin import sign_in_callback
from runs.api.metrics import MetricsApi

admin.autodiscover()

handler403 = "harness_site.ui.permissions.permission_denied"

urlpatterns = [
    path("v1/", include("runs.api")),
    path("v1/", include("recipes.api")),
    path("v1/", include("mcp_gateway.api")),
    path("v1/schema", views.SchemaApi.as_view()),
    re_path(r"^v1/", api.no_such_route),
    path("metrics", MetricsApi.as_view()),
    path("admin/login/<str:secret>", login.login_by_link, name="login-link"),
    path("admin/oauth/<str:issuer>/callback", sign_in_callback),
    path("admin/", admin.site.urls),
    path("", RedirectView.as_view(url="/admin/")),
]
