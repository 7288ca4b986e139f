"""Notify a URL that a run has ended. Requests are signed in the Standard Webhooks form."""

import base64
import hmac
import ipaddress
import time
from contextlib import suppress
from datetime import timedelta

from harness_site import home, outbound
from harness_site.auth.caller import Caller
from harness_site.db import db, now, transaction
from harness_site.errors import Forbidden, HarnessError
from harness_site.text import new_id
from runs.models import Delivery, Run
from runs.worker import leases
from runs.worker.leases import Lease

RETRY_SECONDS = (1, 5, 30, 300, 1800, 7200, 28_800)


def webhook_check(caller: Caller, url: str) -> None:
    """Make the checks that are possible now. A name is checked at each delivery, since its address can change."""
    if caller.permissions.network == "deny":
        raise Forbidden("This run has no network, so what it starts can have no webhook.")
    parsed = outbound.parse_url(url)
    with suppress(ValueError):
        address = ipaddress.ip_address("127.0.0.1" if parsed.host == "localhost" else parsed.host)
        outbound.only_allowed(parsed.host, outbound.port_of(parsed), [address])


def _key(tenant: str) -> bytes:
    return hmac.digest(home.secret("webhook_key").encode(), tenant.encode(), "sha256")


def webhook_secret(tenant: str) -> str:
    """Each tenant has its own, so that none can forge another's deliveries."""
    return "whsec_" + base64.b64encode(_key(tenant)).decode()


def delivery_queue(run: Run, body: str) -> None:
    delivery = Delivery(id=new_id("hook"), run=run, body=body)
    leases.offer(delivery)
    delivery.save(force_insert=True)


async def execute(delivery: Delivery, lease: Lease) -> None:
    run = await db(lambda: delivery.run)
    sent_at = str(int(time.time()))
    signature = hmac.digest(_key(run.tenant), f"{delivery.id}.{sent_at}.{delivery.body}".encode(), "sha256")
    headers = {
        "content-type": "application/json",
        "webhook-id": delivery.id,
        "webhook-timestamp": sent_at,
        "webhook-signature": "v1," + base64.b64encode(signature).decode(),
    }
    try:
        reply = await outbound.request(
            "POST", run.request.webhook_url, headers=headers, content=delivery.body.encode(), max_bytes=1024
        )
        error, is_final = "" if 200 <= reply.status < 300 else f"It answered {reply.status}.", reply.status == 410
    except HarnessError as failure:
        error, is_final = failure.message, isinstance(failure, Forbidden)

    if error and not is_final and delivery.attempts < len(RETRY_SECONDS):
        outcome = {"due_at": await db(now) + timedelta(seconds=RETRY_SECONDS[delivery.attempts]), "owner": ""}
    else:
        outcome = {"due_at": None, "status": Delivery.Status.FAILED if error else Delivery.Status.DELIVERED}
    await db(transaction()(lease.write), attempts=delivery.attempts + 1, error=error, **outcome)
