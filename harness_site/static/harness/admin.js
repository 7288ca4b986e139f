// The server renders whole pages. This keeps them up to date (see ui/live.py), and sends their forms with fetch.
(() => {
  // Unfold loads htmx, whose defaults the Content-Security-Policy forbids.
  Object.assign(htmx.config, { includeIndicatorStyles: false, allowEval: false });

  const SCRIPTED = { "X-Harness-Script": "1" };
  const TOKENS = "[name=csrfmiddlewaretoken]";
  const UNITS = { day: 86400, hour: 3600, minute: 60 };
  const ANSWER_DELAY_MS = 1200;
  const RETRY_MS = [500, 1000, 2000, 5000];
  const LOAD_MS = 30_000;
  const UNREACHABLE = "Harness cannot be reached, so this page may be out of date. Trying again…";
  const SIGNED_OUT = "You are signed out, or may no longer see this page, so it is out of date.";
  const GONE = "This has been deleted.";
  const relative = new Intl.RelativeTimeFormat("en", { style: "short" });
  const sources = new WeakMap();
  const enabledAt = new Map();
  const all = (selector, root = document) => [...root.querySelectorAll(selector)];
  const byId = (id) => document.getElementById(id);
  const make = (tag, properties) => Object.assign(document.createElement(tag), properties);
  const announce = (type, detail) => dispatchEvent(new CustomEvent(`harness:${type}`, { detail }));
  let live, stream, watchdog, retry, refreshing, isStale, isKeyDown;
  let failures = 0;

  function showTimes() {
    for (const time of all("time[datetime]")) {
      const date = new Date(time.dateTime);
      const seconds = (date - Date.now()) / 1000;
      const unit = Object.keys(UNITS).find((name) => Math.abs(seconds) >= UNITS[name]);
      time.title = date.toLocaleString();
      if (seconds >= UNITS.hour) time.textContent = date.toLocaleString("en", { dateStyle: "medium", timeStyle: "short" });
      else if (-seconds > 14 * UNITS.day) time.textContent = date.toLocaleDateString("en", { dateStyle: "medium" });
      else if (unit) time.textContent = relative.format(Math.round(seconds / UNITS[unit]), unit);
      else time.textContent = seconds > 5 ? "in a moment" : "just now";
    }
  }

  // A floating note. It stays until it is closed, or replaced by one with the same id.
  function showNote(id, text, action = make("button", { textContent: "Close", onclick: () => byId(id).remove() })) {
    byId(id)?.remove();
    if (!text) return;
    const note = make("p", { id, role: "alert" });
    note.append(make("span", { textContent: text }), action);
    (byId("notes") ?? document.body.appendChild(make("div", { id: "notes" }))).append(note);
  }

  const typedIn = (root) => all("textarea, input:not([type])", root).map((field) => field.value.trim()).filter(Boolean);

  function showError(form, text) {
    const now = form.isConnected ? form : byId(form.id);
    if (now?.parentElement.checkVisibility() && !now.closest("header")) now.append(make("p", { role: "alert", textContent: text }));
    else showNote(`lost-${form.id}`, [text, ...typedIn(form).map((typed) => `You wrote: ${typed}`)].join("\n"));
  }

  // The CSRF token differs on each page, which must not count as a change.
  const sourceOf = (part) => part.outerHTML.replace(/name="csrfmiddlewaretoken" value="\w+"/g, "");

  // Swap one part, and keep its open sections, typed text, choices and error messages.
  function swap(old, part) {
    const focused = old.contains(document.activeElement) && document.activeElement;
    const touched = all("[data-touched][id]", old);
    old.replaceWith(part);
    for (const was of touched) {
      const now = byId(was.id);
      if (now && was.matches("details")) Object.assign(now, { open: was.open }).dataset.touched = "";
      else now?.replaceWith(was);
    }
    for (const form of all("form[id]", old)) {
      const [now, error] = [byId(form.id), form.querySelector("[role=alert]")];
      const isSent = form.ariaBusy || form.closest("[data-decision]")?.querySelector("[aria-busy]");
      if (now) now.ariaBusy = form.ariaBusy;
      if (error) showError(form, error.textContent);
      else if (!now && !isSent && typedIn(form).length) showError(form, "This no longer waits for you, so your text was not sent.");
    }
    if (focused) byId(focused.id)?.focus({ preventScroll: true });
  }

  const decisions = () => all("[data-decision]").map((card) => card.id);

  // The buttons of a card that is new or has moved are disabled until the user has had time to see it.
  function delayAnswers(before = decisions()) {
    for (const [index, id] of decisions().entries()) {
      if (before[index] !== id) {
        enabledAt.set(id, performance.now() + ANSWER_DELAY_MS);
        setTimeout(() => delayAnswers(), ANSWER_DELAY_MS + 20);
      }
      for (const button of all("button", byId(id))) button.disabled = performance.now() < enabledAt.get(id);
    }
  }

  // The transcript may end before the page does: on a phone, the run's details follow it.
  const hiddenBelow = () => document.querySelector(".chat").getBoundingClientRect().bottom + 16 - innerHeight;
  const showEnd = () => scrollBy(0, Math.max(0, hiddenBelow()));

  async function load() {
    const url = new URL(location);
    const tail = document.querySelector("[data-tail]")?.dataset.tail;
    if (tail) url.searchParams.set("start", tail);
    const response = await fetch(url, { headers: SCRIPTED, signal: AbortSignal.timeout(LOAD_MS) });
    if (response.redirected || [403, 404].includes(response.status)) {
      throw response.status === 403 || response.url.includes("/login/") ? SIGNED_OUT : GONE;
    }
    const fresh = new DOMParser().parseFromString(await response.text(), "text/html").getElementById("live");
    if (!response.ok || !fresh) throw UNREACHABLE;
    if (tail && fresh.querySelector("[data-later]")) return location.replace(location.pathname); // Over a page behind.
    const [follows, before] = [tail && hiddenBelow() < 120, decisions()];
    const token = fresh.querySelector(TOKENS)?.value;
    for (const part of all("[data-part]", fresh)) {
      const [old, source] = [byId(part.id), sourceOf(part)];
      if (!old) byId(part.parentElement.id)?.append(part);
      else if (sources.get(old) !== source) swap(old, part);
      sources.set(part, source);
    }
    // Signing in again, in another tab, has changed the token.
    if (token) for (const field of all(TOKENS)) field.value = token;
    delayAnswers(before);
    showTimes();
    if (follows) showEnd();
    live.dataset.stream = fresh.dataset.stream;
    announce("refreshed");
  }

  function refresh() {
    isStale = true;
    return (refreshing ??= (async () => {
      try {
        while (isStale) {
          isStale = false;
          await load();
        }
        listen();
        if (stream?.readyState !== EventSource.CONNECTING) recovered();
      } catch (problem) {
        failed(typeof problem === "string" ? problem : UNREACHABLE);
      } finally {
        refreshing = null;
      }
    })());
  }

  function recovered() {
    failures = 0;
    showNote("connection", "");
  }

  // A browser stops reconnecting a stream once a proxy answers 502, so this retries.
  function failed(problem = UNREACHABLE) {
    closeStream();
    const action = problem === SIGNED_OUT ? make("a", { textContent: "Sign in", href: "/admin/", target: "_blank" }) : "";
    if (failures && byId("connection")?.firstChild.textContent !== problem) showNote("connection", problem, action);
    clearTimeout(retry);
    if (problem !== GONE || !failures) retry = setTimeout(refresh, RETRY_MS[Math.min(failures++, RETRY_MS.length - 1)]);
  }

  function closeStream() {
    stream = stream?.close();
    clearTimeout(watchdog);
  }

  function expectMessage() {
    clearTimeout(watchdog);
    watchdog = setTimeout(() => failed(), live.dataset.quietSeconds * 1000 + 10_000);
  }

  // A browser allows six connections to a host, so a hidden tab closes its stream.
  function listen() {
    if (document.hidden || !live.dataset.stream) return closeStream();
    if (stream?.url.endsWith(live.dataset.stream)) return;
    closeStream();
    stream = new EventSource(live.dataset.stream);
    stream.onerror = () => failed();
    stream.onmessage = ({ data }) => (expectMessage(), data === "changed" && refresh());
    expectMessage();
  }

  const draftKey = (field) => `harness:draft:${field.id}${location.pathname}`;

  async function submit(event) {
    const form = event.target;
    if (!form.matches("[data-verb]")) return;
    event.preventDefault();
    if (form.ariaBusy || form.querySelector("button:disabled")) return;
    if (form.dataset.confirm && !confirm(form.dataset.confirm)) return;
    const request = { method: "POST", headers: SCRIPTED, body: new FormData(form, event.submitter) };
    // The form may be swapped meanwhile, with its fields carried over.
    const current = () => byId(form.id) ?? form;
    form.ariaBusy = "true";
    (form.querySelector("[role=alert]") ?? byId(`lost-${form.id}`))?.remove();
    const answer = await fetch(form.getAttribute("action"), request)
      .then((response) => response.json())
      .catch(() => ({ error: "Harness did not confirm that. Check that it is running and that you are signed in." }));
    if (answer.error) {
      if (form.matches("[data-on-change]")) resetChoice(form);
      showError(form, answer.error);
    } else {
      for (const field of all("[data-draft]", current())) sessionStorage.removeItem(draftKey(field));
      announce("sent", form);
      if (answer.url) return location.assign(answer.url);
      if (form.id) current().reset();
      await refresh();
    }
    current().ariaBusy = null;
  }

  function resetChoice(form) {
    form.reset();
    form.querySelector("[data-save]")?.remove();
  }

  // Each key press in a closed <select> changes its value, so a keyboard choice is saved only by Enter or Save.
  function changed({ target }) {
    const form = target.closest("[data-on-change]");
    const save = form?.querySelector("[data-save]");
    if (!form) return;
    if (target.matches("select") && isKeyDown) {
      if (!save) target.insertAdjacentHTML("afterend", '<button class="btn primary" data-save>Save</button>');
      return;
    }
    if (save && !target.matches("select")) for (const option of all("option", form)) option.selected = option.defaultSelected;
    save?.remove();
    form.requestSubmit();
  }

  // A single-choice question takes an option or the person's own words, whichever came last.
  function typed({ target }) {
    target.dataset.touched = "";
    if (target.matches("[data-draft]")) sessionStorage.setItem(draftKey(target), target.value);
    const question = target.closest("[data-decision] fieldset:has([type=radio]):has(.input)");
    if (question && target.type === "radio") question.querySelector(".input").value = "";
    else if (question) for (const option of all("[type=radio]", question)) option.checked = false;
  }

  addEventListener("submit", submit);
  addEventListener("input", typed);
  addEventListener("change", changed);
  addEventListener("keydown", (event) => {
    const form = event.target.closest("[data-verb]");
    isKeyDown = event.key !== "Enter";
    if (isKeyDown || !(event.metaKey || event.ctrlKey || form?.querySelector("[data-save]"))) return;
    event.preventDefault();
    form?.requestSubmit();
  });
  for (const type of ["keyup", "pointerdown"]) addEventListener(type, () => (isKeyDown = false));
  addEventListener("click", ({ target }) => {
    if (!target.closest("button")) target.closest("summary")?.parentElement.setAttribute("data-touched", "");
    if (target.matches("[data-copy]")) getSelection().selectAllChildren(target);
  });
  addEventListener("DOMContentLoaded", () => {
    for (const part of all("[data-part]")) sources.set(part, sourceOf(part));
    for (const field of all("[data-draft]")) {
      if ((field.value ||= sessionStorage.getItem(draftKey(field)) ?? "")) field.dataset.touched = "";
    }
    for (const field of all("[data-local-zone]")) field.value = Intl.DateTimeFormat().resolvedOptions().timeZone;
    showTimes();
    setInterval(showTimes, 30_000);
    if (!(live = byId("live"))) return;
    document.addEventListener("visibilitychange", listen);
    listen();
  });
  // Back can restore a page as it was left, with a form still busy.
  addEventListener("pageshow", ({ persisted }) => persisted && live && location.reload());
  // Unfold shows the page only once Alpine has started, which is too late for the browser's own scrolling.
  addEventListener("load", () => {
    const target = location.hash && byId(location.hash.slice(1));
    if (target) {
      target.closest("details")?.setAttribute("open", "");
      target.scrollIntoView({ block: target.matches(".file") ? "start" : "center" });
    } else if (document.querySelector("[data-tail]")) showEnd();
  });
})();
