import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from harness_site.auth.caller import Permissions
from harness_site.errors import Invalid
from harness_site.schemas import parser_for, unwrap
from harness_site.text import json_decode
from recipes.plans import Definition, Step
from runs.shapes import RunRequest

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


def test_a_blank_counts_as_not_given_at_any_depth_except_in_free_form_values():
    sent = {"prompt": "", "model": "", "workspace_type": "", "max_cost_usd": "", "permissions": {"approval": None}}
    assert parser_for(RunRequest)(sent | {"max_steps": 5.0}) == RunRequest("", max_steps=5, permissions=Permissions())

    steps = [{"tool": "a", "args": {"b": None, "c": ""}, "resultKey": None}]
    recipe = parser_for(Definition)({"name": "r", "params": {"needed": None}, "steps": steps})
    assert (recipe.params, recipe.steps) == ({"needed": None}, [Step("a", {"b": None, "c": ""})])


def test_a_mistake_inside_an_object_is_answered_with_that_objects_fields():
    with pytest.raises(Invalid, match=r"`result_key` - at `steps\[0\]`. The fields are: tool, args\?, resultKey\?"):
        parser_for(Definition)({"name": "r", "steps": [{"tool": "a", "result_key": "b"}]})
