from typing import Any

from django.db import migrations, models


class Lengthen(migrations.AlterField):
    """SQLite has no limit on a text's length, and would rebuild every table that refers to this one."""

    def database_forwards(self, app_label: str, schema_editor: Any, from_state: Any, to_state: Any) -> None:
        if schema_editor.connection.vendor != "sqlite":
            super().database_forwards(app_label, schema_editor, from_state, to_state)


class Migration(migrations.Migration):
    dependencies = [("conversations", "0004_characters")]

    operations = [
        Lengthen("conversation", "id", models.CharField(max_length=200, primary_key=True, serialize=False)),
        Lengthen("conversation", "forked_from", models.CharField(blank=True, editable=False, max_length=200)),
        migrations.AddField("conversation", "delete_at", models.DateTimeField(editable=False, null=True)),
        migrations.AddIndex(
            "conversation",
            models.Index(condition=models.Q(delete_at__isnull=False), fields=["delete_at"], name="conversation_hidden"),
        ),
    ]
