import pytest

from conversations import prices
from conversations.providers import draft, server_info
from conversations.providers import model as model_module
from conversations.providers.endpoints import ANTHROPIC, endpoints


@pytest.fixture
def served(model, monkeypatch):
    """The scripted server behind every endpoint, with short waits. A test must pop each refusal that it expects."""
    for endpoint in endpoints().values():
        monkeypatch.setenv(endpoint.url_variable, model.anthropic_url if endpoint is ANTHROPIC else model.url)
    monkeypatch.setattr(model_module, "FIRST_DELAY_SECONDS", 0.001)
    draft._refused.clear()
    server_info._answers.clear()
    prices._cache.clear()
    before = len(model.scripts)
    yield model
    model.pages.clear()
    assert [reason for script in list(model.scripts.values())[before:] for reason in script.refusals] == []
