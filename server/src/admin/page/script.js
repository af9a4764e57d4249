// Shows what the server has rendered for the address's fragment, and asks again every few seconds.
"use strict";

const REFRESH_MS = 5000;
const PATIENCE_MS = 20000;
const TYPING_MS = 300;

const [view, notice, signIn, token, forget, find] = [
  "view", "notice", "sign-in", "token", "forget", "find",
].map((id) => document.getElementById(id));

let needsToken = "needsToken" in document.body.dataset;
let timer;
let latest = 0;
let shown = null;

function say(text) {
  notice.textContent = text;
  notice.hidden = !text;
}

function fail(cause) {
  say(`${shown ? "Not up to date" : "Nothing to show"}: ${cause}.`);
}

function show(html) {
  // Replacing it would clear a selection that is about to be copied.
  if (html === shown || (shown && html && !getSelection().isCollapsed)) return;
  const scrolled = [...view.querySelectorAll(".table")].map((it) => [it.id, it.scrollLeft]);
  const focused = document.activeElement.getAttribute("href");
  view.innerHTML = shown = html;
  for (const [id, left] of scrolled) document.getElementById(id)?.scrollTo(left, 0);
  [...view.querySelectorAll("a")].find((it) => it.getAttribute("href") === focused)?.focus({ preventScroll: true });
}

async function refresh() {
  clearTimeout(timer);
  const [own, secret] = [++latest, sessionStorage.getItem("token")];
  signIn.hidden = !needsToken || secret !== null;
  find.hidden = !signIn.hidden;
  forget.hidden = secret === null;
  if (!signIn.hidden) return show("");
  if (document.hidden) return;
  try {
    const headers = secret === null ? {} : { Authorization: `Bearer ${secret}` };
    const signal = AbortSignal.timeout(PATIENCE_MS);
    const response = await fetch(`page/view?${location.hash.slice(1)}`, { headers, signal });
    const body = await response.text();
    if (own !== latest) return;
    if (response.ok) {
      say("");
      show(body);
    } else {
      const isOurs = response.headers.get("Content-Type") === "application/json";
      const cause = isOurs ? JSON.parse(body).error.message : `status ${response.status}`;
      if (response.status === 401) return askForToken(`Refused: ${cause}.`);
      fail(cause);
    }
  } catch {
    if (own !== latest) return;
    fail("the server does not answer");
  }
  timer = setTimeout(refresh, REFRESH_MS);
}

function askForToken(cause) {
  sessionStorage.removeItem("token");
  needsToken = true;
  say(cause);
  refresh();
}

function navigate() {
  const asked = new URLSearchParams(location.hash.slice(1));
  find.value = asked.get("find") ?? "";
  find.placeholder = asked.has("job") ? "Find a host" : "Find a job";
  document.title = asked.has("job") ? `${asked.get("job")} · Muster` : "Muster";
  say("");
  show("");
  refresh();
}

signIn.addEventListener("submit", (event) => {
  event.preventDefault();
  const secret = token.value.trim();
  token.value = "";
  // A header cannot carry anything else.
  if (!/^[!-~]+$/.test(secret)) return say("A token is printable ASCII, with no spaces.");
  sessionStorage.setItem("token", secret);
  refresh();
});
forget.addEventListener("click", () => askForToken(""));
find.addEventListener("input", () => {
  const asked = new URLSearchParams(location.hash.slice(1));
  find.value ? asked.set("find", find.value) : asked.delete("find");
  history.replaceState(null, "", `#${asked}`);
  clearTimeout(timer);
  timer = setTimeout(refresh, TYPING_MS);
});
addEventListener("hashchange", navigate);
document.addEventListener("visibilitychange", refresh);
navigate();
