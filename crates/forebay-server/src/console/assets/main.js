// Shows the page that the address names, or asks for a token.

import { token } from "./api.js";
import { form, h } from "./dom.js";
import { labPage } from "./lab.js";
import { showConnection } from "./live.js";
import { overviewPage } from "./overview.js";
import { empty, field } from "./parts.js";
import { subscriptionPage } from "./subscription.js";
import { topicPage } from "./topic.js";

const THEME = "forebay-theme";
const PAGES = [
  [/^$/, overviewPage],
  [/^subscriptions\/([\w.:-]+)$/, subscriptionPage],
  [/^topics\/([\w.:-]+)$/, topicPage],
  [/^lab(?:\/(scenario|live)\/([\w.:-]+))?$/, labPage],
  [/^/, ({ root }) => root.append(empty("No such page", h("a", { href: "#/" }, "Back to the overview")))],
];

const root = document.querySelector("main");
const signOut = document.getElementById("sign-out");
let leaving = new AbortController();

/** Ends the present page, and gives the next one its place and the signal of its own end. */
function blankPage() {
  leaving.abort();
  leaving = new AbortController();
  for (const dialog of document.querySelectorAll("dialog")) dialog.close();
  root.replaceChildren();
  showConnection("");
  signOut.hidden = !token.get();
  document.title = "Forebay";
  return { root, signal: leaving.signal };
}

function route() {
  const path = location.hash.replace(/^#\/?/, "").replace(/%3A/gi, ":");
  const [pattern, page] = PAGES.find(([pattern]) => pattern.test(path));
  document.getElementById("to-overview").ariaCurrent = page === overviewPage ? "page" : null;
  document.getElementById("to-lab").ariaCurrent = page === labPage ? "page" : null;
  page(blankPage(), ...path.match(pattern).slice(1));
}

function askForToken() {
  if (root.querySelector(".sign-in")) return;
  const wasRefused = Boolean(token.get());
  token.forget();
  blankPage();
  const input = h("input", { name: "secret", type: "password", required: true });
  const submit = ({ secret }) => {
    token.set(secret.trim());
    route();
  };
  const content = [
    h("h1", "This server needs a token"),
    h("p", "A monitor token shows status and the lab. An admin token also shows events, and can act."),
    field("Token", input),
    h("p.refusal", { role: "alert" }, wasRefused && "That token is not one of this server's."),
    h("button.primary", "Sign in"),
    h("p.faint", "It is kept in this tab only, until you close it."),
  ];
  root.append(form("form.sign-in.card.stack", submit, content));
  input.focus();
}

function switchTheme() {
  const system = matchMedia("(prefers-color-scheme: dark)").matches ? "dark" : "light";
  const next = (document.documentElement.dataset.theme || system) === "dark" ? "light" : "dark";
  document.documentElement.dataset.theme = next === system ? "" : next;
  localStorage.setItem(THEME, document.documentElement.dataset.theme);
}

document.documentElement.dataset.theme = localStorage.getItem(THEME) ?? "";
document.getElementById("theme").onclick = switchTheme;
signOut.onclick = () => {
  token.forget();
  route();
};
addEventListener("unauthorized", askForToken);
addEventListener("hashchange", () => {
  route();
  if (!root.contains(document.activeElement)) root.focus({ preventScroll: true });
  scrollTo(0, 0);
});
addEventListener("keydown", (event) => {
  const target = root.querySelector("[aria-keyshortcuts='/']");
  if (event.key !== "/" || !target || event.target.closest("input, textarea, select, dialog")) return;
  event.preventDefault();
  target.focus();
});
route();
