// A subscription's page: what its tabs share.

import { may } from "./access.js";
import { address, subscriptionAddress } from "./address.js";
import { get, subscriptionPath } from "./api.js";
import { attemptsTab } from "./attempts.js";
import { deadLettersTab } from "./dead-letters.js";
import { h, patch } from "./dom.js";
import { endpoint } from "./endpoint.js";
import { findingsOf } from "./findings.js";
import { count } from "./format.js";
import { judge, loadReport } from "./health.js";
import { keepLive } from "./live.js";
import { heading, joined, outOfScope, topicLink } from "./parts.js";
import { repairList } from "./repairs.js";
import { replayTab } from "./replay.js";
import { stateBadge, statusTab } from "./status.js";
import { steering } from "./steering.js";
import { labelLinks } from "./subscription-table.js";
import { readable } from "./text.js";

/** Each builds `{ element, show(state), followQuery() }` from the name and a function that refreshes the page. */
const TABS = [
  { path: "", label: "Status", build: statusTab, isAllowed: may.watch },
  { path: "attempts", label: "Attempts", build: attemptsTab, isAllowed: may.watch },
  { path: "dead-letters", label: "Dead letters", build: deadLettersTab, isAllowed: may.consume, needs: "consume" },
  { path: "replay", label: "Replay", build: replayTab, isAllowed: may.manage, needs: "manage" },
];

async function load(name) {
  const [status, report] = await Promise.all([get(subscriptionPath(name)), loadReport(name)]);
  const backend = [...new Set(report.findings.filter((it) => it.subject_kind === "backend").map((it) => it.subject))];
  const topics = backend.length > 0 ? (await get("v1/topics")).topics : [];
  const isOwn = (backend) => topics.some((topic) => topic.backend === backend && status.topics.includes(topic.name));
  const subjects = { subscription: [name], topic: status.topics, backend: backend.filter(isOwn) };
  return { status, findings: findingsOf(await judge(report, [status]), subjects) };
}

function top({ status, findings }, endpointTools, changed) {
  const { name, topics, mode } = status;
  const target = mode === "push" ? ["pushed to ", h("code", status.settings.target)] : `by ${mode}`;
  const concernsIt = (finding) => finding.subject_kind !== "subscription" || finding.subject === name;
  const condition = ([attribute, values]) => h("code", readable(`${attribute} = ${[values].flat().join(" | ")}`));
  const conditions = Object.entries(status.settings.match ?? {}).map(condition);
  const where = conditions.length > 0 && [" where ", joined(conditions)];
  const about = ["From ", joined(topics.map(topicLink)), where, ", ", target, " ", labelLinks(status)];
  const tools = [
    endpointTools(status),
    may.manage(name) && steering(status, changed),
    may.monitor() && h("a.button", { href: address(`lab/live/${name}`) }, "Open in the lab"),
  ];
  return heading("Subscription", name, stateBadge(status, findings.filter(concernsIt)), about, tools);
}

function tabs({ name, ledger }, current) {
  const link = ({ path, label }) =>
    h(
      "a",
      { href: subscriptionAddress(name, path), "aria-current": path === current.path && "page" },
      label,
      path === "dead-letters" && ledger.dead > 0 && h("span.badge.warning", count(ledger.dead)),
    );
  const audit = may.administer() && h("a", { href: address("audit", { subject: name }) }, "Audit");
  return h("nav.tabs", { "aria-label": "Views" }, TABS.filter((tab) => tab.isAllowed(name)).map(link), audit);
}

export function subscriptionPage(page, name, path = "") {
  const current = TABS.find((tab) => tab.path === path);
  document.title = `${name} · ${current.label} · Forebay`;
  const changed = () => refresh();
  const isRefused = current.needs && !current.isAllowed(name);
  const tab = isRefused ? { element: outOfScope(current.needs) } : current.build(name, changed);
  const [above, { element: tested, tools }] = [h("div.stack"), endpoint(name, changed)];
  const show = (state) => {
    patch(above, top(state, tools, changed), tested, repairList(state.status, changed), tabs(state.status, current));
    tab.show?.(state);
  };
  const refresh = keepLive(page, h("div.stack", above, tab.element), () => load(name), show);
  return tab.followQuery;
}
