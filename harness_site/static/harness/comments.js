// Comments on a diff's lines. The browser stores them by branch, or else by run, until they are sent as one follow-up.
(() => {
  const files = () => document.querySelector("[data-comments]");
  const storageKey = () => `harness:comments:${files().dataset.comments}`;
  const stored = () => JSON.parse(localStorage.getItem(storageKey()) ?? "{}");
  const make = (tag, properties) => Object.assign(document.createElement(tag), properties);

  function placeOf(row) {
    const { old, new: now } = row.querySelector("button").dataset;
    const place = { path: row.closest("[data-path]").dataset.path, line: Number(now || old), is_removed: !now };
    return { key: JSON.stringify(place), ...place, code: row.querySelector("code").textContent };
  }

  function save({ key, ...place }, text) {
    const comments = { ...stored(), [key]: text.trim() ? { ...place, text } : undefined };
    localStorage.setItem(storageKey(), JSON.stringify(comments));
    showCount();
  }

  function showCount() {
    const [form, comments] = [document.getElementById("review"), Object.values(stored())];
    if (!form) return;
    form.elements.comments.value = JSON.stringify(comments);
    form.querySelector("output").value = comments.length ? `${comments.length} comment${comments.length > 1 ? "s" : ""}` : "";
  }

  function boxUnder(row) {
    if (row.nextElementSibling?.matches(".comment")) return row.nextElementSibling.firstChild;
    const [place, box] = [placeOf(row), make("aside", { className: "comment" })];
    const text = make("textarea", { className: "input", rows: 2, ariaLabel: `Comment on line ${place.line}` });
    const remove = make("button", { className: "btn quiet", textContent: "Remove" });
    text.placeholder = "What should change here?";
    text.oninput = () => save(place, text.value);
    remove.onclick = () => (save(place, ""), box.remove());
    box.append(text, remove);
    box.dataset.key = place.key;
    row.after(box);
    return text;
  }

  function showComments() {
    if (!files()) return;
    const comments = stored();
    for (const box of files().querySelectorAll(".comment")) if (!comments[box.dataset.key] && box.firstChild.value) box.remove();
    for (const { path, line, is_removed, text } of Object.values(comments)) {
      const number = is_removed ? `[data-old="${line}"][data-new=""]` : `[data-new="${line}"]`;
      const gutter = files().querySelector(`[data-path="${CSS.escape(path)}"] ${number}`);
      if (gutter) boxUnder(gutter.parentElement).value = text;
    }
    showCount();
  }

  addEventListener("click", ({ target }) => {
    if (target.matches("[data-comments] [data-new]")) boxUnder(target.parentElement).focus();
  });
  addEventListener("harness:sent", ({ detail: form }) => form.id === "review" && localStorage.removeItem(storageKey()));
  for (const type of ["DOMContentLoaded", "harness:refreshed", "storage"]) addEventListener(type, showComments);
})();
