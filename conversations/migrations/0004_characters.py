from typing import Any

from django.db import migrations

# A third index, for scripts that put no space between words. It holds single characters, and only of those messages.
UNSPACED = "\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u3040-\u30ff\u3400-\u9fff\uac00-\ud7af\U00020000-\U0003ffff"
TENANT = "(SELECT hex(tenant) || '0' FROM conversations_conversation WHERE id = {row}.conversation_id)"
IS_INDEXED = f"{{row}}.role IN ('user', 'assistant') AND {{row}}.content GLOB '*[{UNSPACED}]*'"

# SQLite's replace() works on bytes. A space before each UTF-8 lead byte makes each character the start of a token.
SPACED = "{row}.content"
for lead in (0xE0, 0xE1, *range(0xE3, 0xEE), 0xF0):
    SPACED = f"replace({SPACED}, x'{lead:x}', x'20{lead:x}')"

SQLITE = [
    """CREATE VIRTUAL TABLE conversations_characters
    USING fts5(content, tenant, content='', columnsize=0, tokenize='ascii', prefix='1')""",
    f"""CREATE TRIGGER conversations_characters_add AFTER INSERT ON conversations_message WHEN {IS_INDEXED} BEGIN
        INSERT INTO conversations_characters (rowid, content, tenant) VALUES (new.id, {SPACED}, {TENANT});
    END""".format(row="new"),
    f"""CREATE TRIGGER conversations_characters_remove AFTER DELETE ON conversations_message WHEN {IS_INDEXED} BEGIN
        INSERT INTO conversations_characters (conversations_characters, rowid, content, tenant)
        VALUES ('delete', old.id, {SPACED}, {TENANT});
    END""".format(row="old"),
    f"""INSERT INTO conversations_characters (rowid, content, tenant)
    SELECT id, {SPACED}, {TENANT} FROM conversations_message AS message WHERE {IS_INDEXED}""".format(row="message"),
]

POSTGRESQL = [
    f"""CREATE FUNCTION conversations_unspaced(text) RETURNS text[] LANGUAGE sql IMMUTABLE PARALLEL SAFE RETURN
    string_to_array(regexp_replace($1, '[^{UNSPACED}]+', '', 'g'), NULL)""",
    """CREATE INDEX conversations_characters ON conversations_message USING gin (conversations_unspaced(content))
    WHERE role IN ('user', 'assistant')""",
]


def create_index(apps: Any, schema_editor: Any) -> None:
    for statement in SQLITE if schema_editor.connection.vendor == "sqlite" else POSTGRESQL:
        schema_editor.execute(statement, params=None)


class Migration(migrations.Migration):
    dependencies = [("conversations", "0003_word_starts")]

    operations = [migrations.RunPython(create_index)]
