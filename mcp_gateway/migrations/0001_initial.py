from django.db import migrations, models

import harness_site.fields


class Migration(migrations.Migration):
    initial = True

    dependencies = []

    operations = [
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
