"""The model is not shown a tool that could only refuse."""

import pytest

from tests.support.model_server import say


@pytest.mark.parametrize(
    ("request_fields", "offered"),
    [
        ({}, {"AskUserQuestion", "fetch"}),
        ({"unattended": True}, {"fetch"}),
        ({"permissions": {"network": "deny"}}, {"AskUserQuestion"}),
    ],
)
def test_asking_needs_a_person_and_fetching_a_network(daemon, model, request_fields, offered):
    daemon.run(script := model.script(say("Done.")), **request_fields)

    assert {"AskUserQuestion", "fetch"} & set(script.requests[0].tools) == offered
