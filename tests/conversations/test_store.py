"""Conversations, their messages and search."""

import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from conversations.history import history_append, history_load
from conversations.messages import Image, ToolCall, Turn, Usage
from conversations.models import Conversation, Message
from conversations.search import conversation_search, highlight, hits_of, matching_ids
from conversations.services import (
    FORK_BATCH,
    Fork,
    conversation_ensure,
    conversation_export,
    conversation_get,
    conversation_list,
    message_list,
)
from harness_site.auth.caller import HOME_CALLER as CALLER
from harness_site.auth.caller import Scope
from harness_site.errors import Forbidden, Invalid, NotFound

pytestmark = pytest.mark.django_db

STRANGER = CALLER.replace(tenant="default-2")


def store(conversation_id, *texts, caller=CALLER):
    stored_id = conversation_ensure(caller=caller, conversation_id=conversation_id, title=f"About\n {conversation_id}")
    turns = [Turn(role="user", content=text) if isinstance(text, str) else text for text in texts]
    history_append(stored_id, "run_1", turns)


def pages(read, **arguments):
    cursor, items = None, []
    while True:
        page, cursor = read(caller=CALLER, limit=2, cursor=cursor, **arguments)
        items += page
        if cursor is None:
            return items


def found(query, caller=CALLER):
    return [hit.conversation_id for hit in conversation_search(caller=caller, query=query, limit=10)[0]]


def test_turns_come_back_as_they_were_stored():
    turns = [
        Turn(role="user", content="Look.", images=(Image("image/png", "AAAA"),)),
        Turn(role="assistant", tool_calls=(ToolCall("a", "read", "{"),), replay={"chat": [1]}, usage=Usage(1, 2)),
        Turn(role="tool", call_id="a", content="No.", is_error=True, step=1),
    ]
    store("c", *turns)
    assert history_load("c") == turns
    assert [message.turn for message in pages(message_list, conversation_id="c")] == turns


def test_conversations_page_by_last_use_even_when_times_tie():
    for name in "abcde":
        store(name)
    Conversation.objects.update(updated_at=Conversation.objects.get(id="a").updated_at)
    conversation_ensure(caller=CALLER, conversation_id="b", title="Another title")
    store("theirs", caller=STRANGER)
    assert [each.title for each in pages(conversation_list)] == [f"About {name}" for name in "bedca"]


@pytest.mark.parametrize("page", [{"limit": 0}, {"limit": 201}, {"cursor": "x"}, {"cursor": "9" * 30 + "-a"}])
def test_a_bad_page_is_refused(page):
    store("c")
    with pytest.raises(Invalid):
        conversation_list(caller=CALLER, **page)
    with pytest.raises(Invalid):
        message_list(caller=CALLER, conversation_id="c", **page)


@pytest.mark.parametrize("name", ["", "..", "a/b", "a b", "a?b", "a\n", "a~b", "search", "cleanup", "x" * 129])
def test_an_id_that_would_break_its_url_is_refused(name):
    with pytest.raises(Invalid, match="conversation_id"):
        store(name)


@pytest.mark.parametrize("service", [conversation_get, message_list, Fork, conversation_export])
def test_another_tenant_finds_no_conversation(service):
    store("c", "Hello.")
    with pytest.raises(NotFound):
        service(caller=STRANGER, conversation_id="c")


@pytest.mark.parametrize("service", [conversation_get, message_list, Fork, conversation_export])
def test_a_key_without_a_runs_scope_is_refused(service):
    store("c", "Hello.")
    with pytest.raises(Forbidden):
        service(caller=CALLER.replace(scopes=frozenset({Scope.TOOLS_CALL})), conversation_id="c")


def test_a_conversation_is_not_reached_by_another_tenants_stored_id():
    store("c", "Theirs.", caller=STRANGER)
    store("c", "Mine.")
    with pytest.raises(NotFound):
        conversation_get(caller=STRANGER, conversation_id="c~default")


def test_pages_miss_no_conversation_whose_id_another_tenant_has_too():
    for name in ("a", "a0", "b", "b0", "c"):
        store(name[0], caller=STRANGER)
        store(name)
    Conversation.objects.update(updated_at=Conversation.objects.get(id="a").updated_at)
    assert sorted(each.name for each in pages(conversation_list)) == ["a", "a0", "b", "b0", "c"]


