"""Where a remote server's sign-in page sends the browser back to."""

from django.contrib import messages
from django.contrib.admin.views.decorators import staff_member_required
from django.contrib.auth.decorators import permission_required
from django.http import HttpRequest, HttpResponse, HttpResponseRedirect

from harness_site.caller import owner
from harness_site.db import on_loop
from harness_site.errors import HarnessError
from mcp_gateway.apps.servers import server_sign_in_finish


@staff_member_required
@permission_required("mcp_gateway.change_server", raise_exception=True)
def sign_in_callback(request: HttpRequest, issuer: str) -> HttpResponse:
    url, session_id = request.build_absolute_uri(), request.session.session_key or ""
    try:
        app = on_loop(server_sign_in_finish(caller=owner(), callback_url=url, session_id=session_id))
    except HarnessError as error:
        messages.error(request, error.message)
        return HttpResponseRedirect("/admin/mcp_gateway/server/")
    if app.error:
        messages.warning(request, f"Signed in, but {app.error}")
    else:
        messages.success(request, f"Signed in to {app.bundle_id}.")
    return HttpResponseRedirect(f"/admin/mcp_gateway/server/{app.server.pk}/status/")
