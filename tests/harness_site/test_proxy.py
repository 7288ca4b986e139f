"""The documented nginx configuration, with a real nginx and TLS, in front of two servers."""

import signal
import ssl
import subprocess
from pathlib import Path

import httpx2

from tests.support import servers
from tests.support.daemon import read_events
from tests.support.model_server import Hold, say
from tests.support.needs import need_program, only_scaled_out

DOCUMENTED = Path(__file__).parents[2] / "docs/deploy/nginx.conf"


class Nginx(servers.Server):
    stop_signal = signal.SIGTERM

    def __init__(self, daemon, servers=2):
        self.daemon, self.servers = daemon, servers

    def prepare(self):
        self.url = self.daemon.env["HARNESS_PUBLIC_URL"] = f"https://localhost:{self.port}"
        self.backends = [self.daemon.start(), *(self.daemon.twin().start() for _ in range(1, self.servers))]
        certify = "req -x509 -newkey rsa:2048 -nodes -subj /CN=localhost -keyout privkey.pem -out fullchain.pem"
        subprocess.run([need_program("openssl"), *certify.split()], cwd=self.folder, check=True, capture_output=True)
        text = DOCUMENTED.read_text().replace("/etc/harness/tls", str(self.folder))
        for number, backend in enumerate(self.backends, 1):
            text = text.replace(f"web{number}:8080", backend.url.removeprefix("http://"))
        text = text.replace("server web2:8080;", "")
        (self.folder / "nginx.conf").write_text(text.replace("listen 443", f"listen 127.0.0.1:{self.port}"))

    def command(self):
        settings = f"daemon off; pid {self.folder}/pid;"
        return [need_program("nginx"), "-e", "stderr", "-c", self.folder / "nginx.conf", "-g", settings]


@only_scaled_out
def test_the_admin_and_streams_work_behind_tls(new_daemon, model):
    daemon = new_daemon()
    with Nginx(daemon) as proxy:
        trust = ssl.create_default_context(cafile=proxy.folder / "fullchain.pem")
        with httpx2.Client(base_url=proxy.url, verify=trust, trust_env=False, follow_redirects=True, timeout=30) as web:
            page = web.get(daemon.harness("login").stdout.strip())
            assert str(page.url) == f"{proxy.url}/admin/"
            assert all(cookie.secure for cookie in web.cookies.jar)
            add = "/admin/conversations/price/add/"
            web.get(add)
            form = {
                "model": "mine",
                "input_usd": 1,
                "output_usd": 2,
                "csrfmiddlewaretoken": web.cookies["harness_csrf"],
            }
            assert web.post(add, data=form, headers={"Origin": "https://other.example"}).status_code == 403
            assert web.post(add, data={"model": "mine"}, headers={"Origin": proxy.url}).status_code == 403
            assert web.post(add, data=form, headers={"Origin": proxy.url}).status_code == 200
            assert daemon.sql("SELECT model FROM conversations_price") == [("mine",)]

            web.headers["Authorization"] = f"Bearer {daemon.token}"
            script = model.script(say("one two", hold=(hold := Hold()), hold_after=2))
            run_id = web.post("/v1/runs", json={"prompt": script.prompt}).json()["run_id"]
            with web.stream("GET", f"/v1/runs/{run_id}/events") as stream:
                events = read_events(stream)
                # While the model is held, so nginx has not buffered it.
                assert any(event["type"] == "assistant.message.delta" for event in events)
                hold.release()
                assert list(events)[-1]["type"] == "run.completed"
