from typing import Any

from django.db import migrations

# A second index, of the words as they were written, for a search by a word's start: the first holds only stems.
TENANT = "(SELECT hex(tenant) || '0' FROM conversations_conversation WHERE id = {row}.conversation_id)"
IS_INDEXED = "{row}.role IN ('user', 'assistant') AND {row}.content != ''"

SQLITE = [
    """CREATE VIRTUAL TABLE conversations_starts
    USING fts5(content, tenant, content='', columnsize=0, tokenize='unicode61 remove_diacritics 2')""",
    f"""CREATE TRIGGER conversations_starts_add AFTER INSERT ON conversations_message WHEN {IS_INDEXED} BEGIN
        INSERT INTO conversations_starts (rowid, content, tenant) VALUES (new.id, new.content, {TENANT});
    END""".format(row="new"),
    f"""CREATE TRIGGER conversations_starts_remove AFTER DELETE ON conversations_message WHEN {IS_INDEXED} BEGIN
        INSERT INTO conversations_starts (conversations_starts, rowid, content, tenant)
        VALUES ('delete', old.id, old.content, {TENANT});
    END""".format(row="old"),
    f"""INSERT INTO conversations_starts (rowid, content, tenant)
    SELECT id, content, {TENANT} FROM conversations_message AS message WHERE {IS_INDEXED}""".format(row="message"),
]

POSTGRESQL = [
    """ALTER TABLE conversations_message ADD COLUMN starts tsvector GENERATED ALWAYS AS (
    CASE WHEN role IN ('user', 'assistant') THEN to_tsvector('simple', conversations_plain(content)) END
    ) STORED""",
    "CREATE INDEX conversations_starts ON conversations_message USING gin (starts) WHERE starts IS NOT NULL",
]


def create_index(apps: Any, schema_editor: Any) -> None:
    for statement in SQLITE if schema_editor.connection.vendor == "sqlite" else POSTGRESQL:
        schema_editor.execute(statement, params=None)


class Migration(migrations.Migration):
    dependencies = [("conversations", "0002_inherited")]

    operations = [migrations.RunPython(create_index)]
