"""The admin in Chromium. Any console error, and any request to another host, fails the test."""

import json
import re
import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

from tests.admin.conftest import server_question, server_reply
from tests.harness_site.test_proxy import Nginx
from tests.support.model_server import Hold, call, calls, say
from tests.support.needs import need, only_scaled_out

# These keep Chromium off the network, and halve its CPU time by reusing one renderer for every page.
UNUSED_FEATURES = (
    "MediaRouter,DialMediaRouteProvider,Translate,OptimizationHints,BackForwardCache,RenderDocument,"
    "ProactivelySwapBrowsingInstance,SpareRendererForSitePerProcess,WebUIOmniboxPopup,WebUIOmniboxAimPopup,"
    "InitialWebUI,WebUIReloadButton"
)
FLAGS = [
    *(f"--disable-{name}" for name in ("gpu", "gpu-compositing", "software-rasterizer", "site-isolation-trials")),
    *(f"--disable-{name}" for name in ("quic", "background-networking", "component-update")),
    f"--disable-features={UNUSED_FEATURES}",
]

expect.set_options(timeout=20_000)


@pytest.fixture(scope="module")
def browser():
    program = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)
    need(program, "chromium")
    with sync_playwright() as playwright, playwright.chromium.launch(executable_path=program, args=FLAGS) as browser:
        yield browser


@pytest.fixture(scope="module")
def tab(browser, site, owner):
    context = browser.new_context(base_url=site.url, reduced_motion="reduce")
    context.add_cookies([{"name": name, "value": value, "url": site.url} for name, value in owner.http.cookies.items()])
    page = context.new_page()
    page.faults = []
    page.on("console", lambda message: message.type == "error" and page.faults.append(message.text))
    page.on("pageerror", lambda error: page.faults.append(error))
    page.on("request", lambda request: request.url.startswith(site.url) or page.faults.append(request.url))
    page.on("dialog", lambda dialog: dialog.accept() if dialog.type == "confirm" else page.faults.append(dialog))
    return page


@pytest.fixture
def page(tab):
    tab.faults.clear()
    tab.set_viewport_size({"width": 1280, "height": 800})
    yield tab
    assert tab.faults == []


def press(page, name):
    page.get_by_role("button", name=name, exact=True).click()


def test_a_run_is_started_watched_answered_approved_read_and_undone(page, site, model):
    folder, hold = site.folder(), Hold()
    (folder / "greeting.txt").write_text("hello\n")
    options = [{"label": "French"}, {"label": "Welsh"}]
    ask = call("AskUserQuestion", questions=[{"question": "Which language?", "options": options}])
    script = model.script(
        calls(ask, text="Looking at the greeting before I change anything.", hold=hold, hold_after=3),
        call("edit", path="greeting.txt", old_text="hello", new_text="bonjour"),
        say("It is **French** now."),
    )

    page.goto("/admin/")
    page.get_by_role("link", name="Add run").click()
    page.get_by_label("Prompt*").fill(script.prompt)
    page.get_by_label("Workspace").fill(str(folder))
    page.get_by_label("Ask me").select_option("destructive")
    press(page, "Start run")
    expect(page.locator("#draft")).to_contain_text("Looking")
    expect(page.locator("#live")).not_to_contain_text("anything.")
    page.get_by_label("Message").fill("Keep it short.")
    hold.release()

    page.get_by_label("French").check()
    expect(page.get_by_text("before I change anything.")).to_have_count(1)
    expect(page.get_by_label("Message")).to_have_value("Keep it short.")
    press(page, "Steer")
    expect(page.get_by_text("Not read yet")).to_be_visible()
    expect(page.get_by_label("Message")).to_have_value("")
    page.locator("summary", has_text="AskUserQuestion").click()
    page.get_by_label("Your answer").fill("French, formally")
    press(page, "Answer")

    expect(page.locator("#needs .diff .good")).to_have_text("+bonjour")
    expect(page.locator("pre", has_text=re.compile("Answer: French, formally$"))).to_be_visible()
    assert (folder / "greeting.txt").read_text() == "hello\n"
    press(page, "Allow once")
    expect(page.locator("#messages strong")).to_have_text("French")
    expect(page.locator("#heading .pill")).to_have_text(["completed", "not checked"])
    assert "Keep it short." in json.dumps(script.requests[-1].messages)

    page.get_by_role("link", name="Changes").click()
    expect(page.locator(".file .diff .bad")).to_have_text("-hello")
    assert (folder / "greeting.txt").read_text() == "bonjour\n"
    press(page, "Undo")
    expect(page.get_by_text("Restored 1 file.")).to_be_visible()
    assert (folder / "greeting.txt").read_text() == "hello\n"


