"""The admin in Chromium. Any console error, and any request to another host, fails the test."""

import json
import re
import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

from tests.admin.conftest import recipe_add, server_question, server_reply
from tests.harness_site.test_proxy import Nginx
from tests.support.daemon import SECONDS
from tests.support.model_server import Hold, call, calls, say
from tests.support.needs import need, only_scaled_out
from tests.support.trees import repository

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

TIMEOUT_MS = SECONDS * 1000

expect.set_options(timeout=TIMEOUT_MS)


@pytest.fixture(scope="module")
def browser():
    program = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)
    need(program, "chromium")
    with sync_playwright() as playwright, playwright.chromium.launch(executable_path=program, args=FLAGS) as browser:
        yield browser


@pytest.fixture(scope="module")
def tab(browser, site, owner):
    context = browser.new_context(base_url=site.url, reduced_motion="reduce", timezone_id="Europe/Paris")
    context.add_cookies([{"name": name, "value": value, "url": site.url} for name, value in owner.http.cookies.items()])
    context.set_default_timeout(TIMEOUT_MS)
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
    # A page or a route that stays would act during the next test.
    tab.unroute_all()
    tab.goto("about:blank")
    assert tab.faults == []


def press(page, name):
    page.get_by_role("button", name=name, exact=True).click()


def run_open(page, run_id, view="change"):
    page.goto(f"/admin/runs/run/{run_id}/{view}/")


def test_a_run_is_started_from_home_and_its_reply_appears_as_it_is_written(page, site, model):
    hold = Hold()
    script = model.script(say("Looking at the greeting. It is **French**.", hold=hold, hold_after=3))
    page.goto("/admin/")
    page.get_by_role("link", name="Start a run").first.click()
    page.get_by_label("Prompt*").fill(script.prompt)
    press(page, "Start run")
    expect(page.locator("#draft")).to_contain_text("Looking")
    expect(page.locator("#live")).not_to_contain_text("French")

    hold.release()
    expect(page.locator("#heading .pill")).to_have_text(["completed", "not checked"])
    expect(page.locator("#messages strong")).to_have_text("French")
    expect(page.locator("#draft")).to_be_hidden()


def test_a_message_survives_refreshes_while_it_is_typed_and_reaches_the_model(page, site, model):
    hold = Hold()
    script = model.script(calls(call("ls"), hold=hold), say("Done."))
    run_open(page, run_id := site.start_run(script, permissions={"approval": "all"}))
    page.get_by_label("Message").fill("Keep it short.")
    hold.release()
    expect(page.locator("#needs section")).to_be_visible()

    press(page, "Steer")
    expect(page.get_by_text("Not read yet")).to_be_visible()
    expect(page.get_by_label("Message")).to_have_value("")
    press(page, "Allow once")
    site.events(run_id)
    assert "Keep it short." in json.dumps(script.requests[-1].messages)


def test_a_typed_answer_replaces_the_chosen_option_and_shows_in_the_open_call(page, site, model):
    question = {"question": "Which language?", "options": [{"label": "French"}, {"label": "Welsh"}]}
    run_open(page, site.run(model.script(call("AskUserQuestion", questions=[question]), say("Done.")))["run_id"])
    page.locator("summary", has_text="AskUserQuestion").click()
    page.get_by_label("French").check()
    page.get_by_label("Your answer").fill("French, formally")
    expect(page.get_by_label("French")).not_to_be_checked()

    press(page, "Answer")
    expect(page.locator("pre", has_text=re.compile("Answer: French, formally$"))).to_be_visible()


def test_an_edit_is_shown_as_a_diff_and_made_once_it_is_allowed(page, site, model):
    (file := site.folder() / "greeting.txt").write_text("hello\n")
    script = model.script(call("edit", path=file.name, old_text="hello", new_text="bonjour"), say("Done."))
    run_open(page, site.run(script, workspace=file.parent, permissions={"approval": "destructive"})["run_id"])
    expect(page.locator("#needs .diff .good")).to_have_text("+bonjour")
    assert file.read_text() == "hello\n"

    press(page, "Allow once")
    expect(page.locator("#heading")).to_contain_text("completed")
    assert file.read_text() == "bonjour\n"


def test_on_a_phone_a_denial_that_failed_is_sent_again_with_its_reason(page, site, model):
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


