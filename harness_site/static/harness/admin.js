// Pages arrive whole. This keeps them up to date (see ui/live.py) and sends their forms without leaving them.
(() => {
  Object.assign(htmx.config, { includeIndicatorStyles: false, allowEval: false });

  const SCRIPTED = { "X-Harness-Script": "1" };
  const UNITS = { day: 86400, hour: 3600, minute: 60 };
  const relative = new Intl.RelativeTimeFormat("en", { style: "short" });
  const sources = new WeakMap();
  const all = (selector, root = document) => [...root.querySelectorAll(selector)];
  let live, stream, refreshing, isStale;

  function showTimes() {
    for (const time of all("time[datetime]")) {
      const date = new Date(time.dateTime);
      const seconds = (date - Date.now()) / 1000;
      const unit = Object.keys(UNITS).find((name) => Math.abs(seconds) >= UNITS[name]);
      time.title = date.toLocaleString();
      if (Math.abs(seconds) > 14 * UNITS.day) time.textContent = date.toLocaleDateString("en", { dateStyle: "medium" });
      else if (unit) time.textContent = relative.format(Math.round(seconds / UNITS[unit]), unit);
      else time.textContent = seconds > 5 ? "in a moment" : "just now";
    }
  }

  // The token is masked afresh on each page, which is no change.
  const sourceOf = (part) => part.outerHTML.replace(/name="csrfmiddlewaretoken" value="\w+"/g, "");

  // Swap one part, and keep what the reader has opened, typed and chosen in it.
  function swap(old, part) {
    const focused = old.contains(document.activeElement) && document.activeElement;
    const touched = all("[data-touched][id]", old);
    old.replaceWith(part);
    for (const was of touched) {
      const now = document.getElementById(was.id);
      if (now && was.matches("details")) Object.assign(now, { open: was.open }).dataset.touched = "";
      else now?.replaceWith(was);
    }
    if (focused) document.getElementById(focused.id)?.focus({ preventScroll: true });
  }

  // A transcript's end is not the page's: on a phone, the run's facts come after it.
  const belowSight = () => document.querySelector(".chat").getBoundingClientRect().bottom + 16 - innerHeight;
  const showEnd = () => scrollBy(0, Math.max(0, belowSight()));

  async function load() {
    const url = new URL(location);
    const tail = document.querySelector("[data-tail]")?.dataset.tail;
    if (tail) url.searchParams.set("start", tail);
    const response = await fetch(url, { headers: SCRIPTED });
    if (response.redirected || response.status === 403) return location.reload();
    const fresh = new DOMParser().parseFromString(await response.text(), "text/html").getElementById("live");
    if (!fresh) return;
    if (fresh.querySelector("[data-later]")) return location.replace(location.pathname); // Over a page behind.
    const follows = tail && belowSight() < 120;
    for (const part of all("[data-part]", fresh)) {
      const old = document.getElementById(part.id);
      const source = sourceOf(part);
      if (!old) document.getElementById(part.parentElement.id)?.append(part);
      else if (sources.get(old) !== source) swap(old, part);
      sources.set(part, source);
    }
    showTimes();
    if (follows) showEnd();
    live.dataset.stream = fresh.dataset.stream;
    listen();
  }

  async function refresh() {
    isStale = true;
    if (refreshing) return;
    refreshing = true;
    try {
      while (isStale) {
        isStale = false;
        await load();
      }
    } catch {
      // The daemon is away. The stream reconnects, and its first message asks again.
    } finally {
      refreshing = false;
    }
  }

  // A browser has six connections to a host, so a hidden tab gives its own back.
  function listen() {
    const url = document.hidden ? "" : live.dataset.stream;
    if (url && !stream) stream = Object.assign(new EventSource(url), { onmessage: refresh });
    else if (!url) stream = stream?.close();
  }

  async function submit(event) {
    const form = event.target;
    if (!form.matches("[data-verb]")) return;
    event.preventDefault();
    if (form.ariaBusy || (form.dataset.confirm && !confirm(form.dataset.confirm))) return;
    const action = form.getAttribute("action");
    const request = { method: "POST", headers: SCRIPTED, body: new FormData(form, event.submitter) };
    form.ariaBusy = "true";
    form.querySelector("[role=alert]")?.remove();
    const answer = await fetch(action, request)
      .then((response) => response.json())
      .catch(() => ({ error: "Harness did not take that. Check that it is running and that you are signed in." }));
    if (answer.url) return location.assign(answer.url);
    form.ariaBusy = null;
    if (answer.error) {
      form.append(Object.assign(document.createElement("p"), { role: "alert", textContent: answer.error }));
    } else {
      // The form may have been swapped meanwhile, with its fields carried over.
      document.getElementById(form.id)?.reset();
      refresh();
    }
  }

  addEventListener("submit", submit);
  addEventListener("input", ({ target }) => (target.dataset.touched = ""));
  addEventListener("change", ({ target }) => target.closest("[data-on-change]")?.requestSubmit());
  addEventListener("keydown", (event) => {
    if (event.key === "Enter" && (event.metaKey || event.ctrlKey)) event.target.closest("[data-verb]")?.requestSubmit();
  });
  addEventListener("click", ({ target }) => {
    target.closest("summary")?.parentElement.setAttribute("data-touched", "");
    if (target.matches("[data-copy]")) getSelection().selectAllChildren(target);
  });
  addEventListener("DOMContentLoaded", () => {
    for (const part of all("[data-part]")) sources.set(part, sourceOf(part));
    showTimes();
    setInterval(showTimes, 30_000);
    if (!(live = document.getElementById("live"))) return;
    document.addEventListener("visibilitychange", listen);
    listen();
  });
  // Unfold shows the page only once Alpine has started, which is too late for the browser's own scrolling.
  addEventListener("load", () => {
    if (location.hash) document.getElementById(location.hash.slice(1))?.scrollIntoView({ block: "center" });
    else if (document.querySelector("[data-tail]")) showEnd();
  });
})();
