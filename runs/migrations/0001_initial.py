import django.db.models.deletion
import django.utils.timezone
from django.db import migrations, models

import harness_site.fields
import runs.models.run


class Migration(migrations.Migration):
    initial = True

    dependencies = [
        ("conversations", "0001_initial"),
    ]

    operations = [
        migrations.CreateModel(
            name="Schedule",
            fields=[
                ("id", models.CharField(editable=False, max_length=40, primary_key=True, serialize=False)),
                ("tenant", models.CharField(editable=False, max_length=64)),
                ("name", models.CharField(max_length=200)),
                ("cron", models.CharField(max_length=200)),
                ("timezone", models.CharField(default="UTC", max_length=64)),
                ("caller", harness_site.fields.StructField(editable=False)),
                ("request", harness_site.fields.StructField(editable=False, null=True)),
                ("recipe", models.CharField(blank=True, max_length=64)),
                ("params", harness_site.fields.EncryptedField(default=dict, editable=False)),
                (
                    "next_at",
                    models.DateTimeField(
                        db_index=True, editable=False, help_text="Empty while it is paused.", null=True
                    ),
                ),
                ("last_at", models.DateTimeField(editable=False, null=True)),
                (
                    "last_id",
                    models.CharField(blank=True, editable=False, help_text="The latest run or job.", max_length=40),
                ),
                (
                    "note",
                    models.TextField(blank=True, editable=False, help_text="Why the latest firing started nothing."),
                ),
                ("created_at", models.DateTimeField(auto_now_add=True)),
            ],
        ),
        migrations.CreateModel(
            name="Workspace",
            fields=[
                ("id", models.BigAutoField(auto_created=True, primary_key=True, serialize=False, verbose_name="ID")),
                ("name", models.CharField(max_length=255, unique=True)),
                ("path", models.TextField(unique=True)),
                ("tenant", models.SlugField(default="default", max_length=64)),
                ("shared", models.BooleanField(default=False, help_text="Every tenant may work here.")),
                (
                    "read_paths",
                    models.TextField(blank=True, help_text="More that its sandbox may read: one path a line."),
                ),
                (
                    "write_paths",
                    models.TextField(blank=True, help_text="More that its sandbox may write: one path a line."),
                ),
                (
                    "variables",
                    models.TextField(
                        blank=True,
                        help_text="For its commands, one a line: NAME=value, or NAME to pass on the daemon's.",
                    ),
                ),
                ("created_at", models.DateTimeField(auto_now_add=True)),
            ],
            options={
                "ordering": ["name"],
            },
        ),
        migrations.CreateModel(
            name="Approval",
            fields=[
                ("id", models.CharField(max_length=40, primary_key=True, serialize=False)),
                ("tenant", models.CharField(max_length=64)),
                ("key", models.CharField(max_length=64)),
                ("asked_by", models.CharField(help_text="The run, job or connection that waits.", max_length=40)),
                ("lineage", models.TextField(blank=True, help_text="The runs that wait with it.")),
                ("call_id", models.CharField(max_length=128)),
                ("tool", models.TextField()),
                ("app", models.TextField(help_text="The bundleId with which the tool's name begins.")),
                ("tier", models.CharField(max_length=16)),
                ("arguments", harness_site.fields.EncryptedField(editable=False)),
                ("reason", models.TextField()),
                (
                    "grant",
                    models.TextField(
                        blank=True, help_text="What a lasting answer allows. Empty if it is asked each time."
                    ),
                ),
                ("fingerprint", models.CharField(blank=True, max_length=64)),
                ("is_remembered", models.BooleanField(default=False, help_text="A plain yes lasts.")),
                (
                    "status",
                    models.CharField(
                        choices=[
                            ("pending", "Pending"),
                            ("approved", "Approved"),
                            ("denied", "Denied"),
                            ("expired", "Expired"),
                            ("withdrawn", "Withdrawn"),
                        ],
                        default="pending",
                        max_length=16,
                    ),
                ),
                ("answer", models.TextField(blank=True, help_text="Why it was denied. The model is told.")),
                ("decided_by", models.CharField(blank=True, max_length=160)),
                ("created_at", models.DateTimeField(default=django.utils.timezone.now)),
                ("expires_at", models.DateTimeField()),
                ("decided_at", models.DateTimeField(null=True)),
            ],
            options={
                "indexes": [
                    models.Index(fields=["status", "id"], name="runs_approv_status_f26d11_idx"),
                    models.Index(fields=["tool", "id"], name="runs_approv_tool_5c991b_idx"),
                ],
                "constraints": [models.UniqueConstraint(fields=("asked_by", "call_id"), name="one_approval_a_call")],
            },
        ),
        migrations.CreateModel(
            name="AuditEntry",
            fields=[
                ("id", models.BigAutoField(auto_created=True, primary_key=True, serialize=False, verbose_name="ID")),
                ("created_at", models.DateTimeField()),
                ("tenant", models.CharField(max_length=64)),
                ("key", models.CharField(max_length=64)),
                ("asked_by", models.CharField(db_index=True, max_length=40)),
                ("tool", models.TextField()),
                ("tier", models.CharField(max_length=16)),
                (
                    "decision",
                    models.CharField(
                        choices=[
                            ("allowed", "Allowed"),
                            ("granted", "Granted"),
                            ("approved", "Approved"),
                            ("denied", "Denied"),
                            ("refused", "Refused"),
                        ],
                        max_length=16,
                    ),
                ),
                ("detail", models.TextField(blank=True)),
            ],
            options={
                "verbose_name": "audit entry",
                "verbose_name_plural": "audit log",
                "indexes": [models.Index(fields=["decision", "id"], name="runs_audite_decisio_aa95a4_idx")],
            },
        ),
        migrations.CreateModel(
            name="DailySpend",
            fields=[
                ("id", models.BigAutoField(auto_created=True, primary_key=True, serialize=False, verbose_name="ID")),
                ("day", models.DateField()),
                ("model", models.CharField(max_length=200)),
                ("cost_usd", models.FloatField()),
                ("tokens", models.PositiveBigIntegerField()),
            ],
            options={
                "default_permissions": (),
                "constraints": [models.UniqueConstraint(fields=("day", "model"), name="one_spend_a_day")],
            },
        ),
        migrations.CreateModel(
            name="Grant",
            fields=[
                ("id", models.CharField(max_length=40, primary_key=True, serialize=False)),
                ("tenant", models.CharField(max_length=64)),
                ("key", models.CharField(max_length=64)),
                ("tool", models.TextField()),
                (
                    "fingerprint",
                    models.CharField(blank=True, help_text="It lapses when the tool's differs.", max_length=64),
                ),
                (
                    "only_for",
                    models.CharField(
                        blank=True, help_text="The run, job or connection that it ends with.", max_length=40
                    ),
                ),
                ("given_by", models.CharField(max_length=160)),
                ("created_at", models.DateTimeField(auto_now_add=True)),
            ],
            options={
                "constraints": [models.UniqueConstraint(fields=("key", "tool", "only_for"), name="one_grant")],
            },
        ),
        migrations.CreateModel(
            name="Run",
            fields=[
                ("id", models.CharField(editable=False, max_length=40, primary_key=True, serialize=False)),
                ("due_at", models.DateTimeField(editable=False, null=True)),
                ("owner", models.CharField(default="", editable=False, max_length=40)),
                ("epoch", models.PositiveIntegerField(default=0, editable=False)),
                ("tenant", models.CharField(max_length=64)),
                ("idempotency_key", models.CharField(blank=True, max_length=200)),
                (
                    "status",
                    models.CharField(
                        choices=[
                            ("queued", "Queued"),
                            ("running", "Running"),
                            ("waiting_for_user", "Waiting For User"),
                            ("waiting_for_approval", "Waiting For Approval"),
                            ("completed", "Completed"),
                            ("failed", "Failed"),
                            ("cancelled", "Cancelled"),
                        ],
                        default="queued",
                        max_length=24,
                    ),
                ),
                (
                    "stop_reason",
                    models.CharField(
                        blank=True,
                        choices=[
                            ("finished", "Finished"),
                            ("cost_limit", "Cost Limit"),
                            ("max_steps_reached", "Max Steps Reached"),
                            ("loop_detected", "Loop Detected"),
                            ("error", "Error"),
                            ("cancelled", "Cancelled"),
                        ],
                        max_length=24,
                    ),
                ),
                ("cancel_requested", models.BooleanField(default=False)),
                ("model", models.CharField(max_length=200)),
                ("provider", models.CharField(max_length=64)),
                ("max_steps", models.PositiveIntegerField()),
                ("max_cost_usd", models.FloatField()),
                ("steps", models.PositiveIntegerField(default=0)),
                ("event_count", models.PositiveIntegerField(default=0)),
                ("prompt_tokens", models.PositiveBigIntegerField(default=0)),
                ("completion_tokens", models.PositiveBigIntegerField(default=0)),
                ("cache_read_tokens", models.PositiveBigIntegerField(default=0)),
                ("last_turn_tokens", models.PositiveIntegerField(default=0)),
                ("last_turn_usd", models.FloatField(default=0)),
                ("own_usd", models.FloatField(default=0)),
                ("delegated_usd", models.FloatField(default=0, help_text="Spent by the runs that this one started.")),
                (
                    "cost_status",
                    models.CharField(
                        choices=[
                            ("pending", "Pending"),
                            ("available", "Available"),
                            ("unpriced_model", "Unpriced Model"),
                            ("provider_unreported", "Provider Unreported"),
                        ],
                        default="pending",
                        max_length=24,
                    ),
                ),
                ("created_at", models.DateTimeField(default=django.utils.timezone.now)),
                ("updated_at", models.DateTimeField(default=django.utils.timezone.now)),
                ("started_at", models.DateTimeField(null=True)),
                ("ended_at", models.DateTimeField(null=True)),
                ("workspace", models.TextField()),
                ("branch", models.TextField(blank=True)),
                ("files_changed", harness_site.fields.StructField(default=list, editable=False)),
                ("caller", harness_site.fields.StructField(editable=False)),
                ("request", harness_site.fields.StructField(editable=False)),
                ("progress", harness_site.fields.StructField(default=runs.models.run.Progress, editable=False)),
                ("prompt", models.TextField()),
                ("output", models.TextField(blank=True)),
                ("error", models.TextField(blank=True)),
                (
                    "conversation",
                    models.ForeignKey(
                        db_index=False,
                        on_delete=django.db.models.deletion.CASCADE,
                        related_name="runs",
                        to="conversations.conversation",
                    ),
                ),
                (
                    "parent",
                    models.ForeignKey(
                        null=True, on_delete=django.db.models.deletion.SET_NULL, related_name="subagents", to="runs.run"
                    ),
                ),
            ],
            options={
                "abstract": False,
            },
        ),
        migrations.CreateModel(
            name="Question",
            fields=[
                ("id", models.BigAutoField(auto_created=True, primary_key=True, serialize=False, verbose_name="ID")),
                ("call_id", models.CharField(max_length=128)),
                ("questions", harness_site.fields.StructField(editable=False)),
                ("answers", harness_site.fields.StructField(editable=False, null=True)),
                ("deadline_at", models.DateTimeField()),
                (
                    "run",
                    models.ForeignKey(
                        db_index=False,
                        on_delete=django.db.models.deletion.CASCADE,
                        related_name="questions",
                        to="runs.run",
                    ),
                ),
            ],
            options={
                "default_permissions": (),
            },
        ),
        migrations.CreateModel(
            name="FileChange",
            fields=[
                ("id", models.BigAutoField(auto_created=True, primary_key=True, serialize=False, verbose_name="ID")),
                (
                    "path",
                    models.TextField(
                        db_index=True, help_text="Absolute, since a subagent's workspace may be another folder."
                    ),
                ),
                ("before", harness_site.fields.StructField(editable=False, null=True)),
                ("after", harness_site.fields.StructField(editable=False, null=True)),
                (
                    "doubt",
                    models.BooleanField(default=False, help_text="Something else that was running may have made it."),
                ),
                ("undone", models.BooleanField(default=False)),
                ("updated_at", models.DateTimeField(auto_now=True, db_index=True)),
                ("before_data", models.BinaryField(help_text="Compressed.")),
                ("after_data", models.BinaryField(help_text="Compressed.")),
                (
                    "run",
                    models.ForeignKey(
                        on_delete=django.db.models.deletion.CASCADE, related_name="file_changes", to="runs.run"
                    ),
                ),
            ],
            options={
                "default_permissions": (),
            },
        ),
        migrations.CreateModel(
            name="Event",
            fields=[
                (
                    "pk",
                    models.CompositePrimaryKey(
                        "run", "seq", blank=True, editable=False, primary_key=True, serialize=False
                    ),
                ),
                ("seq", models.PositiveIntegerField()),
                ("type", models.CharField(max_length=40)),
                ("data", models.TextField(help_text="The JSON that readers are sent.")),
                (
                    "run",
                    models.ForeignKey(
                        db_index=False,
                        on_delete=django.db.models.deletion.CASCADE,
                        related_name="events",
                        to="runs.run",
                    ),
                ),
            ],
            options={
                "default_permissions": (),
            },
        ),
        migrations.CreateModel(
            name="Delivery",
            fields=[
                ("id", models.CharField(editable=False, max_length=40, primary_key=True, serialize=False)),
                ("due_at", models.DateTimeField(editable=False, null=True)),
                ("owner", models.CharField(default="", editable=False, max_length=40)),
                ("epoch", models.PositiveIntegerField(default=0, editable=False)),
                (
                    "status",
                    models.CharField(
                        choices=[("pending", "Pending"), ("delivered", "Delivered"), ("failed", "Failed")],
                        default="pending",
                        max_length=16,
                    ),
                ),
                ("body", models.TextField()),
                ("attempts", models.PositiveIntegerField(default=0)),
                ("error", models.TextField(blank=True, help_text="Of the latest attempt.")),
                ("created_at", models.DateTimeField(auto_now_add=True)),
                (
                    "run",
                    models.ForeignKey(
                        on_delete=django.db.models.deletion.CASCADE, related_name="deliveries", to="runs.run"
                    ),
                ),
            ],
            options={
                "verbose_name": "webhook delivery",
                "verbose_name_plural": "webhook deliveries",
                "abstract": False,
            },
        ),
        migrations.CreateModel(
            name="ChangeNote",
            fields=[
                ("id", models.BigAutoField(auto_created=True, primary_key=True, serialize=False, verbose_name="ID")),
                (
                    "kind",
                    models.CharField(
                        choices=[("commit", "Commit"), ("not_captured", "Not Captured")],
                        default="not_captured",
                        max_length=16,
                    ),
                ),
                ("subject", models.TextField(help_text="The commit's hash, or the absolute path.")),
                ("text", models.TextField(help_text="The commit's first line, or the reason.")),
                (
                    "run",
                    models.ForeignKey(
                        db_index=False,
                        on_delete=django.db.models.deletion.CASCADE,
                        related_name="change_notes",
                        to="runs.run",
                    ),
                ),
            ],
            options={
                "default_permissions": (),
            },
        ),
        migrations.CreateModel(
            name="Steer",
            fields=[
                ("id", models.BigAutoField(auto_created=True, primary_key=True, serialize=False, verbose_name="ID")),
                (
                    "text",
                    models.TextField(blank=True, help_text="Empty when it only says that the history was compacted."),
                ),
                (
                    "conversation",
                    models.ForeignKey(on_delete=django.db.models.deletion.CASCADE, to="conversations.conversation"),
                ),
                ("run", models.ForeignKey(on_delete=django.db.models.deletion.CASCADE, to="runs.run")),
            ],
            options={
                "default_permissions": (),
            },
        ),
        migrations.AddIndex(
            model_name="run",
            index=models.Index(condition=models.Q(("due_at__isnull", False)), fields=["due_at"], name="run_due"),
        ),
        migrations.AddIndex(
            model_name="run",
            index=models.Index(fields=["conversation", "id"], name="runs_run_convers_885432_idx"),
        ),
        migrations.AddIndex(
            model_name="run",
            index=models.Index(fields=["tenant", "id"], name="runs_run_tenant_91f0c1_idx"),
        ),
        migrations.AddIndex(
            model_name="run",
            index=models.Index(fields=["status", "id"], name="runs_run_status_f1c5f5_idx"),
        ),
        migrations.AddIndex(
            model_name="run",
            index=models.Index(fields=["model", "id"], name="runs_run_model_d83040_idx"),
        ),
        migrations.AddConstraint(
            model_name="run",
            constraint=models.UniqueConstraint(
                condition=models.Q(("due_at__isnull", False)), fields=("conversation",), name="runs_take_turns"
            ),
        ),
        migrations.AddConstraint(
            model_name="run",
            constraint=models.UniqueConstraint(
                condition=models.Q(("idempotency_key", ""), _negated=True),
                fields=("tenant", "idempotency_key"),
                name="one_run_a_key",
            ),
        ),
        migrations.AddConstraint(
            model_name="question",
            constraint=models.UniqueConstraint(fields=("run", "call_id"), name="one_question_a_call"),
        ),
        migrations.AddIndex(
            model_name="delivery",
            index=models.Index(condition=models.Q(("due_at__isnull", False)), fields=["due_at"], name="delivery_due"),
        ),
        migrations.AddIndex(
            model_name="delivery",
            index=models.Index(fields=["status", "id"], name="runs_delive_status_ebf538_idx"),
        ),
        migrations.AddConstraint(
            model_name="changenote",
            constraint=models.UniqueConstraint(fields=("run", "subject"), name="one_note_a_subject"),
        ),
    ]
