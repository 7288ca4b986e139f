import json

from hypothesis import given, settings
from hypothesis import strategies as st

from harness_site.schemas import unwrap
from harness_site.text import json_decode

awkward = st.text(st.sampled_from(["\\", "u", "d", "8", "0", '"', "\0", "\ud800", "\udc00", "😀", "é", "\u2028"]))


@settings(derandomize=True, database=None, max_examples=300)
@given(awkward)
def test_json_strings_come_back_storable_and_otherwise_unchanged(text):
    encoded = json.dumps({"text": text})
    expected = "".join("\ufffd" if c == "\0" or "\ud800" <= c <= "\udfff" else c for c in json.loads(encoded)["text"])

    assert json_decode(encoded) == {"text": expected}


def test_values_wrapped_in_strings_are_decoded_only_where_no_string_is_allowed():
    schema = {
        "type": "object",
        "properties": {
            "count": {"type": "integer"},
            "text": {"type": "string"},
            "either": {"type": ["string", "integer"]},
            "rows": {"type": "array", "items": {"type": "object"}},
        },
    }
    sent = {"count": "5", "text": "5", "either": "5", "rows": json.dumps(['{"a": "1"}']), "other": "[]"}

    assert unwrap(sent, schema) == {"count": 5, "text": "5", "either": "5", "rows": [{"a": "1"}], "other": "[]"}
