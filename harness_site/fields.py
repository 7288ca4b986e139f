"""Model fields that hold typed values."""

import base64
import functools
import hashlib
from typing import TYPE_CHECKING, Any, Generic, TypeVar

import msgspec
from django.db import models

from harness_site import home
from harness_site.errors import Unavailable
from harness_site.text import json_text

if TYPE_CHECKING:
    from cryptography.fernet import Fernet

T = TypeVar("T")


class StructField(models.Field, Generic[T]):
    """Any type that msgspec knows, stored as JSON text."""

    def __init__(self, kind: type[T] | Any = Any, **options: Any) -> None:
        # The type is left out of migrations, so that they import none of our code.
        self._decoder = msgspec.json.Decoder(kind)
        super().__init__(**{"editable": False, **options})

    if TYPE_CHECKING:

        def __get__(self, instance: Any, owner: Any) -> T: ...  # type: ignore[override]

    def get_internal_type(self) -> str:
        return "TextField"

    def from_db_value(self, value: str | None, *_: object) -> Any:
        return None if value is None else self._decoder.decode(value)

    def get_prep_value(self, value: Any) -> str | None:
        return None if value is None and self.null else json_text(value)


@functools.cache
def _cipher() -> "Fernet":
    from cryptography.fernet import Fernet

    return Fernet(base64.urlsafe_b64encode(hashlib.sha256(home.secret("vault_key").encode()).digest()))


class EncryptedField(StructField[T]):
    """A `StructField` encrypted with the home's `vault_key`, for data that may hold a vault value."""

    def from_db_value(self, value: str | None, *_: object) -> Any:
        from cryptography.fernet import InvalidToken

        try:
            return None if value is None else self._decoder.decode(_cipher().decrypt(value))
        except InvalidToken:
            raise Unavailable(
                f"This database was not encrypted with {home.path('vault_key')}. Restore the original file.",
                code="wrong_vault_key",
            ) from None

    def get_prep_value(self, value: Any) -> str | None:
        text = super().get_prep_value(value)
        return None if text is None else _cipher().encrypt(text.encode()).decode()
