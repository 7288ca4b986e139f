"""The errors that services raise. Each transport translates them in one place."""

from typing import Any


class HarnessError(Exception):
    """A failure whose message can be shown to a person or a model, and says what to do next."""

    status = 500
    code = "internal_error"
    headers: dict[str, str] = {}
    blocks: tuple[dict[str, Any], ...] = ()
    """Images and resources that came with an app's failure."""

    def __init__(self, message: str, *, code: str | None = None, **details: Any) -> None:
        super().__init__(message)
        self.message = message
        self.code = code or self.code
        self.details = details

    def as_json(self) -> dict[str, Any]:
        return {"error": {"code": self.code, "message": self.message, **self.details}}


class Invalid(HarnessError):
    status = 400
    code = "invalid_request"


class Unauthorized(HarnessError):
    status = 401
    code = "unauthorized"
    headers = {"WWW-Authenticate": "Bearer"}


class Forbidden(HarnessError):
    status = 403
    code = "forbidden"


class NotFound(HarnessError):
    status = 404
    code = "not_found"


class MethodNotAllowed(HarnessError):
    status = 405
    code = "method_not_allowed"


class Conflict(HarnessError):
    status = 409
    code = "conflict"


class TooLarge(HarnessError):
    status = 413
    code = "too_large"


class Busy(HarnessError):
    status = 429
    code = "busy"


class Unavailable(HarnessError):
    status = 503
    code = "unavailable"


def internal_error() -> HarnessError:
    """The error that a caller sees for a bug. The traceback goes only to the log."""
    return HarnessError("Harness hit an internal error. Its log has the details.")
