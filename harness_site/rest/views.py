from functools import cache
from typing import Any

from rest_framework.views import APIView

from harness_site.auth.caller import Caller
from harness_site.rest.api import endpoint


class SchemaApi(APIView):
    @endpoint()
    def get(self, caller: Caller) -> dict[str, Any]:
        """This API, as OpenAPI 3.1."""
        return _schema()


@cache
def _schema() -> dict[str, Any]:
    from drf_spectacular.generators import SchemaGenerator

    schema: dict[str, Any] = SchemaGenerator().get_schema(public=True)
    return schema
