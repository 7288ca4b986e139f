"""What an exception from the MCP SDK says about the server. Slow to import."""

import httpx2
import mcp_types as types
from mcp.client.oauth import AuthorizationRequiredError, OAuthError
from mcp.shared.exceptions import ConnectionClosedError, MCPError, RequestTimeoutError
from pydantic import ValidationError

from harness_site.text import clean
from mcp_gateway.apps.app import Failure
from mcp_gateway.apps.output_reader import UNREADABLE
from mcp_gateway.apps.transports import Refused, Unreadable


def failure_of(error: BaseException) -> Failure:
    while isinstance(error, BaseExceptionGroup):
        error = error.exceptions[0]
    if isinstance(error, ConnectionClosedError) and error.__cause__:
        error = error.__cause__
    match error:
        case Failure():
            return error
        case TimeoutError() | RequestTimeoutError():
            return Failure("timeout")
        case AuthorizationRequiredError():
            return Failure(
                "unauthorized", "it asks for a sign-in", status=401, needs_sign_in=True, challenge=error.challenge
            )
        case OAuthError():
            return Failure("unauthorized", f"the sign-in failed ({error})", status=401)
        case Refused(status=401 | 403):
            return Failure("unauthorized", f"it answered HTTP {error.status}", status=error.status)
        case Refused():
            # The protocol specifies 404 for a session that was lost in a restart. Many servers send 400.
            is_lost = error.status in (400, 404) and "mcp-session-id" in error.request.headers
            return Failure("server_error", error.body or str(error), status=error.status, undelivered=is_lost)
        case Unreadable():
            return Failure("invalid_response", str(error))
        case httpx2.ConnectError() | httpx2.ConnectTimeout() | httpx2.ProxyError():
            return Failure("app_unreachable", f"cannot connect ({error or 'timed out'})", undelivered=True)
        case ConnectionClosedError() | httpx2.HTTPError() | OSError():
            return Failure("app_unreachable", "the connection was lost")
        case MCPError() if error.code == types.PARSE_ERROR:
            return Failure(
                "invalid_response", error.message if error.data == UNREADABLE else "it is not valid JSON-RPC"
            )
        case MCPError():
            return Failure("server_error", clean(error.message), data=error.data)
        case ValidationError():
            first = error.errors()[0]
            return Failure("invalid_response", f"{'.'.join(map(str, first['loc']))}: {first['msg']}")
    return Failure("invalid_response", str(error) or type(error).__name__)
