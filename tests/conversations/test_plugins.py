"""Providers that another app adds."""

import sys

import pytest

from conversations.providers import Endpoint, endpoint_add, endpoints
from tests.conversations.test_wires import ask, user
from tests.support.model_server import say
from tests.support.needs import only_embedded

PROVIDERS = """
from conversations.providers import ChatWire, Endpoint, endpoint_add

class AcmeWire(ChatWire):
    def body(self, model, request):
        return super().body(model, request) | {"max_completion_tokens": 77}

endpoint_add(Endpoint("acme-cloud", "https://acme.invalid/v1", AcmeWire))
"""


@only_embedded  # Procrastinate's app cannot be set up twice in one process.
@pytest.mark.anyio
async def test_an_apps_providers_module_adds_an_endpoint_with_its_own_wire(served, settings, monkeypatch, tmp_path):
    (tmp_path / "acme").mkdir()
    (tmp_path / "acme/providers.py").write_text(PROVIDERS)
    monkeypatch.setattr(sys, "path", [str(tmp_path), *sys.path])
    monkeypatch.setattr(endpoints, "_endpoints", dict(endpoints.endpoints()))
    monkeypatch.setattr("conversations.providers.resolve.endpoints", endpoints.endpoints.__wrapped__)
    monkeypatch.setenv("ACME_CLOUD_BASE_URL", served.url)
    settings.INSTALLED_APPS = [*settings.INSTALLED_APPS, "acme"]
    script = served.script(say("Done."))
    assert (await ask("acme-cloud/one", user(script.prompt))).turn.model == "acme-cloud/one"
    assert script.requests[0].body["max_completion_tokens"] == 77


@pytest.mark.parametrize("name", ["openai", "fake", "Acme", "a/b"])
def test_a_name_that_is_taken_or_cannot_be_written_is_refused(name):
    with pytest.raises(ValueError, match=name):
        endpoint_add(Endpoint(name, "https://acme.invalid/v1"))