def test_a_long_fork_is_hidden_until_it_is_whole_and_has_no_later_message():
    texts = [str(number) for number in range(FORK_BATCH + 1)]
    store("c", *texts)
    fork = Fork(caller=CALLER, conversation_id="c")
    assert fork.copy_some()
    store("c", "Later.")
    assert not fork.copy_some()
    assert [each.id for each in pages(conversation_list)] == ["c"]

    fork.show()
    assert len(pages(conversation_list)) == 2
    assert [turn.content for turn in history_load(fork.conversation.id)] == texts


def test_a_fork_fails_if_its_original_is_deleted_meanwhile():
    store("c", *map(str, range(FORK_BATCH + 1)))
    fork = Fork(caller=CALLER, conversation_id="c")
    fork.copy_some()
    Conversation.objects.filter(id="c").delete()
    with pytest.raises(NotFound):
        fork.copy_some()
    assert pages(conversation_list) == []


def test_a_fork_has_the_same_history_and_then_its_own():
    store("c", "one", "two", Turn(role="summary", content="One.", covers=1), "three")
    fork = Fork(caller=CALLER, conversation_id="c")
    fork.copy_some()
    store(fork_id := fork.show(), "four")
    assert (fork.conversation.forked_from, fork.message_count) == ("c", 4)
    assert [turn.content for turn in history_load(fork_id)] == ["One.", "two", "three", "four"]
    assert len(history_load("c")) == 3
    assert Message.objects.filter(run_id="run_1", content="one").count() == 1


def test_an_export_has_one_line_a_message():
    texts = [f"line\n\u2028\x85 {number}" for number in range(450)]
    store("c", *texts)
    lines = b"".join(conversation_export(caller=CALLER, conversation_id="c")).decode().splitlines()
    assert [json.loads(line)["content"] for line in lines] == texts


@pytest.mark.parametrize("query", ["a-b", "x.py", "it's", "note: x", '"hi', "NOT", "f(", "CAFE", "migration", "x.py -"])
def test_punctuation_in_a_query_is_text(query):
    store("c", 'A note: x.py says "hi", it\'s a-b, not f(). Café migrations.')
    store("other", "Something else.")
    assert found(query) == ["c"]


@settings(derandomize=True, max_examples=60, deadline=None, database=None)
@given(st.text(st.sampled_from("ab \"'*^:(){}-+,\0\ud800%"), min_size=1).filter(str.strip))
def test_no_query_is_a_syntax_error(query):
    assert found(query) == []


def test_search_finds_users_and_models_messages_but_no_tool_output():
    for role in ("user", "assistant", "tool"):
        store(role, Turn(role=role, content="needle"))
    assert found("needle") == ["assistant", "user"]


def test_search_finds_only_the_callers_tenant():
    store("mine", "needle")
    store("theirs", "needle", caller=STRANGER)
    assert (found("needle"), found("needle", STRANGER)) == (["mine"], ["theirs"])


def test_a_search_without_a_tenant_finds_all_of_them():
    store("mine", "needle")
    store("theirs", "needle", caller=STRANGER)
    assert len(hits_of(matching_ids(query="needle", limit=10, tenant=None), "needle", tenant=None)) == 2


def test_a_snippet_is_the_text_around_the_match():
    store("c", "hay " * 200 + "<b>Needles</b> " + "hay " * 200)
    [hit], _ = conversation_search(caller=CALLER, query="needle")
    assert len(hit.snippet) < 250
    assert [text for text, matches in highlight(hit.snippet, "needle") if matches] == ["Needles"]


def test_a_deleted_conversation_is_removed_from_the_index():
    store("c", "needle")
    Conversation.objects.filter(id="c").delete()
    assert matching_ids(query="needle", limit=10, tenant=None) == []


@pytest.mark.parametrize("query", ["数据库", "迁移", "数据库 python", "organizati", "deploy", "runni migr"])
def test_a_word_is_found_by_its_start_and_inside_text_without_spaces(query):
    store("c", "请用Python把数据库迁移过去。The organizations' deployment is running migrations.")
    store("other", "数据很多。Something else.")
    [hit] = conversation_search(caller=CALLER, query=query)[0]
    assert hit.conversation_id == "c"
    assert any(matches for _, matches in highlight(hit.snippet, query))


@pytest.mark.parametrize("query", ["needle", "need", "针"])
def test_every_match_is_reached_by_pages(query):
    for name in "abcde":
        store(name, "一根针 needle")
    assert [hit.conversation_id for hit in pages(conversation_search, query=query)] == list("edcba")
