"""Model providers. A wire is a protocol, an endpoint is a server that uses one, and quirks are a model's deviations."""

from conversations.providers.base import (
    ContextOverflow,
    OnDelta,
    OnEstimate,
    OnLost,
    ProviderError,
    Reply,
    Request,
    RequestRefused,
    ToolSpec,
    Wire,
)
from conversations.providers.chat import ChatWire
from conversations.providers.endpoints import Endpoint, endpoint_add
from conversations.providers.failures import Failure
from conversations.providers.messages import MessagesWire
from conversations.providers.model import Model
from conversations.providers.resolve import model_name_check, model_resolve, models_configured, warm_up
from conversations.providers.responses import ResponsesWire
from conversations.providers.server_info import ServerInfo, server_info_get

__all__ = [
    "ChatWire",
    "ContextOverflow",
    "Endpoint",
    "Failure",
    "MessagesWire",
    "Model",
    "OnDelta",
    "OnEstimate",
    "OnLost",
    "ProviderError",
    "Reply",
    "Request",
    "RequestRefused",
    "ResponsesWire",
    "ServerInfo",
    "ToolSpec",
    "Wire",
    "endpoint_add",
    "model_name_check",
    "model_resolve",
    "models_configured",
    "server_info_get",
    "warm_up",
]
