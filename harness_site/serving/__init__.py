"""From a socket to a handler: the two servers, what they admit, and the consumers. `asgi.py` has the routes."""
