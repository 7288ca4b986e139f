import django.core.validators
import django.db.models.deletion
import django.utils.timezone
from django.db import migrations, models

import harness_site.fields


class Migration(migrations.Migration):
    initial = True

    dependencies = []

    operations = [
        migrations.CreateModel(
            name="Conversation",
            fields=[
                ("id", models.CharField(max_length=128, primary_key=True, serialize=False)),
                ("tenant", models.CharField(default="default", editable=False, max_length=64)),
                ("title", models.CharField(blank=True, max_length=200)),
                ("forked_from", models.CharField(blank=True, editable=False, max_length=128)),
                ("created_at", models.DateTimeField(default=django.utils.timezone.now, editable=False)),
                ("updated_at", models.DateTimeField(default=django.utils.timezone.now, editable=False)),
            ],
            options={
                "indexes": [
                    models.Index(fields=["tenant", "updated_at", "id"], name="conversation_tenant_recent"),
                    models.Index(fields=["updated_at", "id"], name="conversation_recent"),
                ],
            },
        ),
        migrations.CreateModel(
            name="Price",
            fields=[
                ("id", models.BigAutoField(auto_created=True, primary_key=True, serialize=False, verbose_name="ID")),
                (
                    "model",
                    models.CharField(
                        help_text="As a run names it: name or provider/name.", max_length=200, unique=True
                    ),
                ),
                (
                    "input_usd",
                    models.FloatField(
                        blank=True,
                        help_text="US dollars for a million tokens. 0 for a model that is free.",
                        null=True,
                        validators=[django.core.validators.MinValueValidator(0)],
                        verbose_name="input",
                    ),
                ),
                (
                    "output_usd",
                    models.FloatField(
                        blank=True,
                        help_text="US dollars for a million tokens.",
                        null=True,
                        validators=[django.core.validators.MinValueValidator(0)],
                        verbose_name="output",
                    ),
                ),
                (
                    "cache_read_usd",
                    models.FloatField(
                        blank=True,
                        help_text="Default: the input price.",
                        null=True,
                        validators=[django.core.validators.MinValueValidator(0)],
                        verbose_name="cache read",
                    ),
                ),
                (
                    "cache_write_usd",
                    models.FloatField(
                        blank=True,
                        help_text="Default: the input price.",
                        null=True,
                        validators=[django.core.validators.MinValueValidator(0)],
                        verbose_name="cache write",
                    ),
                ),
                (
                    "context_window",
                    models.PositiveIntegerField(
                        blank=True,
                        help_text="In tokens.",
                        null=True,
                        validators=[django.core.validators.MinValueValidator(1000)],
                    ),
                ),
            ],
            options={
                "constraints": [
                    models.CheckConstraint(
                        condition=models.Q(
                            models.Q(("input_usd__isnull", False), ("output_usd__isnull", False)),
                            models.Q(
                                ("cache_read_usd", None),
                                ("cache_write_usd", None),
                                ("input_usd", None),
                                ("output_usd", None),
                            ),
                            _connector="OR",
                        ),
                        name="price_is_whole",
                        violation_error_message="Give both the input and the output price, or no price at all.",
                    )
                ],
            },
        ),
        migrations.CreateModel(
            name="Message",
            fields=[
                ("id", models.BigAutoField(auto_created=True, primary_key=True, serialize=False, verbose_name="ID")),
                ("run_id", models.CharField(blank=True, db_index=True, max_length=40)),
                ("role", models.CharField(max_length=9)),
                ("content", models.TextField(blank=True)),
                ("details", harness_site.fields.StructField(editable=False)),
                ("created_at", models.DateTimeField(default=django.utils.timezone.now)),
                (
                    "conversation",
                    models.ForeignKey(
                        on_delete=django.db.models.deletion.CASCADE,
                        related_name="messages",
                        to="conversations.conversation",
                    ),
                ),
            ],
            options={
                "indexes": [
                    models.Index(
                        condition=models.Q(("role", "summary")), fields=["conversation", "id"], name="summaries"
                    )
                ],
            },
        ),
    ]
