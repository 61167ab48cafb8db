// Subscriptions as the rows of a table.

import { may } from "./access.js";
import { address } from "./address.js";
import { h } from "./dom.js";
import { rate, span, untilLoss } from "./format.js";
import { harm, isOutage } from "./health.js";
import { BREAKER_TONES, labelTexts, linkIf, numeric, some, subscriptionLink, tally } from "./parts.js";
import { repairText } from "./repairs.js";
import { stateBadge } from "./status.js";
import { readable } from "./text.js";

/** Each leads to the subscriptions that share it. */
export function labelLinks(status) {
  const link = (label) => linkIf(may.list(), address("subscriptions", { label }), readable(label), "badge");
  const labels = labelTexts(status);
  return labels.length > 0 && h("span.labels", labels.map(link));
}

function lossCell(row) {
  const { seconds_until_loss: seconds, findings } = row;
  const isCritical = findings.some((finding) => finding.severity === "critical");
  return h("span", { class: seconds === null ? "faint" : isCritical && "critical" }, untilLoss(row));
}

export const SUBSCRIPTION_COLUMNS = [
  {
    label: "Name",
    cell: (row) => [
      subscriptionLink(row.name),
      h("small", `${row.mode} from `, some(row.topics, String)),
      labelLinks(row),
    ],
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

/** Gives each subscription its own findings and the outages that reach it, and the harm of the worst. */
export function withFindings({ subscriptions, topics, findings }) {
  const bySubject = Map.groupBy(findings, (it) =>
    it.subject_kind === "server" ? "server" : `${it.subject_kind} ${it.subject}`,
  );
  const of = (subject) => bySubject.get(subject) ?? [];
  const backends = new Map(topics.map((topic) => [topic.name, topic.backend]));
  return subscriptions.map((status) => {
    const shared = [...of("server"), ...status.topics.flatMap((topic) => of(`backend ${backends.get(topic)}`))];
    const own = [...of(`subscription ${status.name}`), ...shared.filter(isOutage)];
    return { ...status, findings: own, harm: Math.max(0, ...own.map(harm)) };
  });
}
