from django.db import models

from harness_site.auth.caller import DEFAULT_TENANT


class Workspace(models.Model):
    """A folder in and under which runs may work."""

    name = models.CharField(max_length=255, unique=True)
    path = models.TextField(unique=True)
    tenant = models.SlugField(max_length=64, default=DEFAULT_TENANT)
    shared = models.BooleanField(default=False, help_text="Every tenant may work here.")
    read_paths = models.TextField(blank=True, help_text="More that its sandbox may read: one path a line.")
    write_paths = models.TextField(blank=True, help_text="More that its sandbox may write: one path a line.")
    variables = models.TextField(
        blank=True, help_text="For its commands, one a line: NAME=value, or NAME to pass on the daemon's."
    )
    created_at = models.DateTimeField(auto_now_add=True)

    class Meta:
        ordering = ["name"]

    def __str__(self) -> str:
        return self.name


class AllowedHost(models.Model):
    """A host or a local port that commands and `fetch` reach without asking."""

    tenant = models.SlugField(max_length=64, default=DEFAULT_TENANT)
    host = models.CharField(max_length=270, help_text="example.com, *.example.com, example.com:22 or localhost:5432.")
    workspace = models.TextField(blank=True, help_text="For runs in and under this folder. Empty: for all.")
    given_by = models.CharField(max_length=160)
    created_at = models.DateTimeField(auto_now_add=True)

    class Meta:
        ordering = ["host", "workspace"]
        constraints = [models.UniqueConstraint(fields=["tenant", "host", "workspace"], name="one_allowed_host")]

    def __str__(self) -> str:
        return self.host