def test_a_schedule_is_made_and_shown_in_the_browsers_time_zone(page):
    page.goto("/admin/runs/schedule/add/")
    expect(page.get_by_label("Time zone")).to_have_value("Europe/Paris")
    page.get_by_label("Cron").fill("30 9 1 1 *")
    page.get_by_label("Prompt").fill("New year")
    press(page, "Save")
    next_time = page.locator("#result_list tr", has_text="New year").locator("time")
    expect(next_time).to_have_text(re.compile(r"Jan 1, \d{4}, 9:30|^in "))  # In its last hour, the time is relative.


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
    site.post(f"/v1/runs/{second['run_id']}/cancel")


def test_text_in_a_card_that_disappears_is_shown_in_a_note(page, site, model):
    run_id = site.run(model.script(call("ls")), permissions={"approval": "all"})["run_id"]
    run_open(page, run_id)
    page.get_by_label("Why not").fill("Not that folder.")
    site.post(f"/v1/runs/{run_id}/cancel")
    expect(page.get_by_role("alert")).to_contain_text("You wrote: Not that folder.")


@pytest.fixture
def edited(site, model):
    """The folder and the id of a checked run that has changed `__init__.py` and added `stray`."""
    (folder := site.folder()).joinpath("__init__.py").write_text("def total():\n    return 1 + 2\n")
    script = model.script(
        call("bash", command="sed -i s/2/3/ __init__.py; echo x > stray"), say("Done."), say("Fixed.")
    )
    return folder, site.run(script, workspace=folder, check="echo 4 passed")["run_id"]


def comment(page, line, text):
    page.locator(f'#file-0 [data-new="{line}"]').click()
    page.get_by_label(f"Comment on line {line}").fill(text)


def test_home_leads_to_a_runs_check_and_its_coloured_diff(page, edited):
    page.goto("/admin/")
    page.locator(f"#ready [href*={edited[1]}]").click()
    expect(page.locator("#check pre")).to_have_text("4 passed")
    page.locator("#result").get_by_role("link", name="__init__.py").click()
    expect(page.locator(".diff mark")).to_have_text(["2", "3"])
    expect(page.locator(".diff .k").first).to_have_text("def")


def test_a_whole_run_is_undone(page, edited):
    folder, run_id = edited
    run_open(page, run_id)
    press(page, "Undo")
    expect(page.get_by_text("Restored 1 file. Removed 1 file.")).to_be_visible()
    assert [path.read_text() for path in folder.iterdir()] == ["def total():\n    return 1 + 2\n"]


def test_one_file_is_undone_without_losing_a_comment(page, edited):
    folder, run_id = edited
    run_open(page, run_id, "changes")
    comment(page, 2, "Use *args.")
    press(page, "Undo stray")

    expect(page.locator("#file-1 .pill")).to_have_text("undone")
    expect(page.get_by_label("Comment on line 2")).to_have_value("Use *args.")
    assert [path.name for path in folder.iterdir()] == ["__init__.py"]


def test_comments_from_two_tabs_are_sent_together(page, edited):
    run_open(page, edited[1], "changes")
    comment(page, 2, "Use *args.")
    with page.context.new_page() as other:
        other.goto(page.url)
        expect(other.get_by_label("Comment on line 2")).to_have_value("Use *args.")
        comment(other, 1, "Name it.")
        expect(page.locator("#review output")).to_have_text("2 comments")

    press(page, "Send to the agent")
    expect(page.locator(".typed", has_text="review comments").first).to_contain_text(
        "__init__.py:1\n> def total():\nName it.\n\n__init__.py:2\n> return 1 + 3\nUse *args."
    )
    expect(page.locator("#heading")).to_contain_text("completed")  # Or its end would change the next test's Home.


def test_an_unsent_comment_is_kept_when_the_check_is_run_again(page, site, model):
    script = model.script(call("bash", command="echo 1 > b; touch c"), say("Done."))
    run_id = site.run(script, workspace=repository(site.folder(), {"a": ""}), workspace_type="worktree", check="true")[
        "run_id"
    ]
    run_open(page, run_id, "changes")
    comment(page, 1, "Use 2.")
    press(page, "Undo c")
    press(page, "Check again")
    expect(page.locator("#heading .pill")).to_have_text(["completed", "check passed"])

    page.get_by_role("link", name="Changes").click()
    expect(page.get_by_label("Comment on line 1")).to_have_value("Use 2.")


