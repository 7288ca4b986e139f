import shlex

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from harness_site.errors import Invalid, TooLarge
from recipes.variables import escape, substitute, used

KNOWN = {"n": 5, "word": "hi", "row": {"ids": [7, 8]}, "json": '{"a": [true]}', "intent": 'say "hi", costs $5 $n'}

texts = st.lists(st.sampled_from(["$", "$$", "{", "}", "a", "b", "${a}", "${b}", "$a", "$b", ".", " "])).map("".join)
values = st.recursive(
    texts | st.integers(), lambda inner: st.lists(inner) | st.dictionaries(texts, inner), max_leaves=4
)
quick = settings(derandomize=True, max_examples=100, deadline=None)


@pytest.mark.parametrize(
    ("written", "meant"),
    [
        ("$n", 5),
        ("$row.ids.1", 8),
        ("$json.a.0", True),
        ("${n}", "5"),
        ("${word}: ${row}", 'hi: {"ids":[7,8]}'),
        ("$intent", KNOWN["intent"]),
        ("<${intent}>", f"<{KNOWN['intent']}>"),
        ("$$n and $${n}", "$n and ${n}"),
        ("$5, $HOME/x, ${x:-y} and $", "$5, $HOME/x, ${x:-y} and $"),
        ({"$n": [["$word"], None]}, {"$n": [["hi"], None]}),
    ],
)
def test_a_variable_is_replaced_once_and_keeps_its_type(written, meant):
    assert substitute(written, KNOWN) == meant


def test_a_value_for_a_shell_stays_one_word():
    assert shlex.split(substitute("echo ${x|shell}", {"x": "a'; rm b"})) == ["echo", "a'; rm b"]


@pytest.mark.parametrize("written", ["$row.name", "$row.ids.2", "$word.x", "${n.0}"])
def test_a_field_that_is_not_there_is_named(written):
    with pytest.raises(Invalid, match="has no value"):
        substitute(written, KNOWN)


def test_variables_cannot_multiply_without_bound():
    with pytest.raises(TooLarge):
        substitute("${x}" * 10_000, {"x": "x" * 1_000_000})


@quick
@given(values)
def test_an_escaped_value_is_unchanged_by_substitution(value):
    assert not used(escape(value))
    assert substitute(escape(value), {}) == value


@quick
@given(values, values, values)
def test_filling_in_some_variables_first_changes_nothing(arguments, a, b):
    if set(used(arguments)) <= {"a", "b"} and "$a." not in str(arguments) and "$b." not in str(arguments):
        partly = substitute(arguments, {"a": a}, partly=True)
        assert substitute(partly, {"b": b}) == substitute(arguments, {"a": a, "b": b})
