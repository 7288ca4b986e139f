"""The full-text index of what users and models said.

It holds no copy of the text. The tenant is one more word in it, so that a search never walks through other tenants'
matches; the final 0 keeps the stemmer off that word. SQLite drops a table's triggers when a migration rebuilds the
table, so such a migration must create them again.
"""

from typing import Any

from django.db import migrations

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


def create_index(apps: Any, schema_editor: Any) -> None:
    if schema_editor.connection.vendor == "sqlite":
        for statement in SQLITE:
            schema_editor.execute(statement)


class Migration(migrations.Migration):
    dependencies = [("conversations", "0001_initial")]
    operations = [migrations.RunPython(create_index)]