def test_a_double_click_during_a_slow_request_sends_one_follow_up(page, edited):
    run_open(page, edited[1], "changes")
    page.get_by_label("Message").fill("Name it.")
    # Counted in the page, where both clicks have been handled by the time that `dblclick` returns.
    page.evaluate("() => { window.sent = 0; window.fetch = () => (sent++, new Promise(() => {})); }")
    page.get_by_role("button", name="Send to the agent").dblclick()
    assert page.evaluate("sent") == 1


def test_an_older_tab_cannot_continue_a_run_again(page, site, edited):
    run_open(page, run_id := edited[1], "changes")
    site.wait(site.post(f"/v1/runs/{run_id}/continue", prompt="From elsewhere.")["run_id"])
    page.get_by_label("Message").fill("And again.")
    press(page, "Send to the agent")

    expect(page.get_by_role("alert")).to_contain_text("has been continued")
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


def test_a_recipes_error_is_shown_beside_its_steps_which_can_be_corrected(page):
    steps = json.dumps([{"tool": "sql.query", "args": {"sql": "SELECT ?", "params": ["$numbr"]}}])
    page.goto("/admin/recipes/recipe/add/")
    page.get_by_label("Name").fill("corrected")
    page.get_by_label("Parameters").fill('{"number": 1}')
    page.locator("#id_steps").fill(steps)
    press(page, "Save")
    expect(page.locator(".form-row", has=page.locator("#id_steps"))).to_contain_text("$numbr has no value")

    page.locator("#id_steps").fill(steps.replace("numbr", "number"))
    press(page, "Save")
    expect(page.get_by_label("number")).to_have_value("1")


@pytest.fixture
def doubling(page, owner):
    """The name of a recipe that doubles a number. Its page is open, with 21 typed in."""
    steps = [{"tool": "sql.query", "args": {"sql": "SELECT ? * 2 AS doubled", "params": ["$number"]}}]
    name, path = recipe_add(owner, json.dumps(steps), params='{"number": 1}')
    page.goto(f"/admin/{path}run/")
    page.get_by_label("number").fill("21")
    return name


def test_a_dry_run_shows_the_calls_and_starts_no_job(page, site, doubling):
    press(page, "Dry run")
    expect(page.locator(".steps")).to_contain_text("[21]")
    assert site.get("/v1/jobs", recipe=doubling)["jobs"] == []


def test_a_job_is_saved_as_a_recipe_with_its_parameters_under_an_unused_name(page, doubling):
    press(page, "Run")
    expect(page.locator(".output")).to_contain_text('"doubled": 42')
    page.get_by_label("Name").fill(doubling)
    press(page, "Save")
    expect(page.get_by_role("alert")).to_contain_text("already")

    page.get_by_label("Name").fill(f"{doubling}-21")
    press(page, "Save")
    expect(page.get_by_label("number")).to_have_value("21")


@pytest.fixture
def tools_open(server, page):
    """In this order, the page is closed before the server is deleted. Otherwise it would refresh and log a 404."""
    page.goto(f"/admin/{server.path}status/")


def test_a_tools_row_is_reset_when_its_change_is_refused(tools_open, page):
    posts = []
    page.route("**/set_tool/", lambda route: (posts.append(route), route.fulfill(json={"error": "Not saved."})))
    page.get_by_label("Tier of echo").press("ArrowDown")
    expect(page.get_by_role("button", name="Save")).to_be_visible()
    page.get_by_label("echo is on").click()

    expect(page.get_by_role("alert")).to_have_text("Not saved.")
    expect(page.get_by_label("echo is on")).to_be_checked()
    assert (len(posts), page.get_by_label("Tier of echo").input_value()) == (1, "")


def test_a_tool_keeps_its_tier_when_it_is_switched_off(tools_open, page):
    page.get_by_label("Tier of echo").select_option("safe")
    expect(page.locator("#tools .pill").first).to_have_text("safe")
    page.get_by_label("echo is on").click()
    expect(page.locator("#tools .pill").first).to_have_text("off")
    expect(page.get_by_label("Tier of echo")).to_have_value("safe")
