// The first screen: is anything wrong?

import { get } from "./api.js";
import { h, patch } from "./dom.js";
import { findingList, subjectKind, subjectLink } from "./findings.js";
import { ago, count, counted, rate, size, span, untilLoss } from "./format.js";
import { recordAll } from "./history.js";
import { listing } from "./listing.js";
import { keepLive } from "./live.js";
import { BREAKER_TONES, STATE_TONES, badge, button, empty, joined, subscriptionLink, topicLink } from "./parts.js";

const FINDINGS_AT_FIRST = 4;
const FINDINGS_MORE = 50;
const WEIGHTS = { critical: 4, warning: 2, info: 0 };
const NAMES_LISTED = 5;

const numeric = (label, rank, cell) => ({ label, rank, cell, number: true });
const tally = (number, tone) => h("span", { class: number === 0 ? "faint" : tone }, count(number));

function some(names, link) {
  const rest = names.length - NAMES_LISTED;
  return [joined(names.slice(0, NAMES_LISTED).map(link)), rest > 0 && ` and ${count(rest)} more`];
}

function lossCell({ seconds_until_loss: seconds, isCritical }) {
  return h("span", { class: seconds === null ? "faint" : isCritical && "critical" }, untilLoss(seconds));
}

const SUBSCRIPTION_COLUMNS = [
  {
    label: "Name",
    cell: ({ name, mode, topics }) => [subscriptionLink(name), h("small", `${mode} from `, some(topics, String))],
  },
  { label: "State", rank: (row) => row.state !== "active", cell: ({ state }) => badge(state, STATE_TONES[state]) },
  numeric(
    "Lag",
    (row) => row.ledger.lag,
    (row) => tally(row.ledger.lag),
  ),
  numeric(
    "Oldest",
    (row) => row.lag_seconds,
    (row) => h("span", { class: !row.lag_seconds && "faint" }, span(row.lag_seconds)),
  ),
  numeric(
    "Pending",
    (row) => row.ledger.pending,
    (row) => tally(row.ledger.pending),
  ),
  numeric(
    "Dead letters",
    (row) => row.ledger.dead,
    (row) => tally(row.ledger.dead, "warning"),
  ),
  numeric(
    "In / out",
    (row) => row.publish_rate,
    (row) => `${rate(row.publish_rate)} · ${rate(row.finish_rate)}`,
  ),
  {
    label: "Breaker",
    number: true,
    rank: (row) => row.circuit_state !== "closed",
    cell: ({ circuit_state: state }) => h("span", { class: BREAKER_TONES[state] ?? "faint" }, state.replace("_", " ")),
  },
  numeric("Until loss", (row) => -(row.seconds_until_loss ?? Number.MAX_VALUE), lossCell),
];

const TOPIC_COLUMNS = [
  {
    label: "Name",
    cell: (row) => [topicLink(row.name), h("small", `${row.backend}, ${counted(row.partitions, "partition")}`)],
  },
  numeric(
    "Subscriptions",
    (row) => row.subscriptions.length,
    (row) => tally(row.subscriptions.length),
  ),
  numeric(
    "Rate",
    (row) => row.publish_rate,
    (row) => rate(row.publish_rate),
  ),
  numeric(
    "Events held",
    (row) => row.events,
    (row) => tally(row.events),
  ),
  numeric(
    "Size",
    (row) => row.bytes,
    (row) => size(row.bytes),
  ),
  numeric(
    "Last event",
    (row) => Date.parse(row.last_published_at) || 0,
    (row) => ago(row.last_published_at, row.as_of),
  ),
];

function verdict({ findings, subscriptions, topics, unreachable }) {
  const { critical = [], warning = [] } = Object.groupBy(findings, (finding) => finding.severity);
  const counts = [
    critical.length > 0 && counted(critical.length, "critical finding"),
    warning.length > 0 && counted(warning.length, "warning"),
    unreachable.length > 0 && `${counted(unreachable.length, "subscription")} out of reach`,
  ].filter(Boolean);
  const tone = critical.length > 0 ? "critical" : counts.length > 0 ? "warning" : "good";
  const headline = counts.join(", ") || "Nothing is wrong";
  const waiting = subscriptions.reduce((sum, { ledger }) => sum + ledger.lag + ledger.pending, 0);
  const facts = [
    counted(subscriptions.length, "subscription"),
    counted(topics.length, "topic"),
    `${counted(waiting, "event")} waiting`,
  ];
  document.title = `${headline} · Forebay`;
  return h(
    "header.verdict",
    h("span.mark", { class: tone, "aria-hidden": "true" }, tone === "good" ? "✓" : "!"),
    h(
      "div",
      h("h1", { "aria-live": "polite" }, headline),
      h("p.about", facts.join(" · ")),
      unreachable.length > 0 &&
        h("p.warning", "The server that owns these did not answer: ", some(unreachable, String)),
    ),
  );
}

/** Gives each subscription the weight of its worst finding. */
function weighed({ subscriptions, findings }) {
  const own = findings.filter((finding) => subjectKind(finding) === "subscription");
  const bySubject = Map.groupBy(own, (finding) => finding.subject);
  return subscriptions.map((status) => {
    const weights = (bySubject.get(status.name) ?? []).map((finding) => WEIGHTS[finding.severity]);
    const weight = Math.max(status.state === "active" ? 0 : 1, ...weights);
    return { ...status, weight, isCritical: weight === WEIGHTS.critical };
  });
}

async function load() {
  const [findings, subscriptions, topics] = await Promise.all(
    ["v1/findings", "v1/subscriptions", "v1/topics"].map(get),
  );
  return { unreachable: [], ...findings, ...subscriptions, ...topics };
}

export function overviewPage(page) {
  const top = h("div.stack");
  const subscriptions = listing({
    title: "Subscriptions",
    columns: SUBSCRIPTION_COLUMNS,
    words: (row) => [row.name, ...row.topics],
    rank: (row) => row.weight,
    shortcut: "/",
    whenEmpty: () =>
      empty("No subscriptions yet", "Make one: ", h("code", "forebay subscriptions set billing topics=orders")),
  });
  const topics = listing({
    title: "Topics",
    columns: TOPIC_COLUMNS,
    words: (row) => [row.name],
    rank: () => 0,
    whenEmpty: () => empty("No topics yet", "Publish to one: ", h("code", `forebay publish orders '{"id": 1}'`)),
  });
  let limit = FINDINGS_AT_FIRST;
  const show = (state) => {
    const more = () => {
      limit += FINDINGS_MORE;
      show(state);
    };
    const hidden = state.findings.length - limit;
    const shown = findingList(state.findings.slice(0, limit), { subject: subjectLink });
    patch(top, verdict(state), shown, hidden > 0 && button(`More findings (${count(hidden)})`, more, "more"));
    recordAll(state.subscriptions);
    subscriptions.show(weighed(state));
    topics.show(state.topics);
  };
  keepLive(page, h("div.page", top, subscriptions.element, topics.element), load, show);
}
