from typing import Any

import django.core.validators
import django.db.models.deletion
import django.utils.timezone
from django.db import migrations, models

import harness_site.fields

# The full-text index of what users and models said. On SQLite it holds no copy of the text. The tenant is one more
# word in it, so that a search never walks through other tenants' matches; the final 0 keeps the stemmer off that word.
# SQLite drops a table's triggers when a migration rebuilds the table, so such a migration must create them again.
TENANT = "(SELECT hex(tenant) || '0' FROM conversations_conversation WHERE id = {row}.conversation_id)"
IS_INDEXED = "{row}.role IN ('user', 'assistant') AND {row}.content != ''"

SQLITE = [
    """CREATE VIRTUAL TABLE conversations_search
    USING fts5(content, tenant, content='', columnsize=0, tokenize='porter unicode61 remove_diacritics 2')""",
    f"""CREATE TRIGGER conversations_search_add AFTER INSERT ON conversations_message WHEN {IS_INDEXED} BEGIN
        INSERT INTO conversations_search (rowid, content, tenant) VALUES (new.id, new.content, {TENANT});
    END""".format(row="new"),
    f"""CREATE TRIGGER conversations_search_remove AFTER DELETE ON conversations_message WHEN {IS_INDEXED} BEGIN
        INSERT INTO conversations_search (conversations_search, rowid, content, tenant)
        VALUES ('delete', old.id, old.content, {TENANT});
    END""".format(row="old"),
]

# Made to find what FTS5 finds: no stop words, no accents, and a path or an address is the words in it.
POSTGRESQL = [
    "CREATE TEXT SEARCH DICTIONARY conversations_stems (TEMPLATE = snowball, LANGUAGE = english)",
    "CREATE TEXT SEARCH CONFIGURATION conversations_words (COPY = english)",
    "ALTER TEXT SEARCH CONFIGURATION conversations_words ALTER MAPPING REPLACE english_stem WITH conversations_stems",
    # A tsvector may take 1 MB, so only the start of a longer text is indexed.
    r"""CREATE FUNCTION conversations_plain(text) RETURNS text LANGUAGE sql IMMUTABLE PARALLEL SAFE RETURN
    regexp_replace(regexp_replace(left(normalize($1, NFD), 150000), '[\u0300-\u036f]', '', 'g'), '[!-/:-@[-`{-~]', ' ', 'g')""",
    """ALTER TABLE conversations_message ADD COLUMN words tsvector GENERATED ALWAYS AS (
    CASE WHEN role IN ('user', 'assistant') THEN to_tsvector('conversations_words', conversations_plain(content)) END
    ) STORED""",
    "CREATE INDEX conversations_search ON conversations_message USING gin (words) WHERE words IS NOT NULL",
]


def create_index(apps: Any, schema_editor: Any) -> None:
    for statement in SQLITE if schema_editor.connection.vendor == "sqlite" else POSTGRESQL:
        schema_editor.execute(statement, params=None)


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
        migrations.RunPython(create_index),
    ]
