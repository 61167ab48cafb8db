// Findings: what is wrong, why, and the fix.

import { h } from "./dom.js";
import { ago } from "./format.js";
import { badge, subscriptionLink, topicLink } from "./parts.js";

const OF_TOPICS = ["never-published", "topic-quiet", "no-subscribers", "topic-missing", "settings-drift"];
const OF_BACKENDS = ["backend-down", "disk-low"];

export function subjectKind({ code }) {
  if (OF_BACKENDS.includes(code)) return "backend";
  return OF_TOPICS.includes(code) ? "topic" : "subscription";
}

export const findingsOf = (findings, kind, name) =>
  findings.filter((finding) => finding.subject === name && subjectKind(finding) === kind);

export function subjectLink(finding) {
  const link = { topic: topicLink, subscription: subscriptionLink }[subjectKind(finding)];
  return link ? link(finding.subject) : h("span.name", finding.subject);
}

const withCode = (text) => text.split(/`([^`]+)`/).map((piece, index) => (index % 2 ? h("code", piece) : piece));

export function findingList(findings, { subject = () => null, when = (finding) => ago(finding.since) } = {}) {
  const item = (finding) =>
    h(
      "li.finding",
      { class: finding.severity, "data-key": `${finding.code} ${finding.subject}` },
      h(
        "div.meta",
        h("div", badge(finding.severity, finding.severity), subject(finding)),
        h("span.faint", `${finding.code} · ${when(finding)}`),
      ),
      h("div.story", h("p.what", finding.what), h("p.why", finding.why)),
      h("p.fix", h("strong", "Fix"), withCode(finding.fix)),
    );
  return findings.length > 0 && h("ul.findings.card", findings.map(item));
}
