from django.db import models
from django.utils import timezone

from harness_site.fields import StructField
from runs.models.run import Run
from runs.workspace.changes.versions import Version


class FileChange(models.Model):
    """A file before and after one run's unbroken series of changes to it. A folder's path ends in a slash."""

    run = models.ForeignKey(Run, models.CASCADE, related_name="file_changes")
    path = models.TextField(db_index=True, help_text="Absolute, since a subagent's workspace may be another folder.")
    before: StructField[Version | None] = StructField(Version, null=True)
    after: StructField[Version | None] = StructField(Version, null=True)
    doubt = models.BooleanField(default=False, help_text="Someone else may have made it.")
    undone = models.BooleanField(default=False)
    began_at = models.DateTimeField(null=True, help_text="Unknown for what a scan found.")
    updated_at = models.DateTimeField(default=timezone.now, db_index=True)
    before_data = models.BinaryField(help_text="Only in rows of 1.0.0, compressed. Contents are now kept in files.")
    after_data = models.BinaryField(help_text="Only in rows of 1.0.0, compressed. Contents are now kept in files.")

    class Meta:
        default_permissions = ()

    def __str__(self) -> str:
        return self.path


class ChangeNote(models.Model):
    """A commit that a run made, or a path whose change could not be recorded."""

    class Kind(models.TextChoices):
        COMMIT = "commit"
        REPLACED_COMMIT = "replaced_commit"
        NOT_CAPTURED = "not_captured"

    run = models.ForeignKey(Run, models.CASCADE, related_name="change_notes", db_index=False)
    kind = models.CharField(max_length=16, choices=Kind, default=Kind.NOT_CAPTURED)
    subject = models.TextField(help_text="The commit's hash, or the absolute path.")
    text = models.TextField(help_text="The commit's first line, or the reason.")

    class Meta:
        default_permissions = ()
        constraints = [models.UniqueConstraint(fields=["run", "subject"], name="one_note_a_subject")]

    def __str__(self) -> str:
        return self.subject


class ChangeLog(models.Model):
    """How far a command's log of writes has been stored, so that nothing is stored twice after a crash."""

    name = models.CharField(primary_key=True, max_length=32)
    run = models.ForeignKey(Run, models.CASCADE, related_name="change_logs")
    position = models.PositiveBigIntegerField()

    class Meta:
        default_permissions = ()

    def __str__(self) -> str:
        return self.name
