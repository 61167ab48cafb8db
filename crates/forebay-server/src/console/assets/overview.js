// The first screen: is anything wrong?

import { loadScopes, may, scopes } from "./access.js";
import { get, subscriptionPath } from "./api.js";
import { h, patch } from "./dom.js";
import { byCause, causeList, subjectKind, subjectLink } from "./findings.js";
import { firstDelivery } from "./first-delivery.js";
import { ago, count, counted, rate, size, span, untilLoss } from "./format.js";
import { harm, isOutage, judge, loadReport } from "./health.js";
import { listing } from "./listing.js";
import { keepLive } from "./live.js";
import { BREAKER_TONES, button, empty, some, subscriptionLink, topicLink } from "./parts.js";
import { askToPublish } from "./publish.js";
import { repairText } from "./repairs.js";
import { nextStep, stateBadge } from "./status.js";
import { noVerdict, verdict } from "./verdict.js";

const FINDINGS_AT_FIRST = 4;
const FINDINGS_MORE = 50;

const numeric = (label, rank, cell) => ({ label, rank, cell, number: true });
const tally = (number, tone) => h("span", { class: number === 0 ? "faint" : tone }, count(number));

function lossCell(row) {
  const { seconds_until_loss: seconds, findings } = row;
  const isCritical = findings.some((finding) => finding.severity === "critical");
  return h("span", { class: seconds === null ? "faint" : isCritical && "critical" }, untilLoss(row));
}

const SUBSCRIPTION_COLUMNS = [
  {
    label: "Name",
    cell: ({ name, mode, topics }) => [subscriptionLink(name), h("small", `${mode} from `, some(topics, String))],
  },
  {
    label: "State",
    rank: (row) => row.harm,
    cell: (row) => [stateBadge(row, row.findings), row.repairs?.map((repair) => h("small", repairText(repair)))],
  },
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

/** All that a token without `monitor` can do with a topic. */
const PUBLISHER_COLUMNS = [
  { label: "Name", cell: ({ name }) => topicLink(name) },
  { label: "Action", cell: ({ name }) => button("Publish a test event…", () => askToPublish(name)) },
];

/** Gives each subscription its own findings and the outages that reach it, and the harm of the worst. */
function withFindings({ subscriptions, topics, findings }) {
  const bySubject = Map.groupBy(findings, (it) =>
    subjectKind(it) === "server" ? "server" : `${subjectKind(it)} ${it.subject}`,
  );
  const of = (subject) => bySubject.get(subject) ?? [];
  const backends = new Map(topics.map((topic) => [topic.name, topic.backend]));
  return subscriptions.map((status) => {
    const shared = [...of("server"), ...status.topics.flatMap((topic) => of(`backend ${backends.get(topic)}`))];
    const own = [...of(`subscription ${status.name}`), ...shared.filter(isOutage)];
    return { ...status, findings: own, harm: Math.max(0, ...own.map(harm)) };
  });
}

async function loadEverything() {
  const [subscriptions, topics] = await Promise.all([get("v1/subscriptions"), get("v1/topics")]);
  return { unreachable: [], ...subscriptions, ...topics };
}

/** Without `monitor` there are no lists, so each subscription is asked for by name. */
async function loadOwn() {
  await loadScopes();
  const names = scopes.consume;
  const answers = await Promise.allSettled(names.map((name) => get(subscriptionPath(name))));
  return {
    subscriptions: answers.flatMap((answer) => answer.value ?? []),
    unreachable: names.filter((_, index) => answers[index].reason && answers[index].reason.status !== 404),
    topics: scopes.publish.map((name) => ({ name })),
  };
}

async function load() {
  const [report, lists] = await Promise.all([loadReport(), may.monitor() ? loadEverything() : loadOwn()]);
  const unreachable = [...new Set([...report.unreachable, ...lists.unreachable])];
  return { ...lists, unreachable, findings: await judge(report, lists.subscriptions) };
}

export function overviewPage(page) {
  const [headline, top] = [h("div"), h("div.stack")];
  const none = (noun, scope) => () =>
    may.monitor() ? empty(`No ${noun} yet`) : empty(`No ${noun}`, `This token has ${scope} for none that exists.`);
  const subscriptions = listing({
    title: "Subscriptions",
    columns: SUBSCRIPTION_COLUMNS,
    words: (row) => [row.name, ...row.topics],
    rank: (row) => row.harm,
    shortcut: "/",
    whenEmpty: none("subscriptions", "consume"),
  });
  const topics = listing({
    title: "Topics",
    columns: may.monitor() ? TOPIC_COLUMNS : PUBLISHER_COLUMNS,
    words: (row) => [row.name],
    rank: () => 0,
    whenEmpty: none("topics", "publish"),
  });
  const guide = firstDelivery(() => refresh());
  let limit = FINDINGS_AT_FIRST;
  const show = (state) => {
    const more = () => {
      limit += FINDINGS_MORE;
      show(state);
    };
    const causes = byCause(state.findings);
    const hidden = causes.length - limit;
    const shown = causeList(causes.slice(0, limit), { subject: subjectLink, next: nextStep });
    patch(headline, verdict(state));
    patch(top, shown, hidden > 0 && button(`More findings (${count(hidden)})`, more, "more"), guide(state));
    subscriptions.show(withFindings(state));
    topics.show(state.topics);
  };
  const content = h("div.page", h("div.stack", headline, top), subscriptions.element, topics.element);
  const refresh = keepLive(page, content, load, show, () => patch(headline, noVerdict()));
}
