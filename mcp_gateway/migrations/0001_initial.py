from django.db import migrations, models

import harness_site.fields


class Migration(migrations.Migration):
    initial = True

    dependencies = []

    operations = [
        migrations.CreateModel(
            name="Server",
            fields=[
                ("id", models.BigAutoField(auto_created=True, primary_key=True, serialize=False, verbose_name="ID")),
                ("name", models.CharField(help_text="Its bundleId.", max_length=64, unique=True)),
                ("command", models.TextField(blank=True)),
                ("args", harness_site.fields.EncryptedField(default=list, editable=False)),
                ("env", harness_site.fields.EncryptedField(default=dict, editable=False)),
                ("cwd", models.TextField(blank=True, help_text="Where it starts. Default: the user's home.")),
                (
                    "search_path",
                    models.TextField(
                        blank=True, help_text="The PATH of whoever added it; a host may give Harness none."
                    ),
                ),
                ("url", harness_site.fields.EncryptedField(default=str, editable=False)),
                ("headers", harness_site.fields.EncryptedField(default=dict, editable=False)),
                ("sse", models.BooleanField(default=False, help_text="The URL speaks the older HTTP+SSE transport.")),
                (
                    "tier",
                    models.CharField(
                        blank=True,
                        choices=[
                            ("safe", "safe"),
                            ("caution", "caution"),
                            ("sensitive", "sensitive"),
                            ("dangerous", "dangerous"),
                        ],
                        max_length=16,
                    ),
                ),
                ("timeout_seconds", models.FloatField(default=300)),
                ("enabled", models.BooleanField(default=True)),
                ("rules", harness_site.fields.StructField(default=dict, editable=False)),
                ("tenant", models.SlugField(default="default", max_length=64)),
                ("shared", models.BooleanField(default=False, help_text="Every tenant may use it.")),
                (
                    "declared_by",
                    models.IntegerField(
                        editable=False,
                        help_text="The process whose HARNESS_MCP_SERVERS names it, if one does.",
                        null=True,
                    ),
                ),
                ("tools", harness_site.fields.StructField(default=list, editable=False)),
                ("tools_fingerprint", models.CharField(blank=True, editable=False, max_length=64)),
                ("error", models.TextField(blank=True, editable=False)),
                ("needs_sign_in", models.BooleanField(default=False, editable=False)),
                ("created_at", models.DateTimeField(auto_now_add=True)),
            ],
            options={
                "verbose_name": "MCP server",
                "ordering": ["name"],
            },
        ),
        migrations.CreateModel(
            name="SignInValue",
            fields=[
                ("key", models.CharField(max_length=128, primary_key=True, serialize=False)),
                ("value", harness_site.fields.EncryptedField(editable=False)),
                ("expires_at", models.DateTimeField(null=True)),
            ],
            options={
                "default_permissions": (),
            },
        ),
        migrations.CreateModel(
            name="VaultEntry",
            fields=[
                ("id", models.BigAutoField(auto_created=True, primary_key=True, serialize=False, verbose_name="ID")),
                ("app", models.CharField(max_length=255)),
                ("key", models.CharField(max_length=200)),
                ("value", harness_site.fields.EncryptedField(editable=False)),
                ("updated_at", models.DateTimeField(auto_now=True)),
            ],
            options={
                "verbose_name_plural": "vault entries",
                "constraints": [models.UniqueConstraint(fields=("app", "key"), name="vault_entry_key")],
            },
        ),
    ]
