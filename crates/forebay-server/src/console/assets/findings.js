// Findings: what is wrong, why, and the fix. Each cause has its symptoms folded under it.

import { copy } from "./clipboard.js";
import { h } from "./dom.js";
import { ago, count, counted } from "./format.js";
import { badge, button, some, subscriptionLink, topicLink } from "./parts.js";
import { readable } from "./text.js";

export const SEVERITIES = ["info", "warning", "critical"];
const SYMPTOMS_SHOWN = 20;

const identity = ({ code, subject }) => `${code} ${subject}`;

/** Those of the whole server, those whose subject is among `subjects[kind]`, and the causes of these. */
export function findingsOf(findings, subjects) {
  const isOwn = (it) => it.subject_kind === "server" || subjects[it.subject_kind]?.includes(it.subject);
  const causes = new Set(findings.filter((it) => isOwn(it) && it.caused_by).map((it) => identity(it.caused_by)));
  return findings.filter((finding) => isOwn(finding) || causes.has(identity(finding)));
}

/** Makes a group of each cause and the symptoms listed after it. Its `severity` is the worst among them. */
export function byCause(findings) {
  const [groups, latest] = [[], new Map()];
  for (const finding of findings) {
    const group = finding.caused_by && latest.get(identity(finding.caused_by));
    if (group) {
      group.symptoms.push(finding);
      group.severity = SEVERITIES.findLast((severity) => [group.severity, finding.severity].includes(severity));
    } else {
      groups.push({ cause: finding, symptoms: [], severity: finding.severity });
      // Of cleared findings, only the one just before can be the cause.
      if (finding.until) latest.clear();
      latest.set(identity(finding), groups.at(-1));
    }
  }
  return groups;
}

export function subjectLink(finding) {
  const link = { topic: topicLink, subscription: subscriptionLink }[finding.subject_kind];
  return link ? link(finding.subject) : h("span.name", finding.subject);
}

export const withCode = (text) => text.split(/`([^`]+)`/).map((piece, index) => (index % 2 ? h("code", piece) : piece));
const age = ({ since }) => since && ago(since);

const commandLine = (command) =>
  h(
    "p.command",
    h("code", command),
    button("Copy", () => copy(command, "Command", "Copied the command."), "chip"),
  );

function row(finding, severity, { subject = () => null, when = age, next = () => null }, below) {
  return h(
    "li.finding",
    { class: severity, "data-key": identity(finding) + (finding.until ? ` ${finding.until}` : "") },
    h(
      "div.meta",
      h("div", badge(severity, severity), subject(finding)),
      h("span.faint", [finding.code, when(finding)].filter(Boolean).join(" · ")),
    ),
    h("div.story", h("p.what", readable(finding.what)), h("p.why", readable(finding.why))),
    h(
      "div.remedy",
      h("p.fix", h("strong", "Fix"), withCode(finding.fix), " ", next(finding)),
      finding.command && commandLine(finding.command),
    ),
    below,
  );
}

function folded({ cause, symptoms }, options) {
  const distinct = (field) => [...new Set(symptoms.map((symptom) => symptom[field]))];
  const others = distinct("subject").filter((subject) => subject !== cause.subject);
  const isOwnToo = others.length < distinct("subject").length;
  const summary = [
    `Explains ${counted(symptoms.length, "finding")}: `,
    some(distinct("code"), String),
    others.length > 0 && [isOwnToo ? "; also on " : "; on ", some(others, String)],
  ];
  const rows = symptoms.slice(0, SYMPTOMS_SHOWN).map((symptom) => row(symptom, symptom.severity, options));
  const rest = symptoms.length - rows.length;
  return h(
    "details.symptoms",
    h("summary", summary),
    h("ul.findings", rows),
    rest > 0 && h("p.faint", `And ${count(rest)} more; each is on its own subject's page.`),
  );
}

/** Of the options, `subject` and `when` word a finding's heading, and `next` may link to where it is dealt with. */
export function causeList(groups, options = {}) {
  const item = (group) =>
    row(group.cause, group.severity, options, group.symptoms.length > 0 && folded(group, options));
  return groups.length > 0 && h("ul.findings.card", groups.map(item));
}

export const findingList = (findings, options) => causeList(byCause(findings), options);
