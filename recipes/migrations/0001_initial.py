import django.db.models.deletion
import django.utils.timezone
from django.db import migrations, models

import harness_site.fields
import recipes.plans


class Migration(migrations.Migration):
    initial = True

    dependencies = []

    operations = [
        migrations.CreateModel(
            name="Job",
            fields=[
                ("id", models.CharField(editable=False, max_length=40, primary_key=True, serialize=False)),
                ("due_at", models.DateTimeField(editable=False, null=True)),
                ("owner", models.CharField(default="", editable=False, max_length=40)),
                ("epoch", models.PositiveIntegerField(default=0, editable=False)),
                ("tenant", models.CharField(max_length=64)),
                ("key", models.CharField(max_length=64)),
                ("idempotency_key", models.CharField(blank=True, max_length=200)),
                (
                    "recipe",
                    models.CharField(
                        blank=True, help_text="Its name. The job has its own copy of the plan.", max_length=64
                    ),
                ),
                ("title", models.CharField(max_length=200)),
                (
                    "status",
                    models.CharField(
                        choices=[
                            ("pending", "Pending"),
                            ("consent_pending", "Consent Pending"),
                            ("completed", "Completed"),
                            ("failed", "Failed"),
                        ],
                        default="pending",
                        max_length=16,
                    ),
                ),
                ("error_code", models.CharField(blank=True, max_length=64)),
                ("never_asks", models.BooleanField(default=False, help_text="A step that needs consent fails.")),
                ("created_at", models.DateTimeField(default=django.utils.timezone.now)),
                ("ended_at", models.DateTimeField(null=True)),
                ("caller", harness_site.fields.StructField(editable=False)),
                ("plan", harness_site.fields.EncryptedField(editable=False)),
                ("progress", harness_site.fields.EncryptedField(default=recipes.plans.Progress, editable=False)),
            ],
            options={
                "abstract": False,
                "indexes": [
                    models.Index(condition=models.Q(("due_at__isnull", False)), fields=["due_at"], name="job_due"),
                    models.Index(fields=["tenant", "id"], name="recipes_job_tenant_b371dd_idx"),
                    models.Index(fields=["tenant", "status", "id"], name="recipes_job_tenant_8f60ac_idx"),
                    models.Index(fields=["status", "id"], name="recipes_job_status_aa49af_idx"),
                    models.Index(fields=["recipe", "id"], name="recipes_job_recipe_c94407_idx"),
                ],
                "constraints": [
                    models.UniqueConstraint(
                        condition=models.Q(("idempotency_key", ""), _negated=True),
                        fields=("key", "idempotency_key"),
                        name="one_job_a_key",
                    )
                ],
            },
        ),
        migrations.CreateModel(
            name="Recipe",
            fields=[
                ("id", models.BigAutoField(auto_created=True, primary_key=True, serialize=False, verbose_name="ID")),
                ("name", models.CharField(help_text="Letters, digits, _ and -.", max_length=64)),
                ("description", models.TextField(blank=True)),
                (
                    "triggers",
                    models.JSONField(blank=True, default=list, help_text="Words of an intent that choose this recipe."),
                ),
                (
                    "params",
                    models.JSONField(
                        blank=True, default=dict, help_text="Each parameter's default; null if it must be given."
                    ),
                ),
                ("steps", models.JSONField(default=list, help_text='A list of {"tool", "args", "resultKey"}.')),
                ("enabled", models.BooleanField(default=True)),
                ("tenant", models.SlugField(default="default", max_length=64)),
                ("shared", models.BooleanField(default=False, help_text="Every tenant may run it.")),
                ("file", models.TextField(blank=True, editable=False)),
                ("file_digest", models.CharField(blank=True, editable=False, max_length=64)),
                ("updated_at", models.DateTimeField(auto_now=True)),
            ],
            options={
                "ordering": ["name"],
                "constraints": [models.UniqueConstraint(fields=("tenant", "name"), name="one_recipe_a_name")],
            },
        ),
        migrations.CreateModel(
            name="StepResult",
            fields=[
                ("id", models.BigAutoField(auto_created=True, primary_key=True, serialize=False, verbose_name="ID")),
                ("key", models.TextField()),
                ("value", harness_site.fields.EncryptedField(editable=False)),
                (
                    "job",
                    models.ForeignKey(
                        on_delete=django.db.models.deletion.CASCADE, related_name="step_results", to="recipes.job"
                    ),
                ),
            ],
        ),
    ]
