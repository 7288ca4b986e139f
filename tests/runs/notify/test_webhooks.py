import base64
import hmac
import json

import pytest

from harness_site.auth.caller import HOME_CALLER
from harness_site.errors import HarnessError
from runs.notify.webhooks import webhook_check
from tests.support.daemon import eventually
from tests.support.model_server import TURN_COST
from tests.support.web_server import web_server


def delivered(daemon, status, count):
    """The run's id, and the first requests to a URL that answers with `status`."""
    with web_server() as site:
        site.pages["/hook"] = (status, {}, b"")
        run_id = daemon.run("Hello.", webhook_url=f"{site.url}/hook")["run_id"]
        eventually(lambda: len(site.requests) >= count)
    return run_id, [(headers, body) for _, _, headers, body in site.requests[:count]]


def test_a_webhook_gets_the_runs_last_event(daemon):
    run_id, [(_, body)] = delivered(daemon, 200, 1)

    assert json.loads(body) == daemon.events(run_id)[-1]
    assert json.loads(body)["payload"]["cost_usd"] == pytest.approx(TURN_COST)


def test_a_webhook_is_signed_with_the_tenants_secret(daemon):
    _, [(headers, body)] = delivered(daemon, 200, 1)

    secret = daemon.get("/v1/webhook-secret")["secret"]
    signed = f"{headers['webhook-id']}.{headers['webhook-timestamp']}.".encode() + body
    signature = hmac.digest(base64.b64decode(secret.removeprefix("whsec_")), signed, "sha256")
    assert headers["webhook-signature"] == f"v1,{base64.b64encode(signature).decode()}"


def test_a_webhook_that_failed_is_sent_again_with_the_same_id(daemon):
    _, [(first, _), (second, _)] = delivered(daemon, 503, 2)

    assert first["webhook-id"] == second["webhook-id"]


def test_each_tenant_has_its_own_signing_secret(daemon, outsider):
    secret = daemon.get("/v1/webhook-secret")["secret"]
    assert outsider.get("/v1/webhook-secret").json()["secret"] != secret


@pytest.mark.parametrize("url", ["http://127.0.0.1:1/hook", "http://localhost/hook", "ftp://localhost/", "hook"])
def test_a_private_or_malformed_url_is_refused_before_any_request(url):
    with pytest.raises(HarnessError, match=r"HARNESS_ALLOWED_PRIVATE_HOSTS|http://"):
        webhook_check(HOME_CALLER, url)
