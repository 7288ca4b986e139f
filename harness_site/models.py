from django.db import models

from harness_site.auth.caller import DEFAULT_TENANT, Scope
from harness_site.fields import StructField


class ApiKey(models.Model):
    # A revoked key keeps its name, so that a new key cannot inherit its grants.
    name = models.SlugField(max_length=64, unique=True)
    digest = models.CharField(max_length=64, unique=True, editable=False)
    scopes: StructField[frozenset[Scope]] = StructField(frozenset[Scope])
    tenant = models.SlugField(max_length=64, default=DEFAULT_TENANT)
    created_at = models.DateTimeField(auto_now_add=True)
    revoked_at = models.DateTimeField(null=True, editable=False)

    class Meta:
        verbose_name = "API key"

    def __str__(self) -> str:
        return self.name


class LoginLink(models.Model):
    digest = models.CharField(max_length=64, primary_key=True)
    expires_at = models.DateTimeField()

    class Meta:
        default_permissions = ()

    def __str__(self) -> str:
        return f"login link until {self.expires_at}"


class LoginAttempt(models.Model):
    """A sign-in with a password that was wrong, or is still being checked."""

    # A digest, since people type their password into the wrong field.
    name_digest = models.CharField(max_length=64, db_index=True)
    expires_at = models.DateTimeField()

    class Meta:
        default_permissions = ()

    def __str__(self) -> str:
        return f"login attempt until {self.expires_at}"


class Wakeup(models.Model):
    """Passes wake-ups between processes that share a database."""

    origin = models.CharField(max_length=40)
    topics = models.TextField()

    class Meta:
        default_permissions = ()

    def __str__(self) -> str:
        return self.topics


class HomeMark(models.Model):
    """A single row that links a database on a server to the home that holds its secrets."""

    digest = models.CharField(max_length=64)

    class Meta:
        default_permissions = ()

    def __str__(self) -> str:
        return self.digest


class Submission(models.Model):
    """An admin form that was submitted a moment ago."""

    digest = models.CharField(max_length=64, primary_key=True)
    led_to = models.TextField(blank=True, help_text="Empty while it is being carried out.")
    expires_at = models.DateTimeField()

    class Meta:
        default_permissions = ()

    def __str__(self) -> str:
        return f"submission until {self.expires_at}"
