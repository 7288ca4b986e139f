"""Which values are secrets, and how they are masked in a text."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from runs.workspace import textfile
from runs.workspace.secrets import Masker, masker_with
from runs.workspace.secrets.values import secrets_in_file

KEY = "sk_live_9fQ2xLm7Zp4Rt8Vb1NcK6dWy"
PEM_LINE = "MIIEvQIBADANBgkqhkiG9w0BAQEFAASCBKcwggSjAgEAAoIBAQC7VJTUt9Us8cKj"


def masker_of(text, name=".env"):
    return Masker(secrets_in_file(name, textfile.as_saved(text.encode())))


@pytest.mark.parametrize(
    ("name", "text", "secret"),
    [
        (".env", f"STRIPE={KEY}", KEY),
        (".env", "\ufeffDB_PASSWORD=hunter22\r\n", "hunter22"),
        (".env", "export API_TOKEN = 'correct horse battery' # mine", "correct horse battery"),
        (".env", 'SECRET_KEY_BASE="say \\"friend\\" twice"', 'say "friend" twice'),
        (".env", "DB_PASS=pa#ss$word!", "pa#ss$word!"),
        (".env", f"# OLD_KEY={KEY}", KEY),
        (".env", "DATABASE_URL=postgres://shop:tr0ub%40dor@db/shop", "tr0ub@dor"),
        (".env", "HOOK=https://chat.example/services/T01/x8Kq2LmZ7pRw4Vb1NcK6", "x8Kq2LmZ7pRw4Vb1NcK6"),
        (".env", "DSN=Server=db;User Id=sa;Password=wintermute;", "wintermute"),
        (".env", f'SIGNER="-----BEGIN PRIVATE KEY-----\n{PEM_LINE}\n-----END PRIVATE KEY-----"', PEM_LINE),
        (".env", 'ACCOUNT={"type": "bot", "client_secret": "wintermute"}', "wintermute"),
        (".envrc", "use nix\nexport GITHUB_TOKEN=wintermute", "wintermute"),
        (".npmrc", "//npm.example/:_authToken=wintermute", "wintermute"),
        (".netrc", "machine example login me password wintermute", "wintermute"),
        (".pgpass", "db:5432:shop:me:wintermute", "wintermute"),
        ("secrets.yml", "production:\n  clientSecret: wintermute", "wintermute"),
        ("secrets.yml", "production:\n  password: correct horse battery # mine", "correct horse battery"),
        ("prod.tfvars", 'db_password = "wintermute"', "wintermute"),
        ("master.key", "0f3a9c1be47d5a26\n", "0f3a9c1be47d5a26"),
        ("credentials.json", f'{{"private_key": "-----BEGIN PRIVATE KEY-----\\n{PEM_LINE}\\n-----END"}}', PEM_LINE),
    ],
)
def test_a_secret_is_masked_wherever_it_appears(name, text, secret):
    masker = masker_of(text, name)

    assert masker.mask(f"got {secret} here").startswith("got [masked-secret:")
    assert masker.mask(f"got {secret} here").endswith("] here")
    assert secret not in masker.mask(text)


@pytest.mark.parametrize("length", range(6, 11))
def test_a_short_secret_is_masked_at_any_position(length):
    masker = masker_of(f"TOKEN={KEY[-length:]}")

    for indent in (" " * width for width in range(4)):
        assert masker.mask(indent + KEY[-length:]) == f"{indent}[masked-secret:TOKEN]"


def test_harmless_values_are_not_masked():
    text = """
        DEBUG=true
        PORT=3000
        NODE_ENV=development
        AUTH_ENABLED=true
        TOKEN_TTL=86400000
        JWT_ALGORITHM=HS256
        KEY_PATH=./certs/server.key
        GOOGLE_APPLICATION_CREDENTIALS=/etc/shop/account.json
        API_URL=https://api.example.com/v1/organizations-and-teams
        MODEL=claude-3-5-sonnet-20241022
        AWS_REGION=eu-central-1
        MAILER=django.core.mail.backends.smtp.EmailBackend
        ADMIN_EMAIL=me@example.com
        DB_PASSWORD=${POSTGRES_PASSWORD}
        OTHER_TOKEN=
        MAX_TOKENS=4096
    """
    assert masker_of(text).mask(text) == text


@pytest.mark.parametrize("value", ["postgres", "1234", "your-api-key-here", "bookshop"])
def test_an_ordinary_word_is_masked_only_where_it_is_given_as_the_password(value):
    masker = masker_of(f"DB_NAME=bookshop\nDB_PASSWORD={value}\n")

    assert masker.mask(f"import {value}") == f"import {value}"
    assert masker.mask(f"DB_PASSWORD={value}") == "DB_PASSWORD=[masked-secret:DB_PASSWORD]"
    assert masker.mask(f"db://me:{value}@db") == "db://me:[masked-secret:DB_PASSWORD]@db"


def test_a_setting_whose_name_only_sounds_secret_is_not_masked_in_code():
    text = "order_by(created_at) if session else strict"

    assert masker_of("SORT_KEY=created_at\nAUTH_GUARD=session\nCOOKIE_SAMESITE=strict").mask(text) == text


@pytest.mark.parametrize("secret", [KEY, "correct-horse-battery-staple"])
def test_what_a_cut_leaves_of_a_secret_is_masked(secret):
    masker = masker_of(f"TOKEN={secret}")

    for length in range(8, len(secret)):
        for text in (f"a {secret[:length]}", f"ab {secret[:length]}…", f"{secret[-length:]} b", f"…{secret[-length:]}"):
            assert "[masked-secret:TOKEN@" in masker.mask(text), text


def test_words_that_a_secret_shares_with_code_are_not_masked():
    text = 'if key.startswith("sk_live_"): return "django-insecure-" + rest\n'

    assert masker_of(f"A_KEY={KEY}\nSECRET_KEY=django-insecure-x8Kq2LmZ7").mask(text) == text


def test_a_value_that_only_an_earlier_version_of_a_file_had_is_masked():
    versions = [("api/.env", lambda: b"TOKEN=wintermute"), ("a.py", lambda: b"token = neuromancer")]

    assert masker_with(Masker(), versions).mask("wintermute neuromancer") == "[masked-secret:TOKEN] neuromancer"


PIECES = st.lists(st.sampled_from([KEY, KEY[:20], KEY[9:], "hunter22", "22hunter", "PIN=1234", "\n", " ", "a", "sk_"]))


@settings(max_examples=60, derandomize=True, deadline=None)
@given(PIECES.map("".join))
def test_masks_are_put_back_exactly_and_masking_twice_changes_nothing(text):
    masker = masker_of(f"A_KEY={KEY}\nPASS=hunter22\nPASS=22hunter\nPIN=1234")
    hidden = masker.mask(text)

    assert KEY not in hidden
    assert "hunter22" not in hidden
    assert masker.unmasking(text)(hidden) == text
    assert masker.mask(f"{hidden}").count("[masked-secret:[") == 0


@settings(max_examples=60, derandomize=True, deadline=None)
@given(PIECES.map("".join), st.integers(1, 40))
def test_a_stream_shows_no_secret_however_it_is_split(text, size):
    masker, shown, held = masker_of(f"A_KEY={KEY}\nPASS=hunter22"), "", ""
    for start in range(0, len(text), size):
        held += text[start : start + size]
        length = masker.settled(held)
        shown, held = shown + masker.mask(held[:length]), held[length:]
    shown += masker.mask(held)

    assert KEY[10:22] not in shown
    assert "hunter22" not in shown