def test_on_a_phone_home_shows_a_new_approval_and_a_denials_reason_reaches_the_model(page, site, model):
    page.set_viewport_size({"width": 320, "height": 700})
    page.goto("/admin/")
    command = f"echo {'x' * 300}"
    script = model.script(call("bash", command=command, unsandboxed=True), say("Understood."))
    run_id = site.start_run(script)

    card = page.locator("#needs section", has_text=command)
    card.get_by_label("Why not").fill("Use the sandbox.")
    page.route("**/deny/", lambda route: route.fulfill(json={"error": f"Not saved: {command}"}), times=1)
    card.get_by_role("button", name="Deny").click()
    expect(card.get_by_role("alert")).to_contain_text("Not saved")
    assert page.evaluate("document.documentElement.scrollWidth") == 320
    card.get_by_role("button", name="Deny").click()

    expect(card).to_have_count(0)
    assert "Use the sandbox." in site.outputs(run_id)[0]


def test_forms_with_long_choices_fit_a_phone(page):
    page.set_viewport_size({"width": 320, "height": 700})
    for path in ("auth/group/add/", "harness_site/apikey/add/"):
        page.goto(f"/admin/{path}")
        assert page.evaluate("document.documentElement.scrollWidth") == 320, path


def test_a_servers_question_is_answered_in_its_form(page, site, server):
    fields = {"seats": {"type": "integer"}, "side": {"enum": ["Aisle", "Window"]}}
    fields["meals"] = {"type": "array", "items": {"enum": ["Lunch", "Tea", "Dinner"]}}
    job_id, approval_id = server_question(site, server, fields)
    page.goto(f"/admin/runs/approval/{approval_id}/change/")
    for choice in ("Window", "Lunch", "Dinner"):
        page.get_by_label(choice).check()
    page.get_by_label("seats").fill("two")
    press(page, "Send")
    expect(page.get_by_role("alert")).to_contain_text("seats")

    page.get_by_label("seats").fill("2")
    press(page, "Send")
    assert server_reply(site, job_id) == {"seats": 2, "side": "Window", "meals": ["Lunch", "Dinner"]}


def test_a_schedules_next_time_is_readable_without_a_pointer(page, site):
    schedule = site.post("/v1/schedules", name="New year", cron="0 0 1 1 *", prompt="Go.")
    page.goto("/admin/runs/schedule/?q=New+year")
    expect(page.locator("#result_list time")).to_have_text(re.compile(r"(Jan 1|Dec 31), \d{4}, \d+:\d\d"))
    site.http.delete(f"/v1/schedules/{schedule['id']}")


def test_an_open_changes_page_shows_the_end_of_the_run_after_a_refresh_has_failed(page, site, model):
    hold = Hold()
    script = model.script(calls(call("write", path="late.txt", content="x"), hold=hold), say("Done."))
    run_id = site.start_run(script, workspace=site.folder())
    path = f"/admin/runs/run/{run_id}/changes/"

    def break_refreshes(route):
        return route.fulfill(body="Not the page") if "x-harness-script" in route.request.headers else route.continue_()

    page.route(f"**{path}", break_refreshes)
    page.goto(path)
    expect(page.get_by_role("alert")).to_contain_text("cannot be reached")
    hold.release()
    site.wait(run_id)
    page.unroute(f"**{path}")

    expect(page.locator("#heading")).to_contain_text("completed")
    expect(page.locator("#file-0")).to_contain_text("late.txt")
    expect(page.get_by_role("alert")).to_have_count(0)


