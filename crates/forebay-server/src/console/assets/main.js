// Shows the page that the address names, or asks for a token.

import { areScopesKnown, forgetScopes, loadScopes, may, scopes } from "./access.js";
import { changedAddress, currentPath, currentQuery, remember } from "./address.js";
import { token } from "./api.js";
import { auditPage } from "./audit.js";
import { clearedPage } from "./cleared.js";
import { copy } from "./clipboard.js";
import { form, h } from "./dom.js";
import { moment } from "./format.js";
import { labPage } from "./lab.js";
import { keepLive, showConnection } from "./live.js";
import { overviewPage } from "./overview.js";
import { empty, field } from "./parts.js";
import { subscriptionsPage } from "./subscription-search.js";
import { subscriptionPage } from "./subscription.js";
import { pinned } from "./time.js";
import { topicPage } from "./topic.js";
import { tracePage } from "./trace.js";

const THEME = "forebay-theme";
/** A page may return a function that follows a change of the address's query; otherwise it is built afresh. */
const PAGES = [
  [/^$/, overviewPage],
  [/^subscriptions$/, subscriptionsPage],
  [/^subscriptions\/([\w.:-]+)(?:\/(attempts|dead-letters|replay))?$/, subscriptionPage],
  [/^topics\/([\w.:-]+)$/, topicPage],
  [/^topics\/([\w.:-]+)\/trace$/, tracePage],
  [/^earlier$/, clearedPage],
  [/^audit$/, auditPage],
  [/^lab(?:\/(scenario|live)\/([\w.:-]+))?$/, labPage],
  [/^/, ({ root }) => root.append(empty("No such page", h("a", { href: "#/" }, "Back to the overview")))],
];
const NAVIGATION = [
  ["to-overview", overviewPage, () => !may.seeOnlyOne()],
  ["to-subscriptions", subscriptionsPage, () => may.list() && !may.seeOnlyOne()],
  ["to-earlier", clearedPage, may.monitor],
  ["to-audit", auditPage, may.administer],
  ["to-lab", labPage, may.monitor],
];

const root = document.querySelector("main");
const signOut = document.getElementById("sign-out");
let leaving = new AbortController();
let shown = {};

/** Ends the present page, and gives the next one its place and the signal of its own end. */
function blankPage(page) {
  leaving.abort();
  leaving = new AbortController();
  shown = {};
  for (const dialog of document.querySelectorAll("dialog")) dialog.close();
  for (const [id, target, isAllowed] of NAVIGATION) {
    Object.assign(document.getElementById(id), { hidden: !isAllowed(), ariaCurrent: page === target ? "page" : null });
  }
  root.replaceChildren();
  showConnection("");
  signOut.hidden = !token.get();
  document.getElementById("expiry").textContent = scopes.expires_at ? `Access ends ${moment(scopes.expires_at)}` : "";
  document.title = "Forebay";
  return { root, signal: leaving.signal };
}

/** A customer's link has its token after the `#`, which no server or proxy sees. It does not stay in the address. */
function takeTokenFromLink() {
  const secret = currentQuery().token;
  if (!secret) return;
  remember({ token: null });
  forgetToken();
  token.set(secret);
  shown = {};
}

function route() {
  if (!areScopesKnown()) return keepLive(blankPage(), h("div"), loadScopes, route);
  const path = currentPath();
  const [pattern, page] = PAGES.find(([pattern]) => pattern.test(path));
  const followQuery = page(blankPage(page), ...path.match(pattern).slice(1));
  shown = { path, followQuery };
}

function followAddress() {
  takeTokenFromLink();
  if (shown.path === currentPath() && typeof shown.followQuery === "function") {
    for (const dialog of document.querySelectorAll("dialog")) dialog.close();
    return shown.followQuery();
  }
  route();
  if (!root.contains(document.activeElement)) root.focus({ preventScroll: true });
  scrollTo(0, 0);
}

function forgetToken() {
  token.forget();
  forgetScopes();
}

function askForToken({ detail }) {
  if (root.querySelector(".sign-in")) return;
  const hasExpired = detail?.startsWith("the token expired");
  const why = hasExpired ? "That token has expired. Ask for a new link." : "That token is not one of this server's.";
  const refusal = token.get() && why;
  forgetToken();
  blankPage();
  const input = h("input", { name: "secret", type: "password", required: true });
  const submit = ({ secret }) => {
    token.set(secret.trim());
    route();
  };
  const content = [
    h("h1", "This server needs a token"),
    h("p", "A monitor token shows all status, a consume token its own subscriptions, and an admin token everything."),
    field("Token", input),
    h("p.refusal", { role: "alert" }, refusal),
    h("button.primary", "Sign in"),
    h("p.faint", "It is kept in this tab only, until you close it."),
  ];
  root.append(form("form.sign-in.card.stack", submit, content));
  input.focus();
}

async function copyLink() {
  const query = { since: root.querySelector("[data-since]")?.dataset.since, ...currentQuery() };
  const link = new URL(query.since || query.until ? changedAddress(pinned(query)) : location.hash, location.href).href;
  await copy(link, "Link", "Copied a link to this view.");
}

function switchTheme() {
  const system = matchMedia("(prefers-color-scheme: dark)").matches ? "dark" : "light";
  const next = (document.documentElement.dataset.theme || system) === "dark" ? "light" : "dark";
  document.documentElement.dataset.theme = next === system ? "" : next;
  localStorage.setItem(THEME, document.documentElement.dataset.theme);
}

document.documentElement.dataset.theme = localStorage.getItem(THEME) ?? "";
document.getElementById("zone").textContent = `Times are in ${Intl.DateTimeFormat().resolvedOptions().timeZone}`;
document.getElementById("theme").onclick = switchTheme;
document.getElementById("copy-link").onclick = copyLink;
signOut.onclick = () => {
  forgetToken();
  route();
};
addEventListener("unauthorized", askForToken);
addEventListener("hashchange", followAddress);
addEventListener("keydown", (event) => {
  // A key that is held down presses a button once.
  if (event.repeat && event.key === "Enter" && !event.target.closest("textarea")) event.preventDefault();
  const target = root.querySelector("[aria-keyshortcuts='/']");
  if (event.key !== "/" || !target || event.target.closest("input, textarea, select, dialog")) return;
  event.preventDefault();
  target.focus();
});
takeTokenFromLink();
route();
