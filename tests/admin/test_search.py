"""Search in scripts that put no space between words."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from conversations.history import history_append
from conversations.messages import Turn
from conversations.models import Conversation, Message
from conversations.search import matching_ids

UNSPACED = "数据한ก\u0e31あ𠀀"


@pytest.mark.django_db
@settings(deadline=None, max_examples=40)
@given(
    st.lists(st.text(UNSPACED + 'ab \uff0c"*', max_size=12), max_size=8),
    st.tuples(st.text('a"', max_size=1), st.text(UNSPACED, min_size=1, max_size=2), st.text("b\uff0c", max_size=1)),
)
def test_a_query_finds_exactly_the_messages_that_contain_it(texts, parts):
    Message.objects.all().delete()
    Conversation.objects.get_or_create(id="talk")
    query = "".join(parts)
    history_append("talk", "", [Turn(role="user", content=text) for text in (*texts, f"a{query}数")])

    containing = [row.id for row in Message.objects.order_by("-id") if query in row.content]
    assert matching_ids(query=query, tenant="default", limit=20) == containing
    assert matching_ids(query=query, tenant="other", limit=20) == []
