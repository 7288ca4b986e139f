from django.db import migrations, models


class Migration(migrations.Migration):
    dependencies = [
        ("runs", "0003_ties"),
    ]

    operations = [
        migrations.CreateModel(
            name="AllowedHost",
            fields=[
                ("id", models.BigAutoField(auto_created=True, primary_key=True, serialize=False, verbose_name="ID")),
                ("tenant", models.SlugField(default="default", max_length=64)),
                (
                    "host",
                    models.CharField(
                        help_text="example.com, *.example.com, example.com:22 or localhost:5432.", max_length=270
                    ),
                ),
                (
                    "workspace",
                    models.TextField(blank=True, help_text="For runs in and under this folder. Empty: for all."),
                ),
                ("given_by", models.CharField(max_length=160)),
                ("created_at", models.DateTimeField(auto_now_add=True)),
            ],
            options={
                "ordering": ["host", "workspace"],
                "constraints": [
                    models.UniqueConstraint(fields=("tenant", "host", "workspace"), name="one_allowed_host")
                ],
            },
        ),
    ]
