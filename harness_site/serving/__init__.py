"""From a socket to a handler: the two servers, their limits, and the consumers. `asgi.py` has the routes."""

from collections.abc import Awaitable, Callable

Application = Callable[..., Awaitable[None]]
