from typing import Any

from django.db import models

from harness_site.fields import EncryptedField


class VaultEntry(models.Model):
    """One secret of one app."""

    app = models.CharField(max_length=255)
    key = models.CharField(max_length=200)
    value: EncryptedField[Any] = EncryptedField()
    updated_at = models.DateTimeField(auto_now=True)

    class Meta:
        constraints = [models.UniqueConstraint(fields=["app", "key"], name="vault_entry_key")]
        verbose_name_plural = "vault entries"

    def __str__(self) -> str:
        return f"{self.app}: {self.key}"
