"""Metrics, and the set-up behind a TLS proxy."""

import socket

from prometheus_client.parser import text_string_to_metric_families

from tests.support.model_server import Hold, say

PUBLIC = "harness.example.com"


def scrape(daemon):
    families = text_string_to_metric_families(daemon.http.get("/metrics").text)
    return {(each.name, *sorted(each.labels.values())): each.value for family in families for each in family.samples}


def test_metrics_follow_a_run(daemon, model):
    hold, before = Hold(), scrape(daemon)
    run_id = daemon.start_run(model.script(say("Done.", hold=hold)))
    assert hold.reached.wait(20)
    with daemon.http.stream("GET", f"/v1/runs/{run_id}/events"):
        during = scrape(daemon)
    hold.release()
    daemon.wait(run_id)
    after = scrape(daemon)

    assert min(during["harness_work", "run", "running"], during["harness_open_streams",]) >= 1
    for name in (("harness_work", "completed", "run"), ("harness_cost_usd_total", "gpt-6.2-sol")):
        assert after[name] > before.get(name, 0)


def test_behind_a_tls_proxy_the_deploy_check_is_clean_and_loopback_still_works(new_daemon):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    daemon = new_daemon(HARNESS_PUBLIC_URL=f"https://{PUBLIC}", HARNESS_ADDR=f"127.0.0.1:{port}").start()

    assert "no issues" in daemon.harness("check", "--deploy", "--fail-level", "WARNING").stdout
    proxied = daemon.http.get("/admin/login/", headers={"Host": PUBLIC, "X-Forwarded-Proto": "https"})
    assert "max-age=" in proxied.headers["Strict-Transport-Security"]
    assert "Secure" in proxied.headers["Set-Cookie"]
    plain = daemon.http.get("/admin/", headers={"Host": PUBLIC, "X-Forwarded-Proto": "http"})
    assert plain.headers["Location"] == f"https://{PUBLIC}/admin/"
    assert daemon.get("/v1/runs")["runs"] == []
    token = proxied.cookies["harness_csrf"]
    for host, origin in ((PUBLIC, f"https://{PUBLIC}"), (f"127.0.0.1:{port}", daemon.url)):
        headers = {"Host": host, "Origin": origin, "Cookie": f"harness_csrf={token}", "X-CSRFToken": token}
        assert daemon.http.post("/admin/login/", headers=headers).status_code == 200
