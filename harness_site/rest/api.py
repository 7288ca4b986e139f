"""What every DRF view shares: keys, JSON, errors, and `endpoint`, which types a view by its annotations."""

import logging
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, get_type_hints

import msgspec
from django.http import HttpRequest, HttpResponse, HttpResponseBase
from django.views.decorators.csrf import csrf_exempt
from rest_framework import authentication, exceptions, negotiation, renderers
from rest_framework.request import Request
from rest_framework.response import Response

from harness_site.auth.caller import Caller
from harness_site.auth.keys import callers
from harness_site.db import outage_error
from harness_site.errors import HarnessError, NotFound, internal_error
from harness_site.schemas import parser_for
from harness_site.text import clean, json_decode

logger = logging.getLogger(__name__)


class KeyAuthentication(authentication.BaseAuthentication):
    def authenticate(self, request: Request) -> tuple[None, Caller]:
        caller = callers.get(request.META.get("HTTP_AUTHORIZATION", ""))
        return None, caller.in_trace(request.META.get("HTTP_TRACEPARENT"))


class JsonRenderer(renderers.BaseRenderer):
    media_type = "application/json"
    format = "json"
    charset = None

    def render(self, data: Any, accepted_media_type: str | None = None, renderer_context: Any = None) -> bytes:
        return b"" if data is None else msgspec.json.encode(data)


class AlwaysJson(negotiation.BaseContentNegotiation):
    """There is one format, so `Accept` is ignored. So is `Content-Type`, since `endpoint` reads the body."""

    def select_renderer(self, request: Request, renderers: Any, format_suffix: str | None = None) -> Any:
        return renderers[0], renderers[0].media_type


def handle_exception(error: Exception, context: Any) -> Response:
    if isinstance(error, exceptions.APIException):
        return Response(HarnessError(str(error.detail), code=error.default_code).as_json(), error.status_code)
    error = outage_error(error) or error
    if not isinstance(error, HarnessError):
        logger.error("%s %s failed", context["request"].method, context["request"].path, exc_info=error)
        error = internal_error()
    return Response(error.as_json(), error.status, headers=error.headers)


@csrf_exempt
def no_such_route(request: HttpRequest) -> HttpResponse:
    error = NotFound(f"There is no route {request.path}. /v1/schema lists them; none ends in a slash.")
    return HttpResponse(msgspec.json.encode(error.as_json()), status=404, content_type="application/json")


@dataclass(frozen=True)
class Signature:
    """What the OpenAPI schema says of an endpoint."""

    body: Any
    query: Any
    returns: Any
    status: int
    media_type: str


def endpoint(status: int = 200, media_type: str = "application/json") -> Callable[[Callable[..., Any]], Any]:
    """Make an `APIView` method of `def post(self, caller, some_id, body: Struct, query: Struct) -> Struct`."""

    def decorate(method: Callable[..., Any]) -> Any:
        hints = get_type_hints(method)
        parse_body, parse_query = (parser_for(hints[name]) if name in hints else None for name in ("body", "query"))

        def handle(view: Any, request: Request, **arguments: Any) -> HttpResponseBase:
            arguments = {name: clean(value) for name, value in arguments.items()}
            if parse_body:
                arguments["body"] = parse_body(json_decode(request.body) if request.body else {})
            if parse_query:
                given = request.query_params.dict().items()
                arguments["query"] = parse_query({name: clean(str(value)) for name, value in given if value})
            result = method(view, request.auth, **arguments)
            return result if isinstance(result, HttpResponseBase) else Response(result, status)

        handle.__doc__ = method.__doc__
        signature = Signature(hints.get("body"), hints.get("query"), hints["return"], status, media_type)
        handle.signature = signature  # type: ignore[attr-defined]
        return handle

    return decorate


def described_only(
    description: str, *, query: Any = None, returns: Any = None, media_type: str = "application/json"
) -> Any:
    """Adds a route to the OpenAPI schema. A consumer serves that route, before Django sees it."""

    def handle(view: Any, request: Request, **arguments: Any) -> HttpResponse:
        return no_such_route(request._request)

    handle.__doc__ = description
    handle.signature = Signature(None, query, returns, 200, media_type)  # type: ignore[attr-defined]
    return handle


class PageQuery(msgspec.Struct, kw_only=True, forbid_unknown_fields=True):
    limit: int = 50
    cursor: str = ""
