"""The full-text index of what users and models said.

On SQLite it holds no copy of the text. The tenant is one more word in it, so that a search never walks through other tenants'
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
    dependencies = [("conversations", "0001_initial")]
    operations = [migrations.RunPython(create_index)]
