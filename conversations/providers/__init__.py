"""Models. A wire is a protocol, an endpoint is a place that speaks one, and quirks are what a model does otherwise."""

from conversations.providers.base import (
    ContextOverflow,
    OnDelta,
    ProviderError,
    Reply,
    Request,
    RequestRefused,
    ToolSpec,
)
from conversations.providers.model import Model
from conversations.providers.resolve import model_resolve, models_configured, warm_up

__all__ = [
    "ContextOverflow",
    "Model",
    "OnDelta",
    "ProviderError",
    "Reply",
    "Request",
    "RequestRefused",
    "ToolSpec",
    "model_resolve",
    "models_configured",
    "warm_up",
]