def test_a_second_click_does_not_approve_the_card_that_moves_under_it(page, site, model):
    ask = {"permissions": {"approval": "all"}}
    first, second = (site.run(model.script(call("ls"), say("Done.")), **ask) for _ in range(2))
    page.goto("/admin/")
    moved = page.locator(f"#allow-{second['approval']['id']} button").first
    # In the page, since a slow machine could otherwise click only once the card has been there for a while.
    page.evaluate(
        """([first, second]) => new Promise((done) => {
            const button = (id) => document.querySelector(`#allow-${id} button`);
            addEventListener("harness:refreshed", function clickAgain() {
                if (button(first)) return;
                removeEventListener("harness:refreshed", clickAgain);
                done(button(second).click());
            });
            button(first).click();
        })""",
        [first["approval"]["id"], second["approval"]["id"]],
    )

    expect(moved).to_be_enabled()
    assert site.wait(second["run_id"])["status"] == "waiting_for_approval"
    page.locator(f"#reason-{second['approval']['id']}").fill("Not that folder.")
    site.post(f"/v1/runs/{second['run_id']}/cancel")
    expect(page.get_by_role("alert")).to_contain_text("You wrote: Not that folder.")


def test_comments_from_two_tabs_go_back_as_one_run_and_one_file_is_undone(page, site, model):
    folder = site.folder()
    (folder / "__init__.py").write_text("def total():\n    return 1 + 2\n")
    work = call("bash", command="sed -i s/2/3/ __init__.py; echo x > stray")
    script = model.script(work, say("Done."), say("Mended."))
    run_id = site.run(script, workspace=folder, check="echo 4 passed")["run_id"]
    page.goto("/admin/")
    page.locator(f"#ready [href*={run_id}]").click()
    expect(page.locator("#check pre")).to_have_text("4 passed")
    page.locator("#result").get_by_role("link", name="__init__.py").click()
    expect(page.locator(".diff mark")).to_have_text(["2", "3"])
    expect(page.locator(".diff .k").first).to_have_text("def")

    page.locator("#file-0 .good").get_by_label("Line 2").click()
    page.get_by_label("Comment on line 2").fill("Use *args.")
    press(page, "Undo stray")
    expect(page.locator("#file-1 .pill")).to_have_text("undone")
    assert [path.name for path in folder.iterdir()] == ["__init__.py"]
    with page.context.new_page() as other:
        other.goto(page.url)
        expect(other.get_by_label("Comment on line 2")).to_have_value("Use *args.")
        other.locator("#file-0").get_by_label("Line 1", exact=True).click()
        other.get_by_label("Comment on line 1").fill("Name it.")
        expect(page.locator("#review output")).to_have_text("2 comments")

        held = []
        page.route("**/follow_up/", lambda route: held.append(route))
        page.get_by_role("button", name="Send to the agent").dblclick()
        expect(page.locator("#review")).to_have_attribute("aria-busy", "true")
        [request] = held
        request.continue_()
        page.unroute("**/follow_up/")
        expect(page.locator(".typed", has_text="review comments").first).to_contain_text(
            "__init__.py:2\n> return 1 + 3\nUse *args."
        )
        other.get_by_label("Message").fill("And again.")
        press(other, "Send to the agent")
        expect(other.get_by_role("alert")).to_contain_text("has been continued")
    assert len(site.get("/v1/runs", conversation_id=run_id)["runs"]) == 2


