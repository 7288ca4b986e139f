"""Let drf-spectacular read `endpoint` signatures."""

from typing import Any

import msgspec
from drf_spectacular.extensions import OpenApiAuthenticationExtension
from drf_spectacular.openapi import AutoSchema
from drf_spectacular.plumbing import ResolvedComponent
from drf_spectacular.utils import OpenApiParameter, OpenApiResponse

from harness_site.schemas import schema_of


class ErrorDetail(msgspec.Struct):
    code: str
    message: str


class Error(msgspec.Struct):
    error: ErrorDetail


class BearerKey(OpenApiAuthenticationExtension):
    target_class = "harness_site.rest.api.KeyAuthentication"
    name = "key"

    def get_security_definition(self, auto_schema: AutoSchema) -> dict[str, str]:
        return {"type": "http", "scheme": "bearer"}


class StructSchema(AutoSchema):
    @property
    def _signature(self) -> Any:
        return getattr(self.view, self.method.lower()).signature

    def _schema(self, kind: Any) -> dict[str, Any]:
        (schema,), components = msgspec.json.schema_components([kind], ref_template="#/components/schemas/{name}")
        for name, component in components.items():
            self.registry.register_on_missing(ResolvedComponent(name, ResolvedComponent.SCHEMA, component, name))
        return schema

    def get_operation_id(self) -> str:
        return f"{type(self.view).__name__.removesuffix('Api')}.{self.method.lower()}"

    def get_override_parameters(self) -> list[Any]:
        schema = schema_of(self._signature.query) if self._signature.query else {}
        return [
            OpenApiParameter(name, field, required=name in schema.get("required", ()))
            for name, field in schema.get("properties", {}).items()
        ]

    def get_request_serializer(self) -> Any:
        return {"application/json": self._schema(self._signature.body)} if self._signature.body else None

    def get_response_serializers(self) -> Any:
        signature = self._signature
        is_typed = signature.media_type in ("application/json", "text/event-stream")
        success = self._schema(signature.returns) if is_typed else {"type": "string"}
        return {
            (signature.status, signature.media_type): None if signature.status == 204 else success,
            "default": OpenApiResponse(self._schema(Error), "The request was refused; the message says why."),
        }
