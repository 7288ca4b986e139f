"""JSON-RPC as MCP uses it: messages, errors and their bytes."""

from collections.abc import Callable
from typing import Any

import msgspec

from harness_site.errors import HarnessError
from harness_site.text import Json, json_decode, one_line

Send = Callable[[Json], None]

PARSE_ERROR = -32700
INVALID_REQUEST = -32600
METHOD_NOT_FOUND = -32601
INVALID_PARAMS = -32602
INTERNAL_ERROR = -32603
RESOURCE_NOT_FOUND = -32002
HEADER_MISMATCH = -32020
MISSING_CAPABILITY = -32021
UNSUPPORTED_VERSION = -32022


class RpcError(Exception):
    def __init__(self, code: int, message: str, data: Any = None) -> None:
        super().__init__(message)
        self.code, self.message, self.data = code, message, data

    @classmethod
    def of(cls, error: HarnessError, code: int | None = None) -> "RpcError":
        code = code or (INVALID_PARAMS if error.status < 500 else INTERNAL_ERROR)
        return cls(code, error.message, {"code": error.code})

    def response(self, id: Any = None) -> Json:
        """MCP's schemas have no null id: an error that answers no request has no id."""
        error = {"code": self.code, "message": self.message} | ({} if self.data is None else {"data": self.data})
        return {"jsonrpc": "2.0", "id": id, "error": error} if is_id(id) else {"jsonrpc": "2.0", "error": error}


def is_id(value: Any) -> bool:
    return type(value) in (int, str)


def notification(method: str, params: Json | None = None) -> Json:
    return {"jsonrpc": "2.0", "method": method, "params": params or {}}


def decode(data: bytes) -> Any:
    try:
        return json_decode(data)
    except HarnessError as error:
        raise RpcError.of(error, PARSE_ERROR if error.code == "invalid_json" else INVALID_REQUEST) from None


def encode(message: Any) -> bytes:
    return one_line(msgspec.json.encode(message))