@only_scaled_out
def test_behind_nginx_a_page_says_that_harness_is_unreachable_and_recovers_with_its_text(browser, new_daemon, model):
    daemon, hold = new_daemon(), Hold()
    with Nginx(daemon, servers=1) as proxy, browser.new_context(ignore_https_errors=True) as context:
        run_id = daemon.start_run(model.script(say("Back again.", hold=hold)))
        page = context.new_page()
        page.goto(daemon.harness("login").stdout.strip())
        page.goto(f"{proxy.url}/admin/runs/run/{run_id}/change/")
        page.get_by_label("Message").fill("Half a thought")
        daemon.stop()
        expect(page.get_by_role("alert")).to_contain_text("cannot be reached")

        hold.release()
        daemon.start()
        expect(page.locator("#heading")).to_contain_text("completed")
        expect(page.get_by_role("alert")).to_have_count(0)
        expect(page.get_by_label("Message")).to_have_value("Half a thought")


def test_what_a_model_or_a_tool_wrote_stays_text(page, site, model):
    folder = site.folder()
    markup = '<img src=x onerror="alert(1)"><div x-init="alert(2)">tag</div></pre><script>alert(3)</script>'
    reply = f"{markup}\n\n![picture]({model.url}/picture.png) [link](javascript:alert(4))"
    script = model.script(
        call("write", path="<b>.txt", content=markup), call("read", path="<b>.txt"), say(reply), prompt=markup
    )
    run_id = site.run(script, workspace=folder)["run_id"]

    for path in (f"runs/run/{run_id}/change/", f"runs/run/{run_id}/changes/", "conversations/conversation/?q=onerror"):
        page.goto(f"/admin/{path}")
        expect(page.locator("#content")).to_contain_text('<div x-init="alert(2)">')
        expect(page.locator("#content").locator("img, script, [x-init*=alert], [href^=javascript]")).to_have_count(0)
    expect(page.locator("mark").first).to_have_text("onerror")


def test_a_recipe_is_written_corrected_tried_run_and_saved_again(page):
    steps = [{"tool": "sql.query", "args": {"sql": "SELECT ? * 2 AS doubled", "params": ["$numbr"]}}]
    page.goto("/admin/recipes/recipe/add/")
    page.get_by_label("Name").fill("double")
    page.get_by_label("Parameters").fill('{"number": 1}')
    page.locator("#id_steps").fill(json.dumps(steps))
    press(page, "Save")
    expect(page.locator(".form-row", has=page.locator("#id_steps"))).to_contain_text("$numbr has no value")

    page.locator("#id_steps").fill(json.dumps(steps).replace("numbr", "number"))
    press(page, "Save")
    page.get_by_label("number").fill("21")
    press(page, "Dry run")
    expect(page.locator(".steps")).to_contain_text("[21]")
    expect(page.get_by_text("Past jobs")).to_have_count(0)
    press(page, "Run")
    expect(page.locator(".output")).to_contain_text('"doubled": 42')

    page.get_by_label("Name").fill("double")
    press(page, "Save")
    expect(page.get_by_role("alert")).to_contain_text("already")
    page.get_by_label("Name").fill("double-21")
    press(page, "Save")
    expect(page.get_by_label("number")).to_have_value("21")


def test_a_servers_tool_is_given_a_tier_and_switched_off_in_place(page, server):
    page.goto(f"/admin/{server.path}status/")

    posts = []
    page.route("**/set_tool/", lambda route: posts.append(route.fulfill(json={"error": "Not saved."})))
    page.get_by_label("Tier of echo").press("ArrowDown")
    expect(page.get_by_role("button", name="Save")).to_be_visible()
    page.get_by_label("echo is on").click()
    expect(page.get_by_role("alert")).to_have_text("Not saved.")
    expect(page.get_by_label("echo is on")).to_be_checked()
    assert (len(posts), page.get_by_label("Tier of echo").input_value()) == (1, "")
    page.unroute("**/set_tool/")

    page.get_by_label("Tier of echo").select_option("safe")
    expect(page.locator("#tools .pill").first).to_have_text("safe")
    page.get_by_label("echo is on").uncheck()
    expect(page.locator("#tools .pill").first).to_have_text("off")
    expect(page.get_by_label("Tier of echo")).to_have_value("safe")
