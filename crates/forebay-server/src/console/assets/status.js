// How a subscription stands.

import { may } from "./access.js";
import { address, subscriptionAddress } from "./address.js";
import { h, patch } from "./dom.js";
import { findingList, subjectLink } from "./findings.js";
import { ago, count, rate, size, span, stamp, untilLoss } from "./format.js";
import { isOutage } from "./health.js";
import { ledgerSection, lossesSection } from "./ledger.js";
import { BREAKER_TONES, badge, settings, tiles } from "./parts.js";
import { quoted } from "./text.js";
import { timelineSection } from "./timeline.js";

const STATE_TONES = {
  active: "good",
  paused: "warning",
  disabled: "critical",
  expired: "critical",
  orphaned: "warning",
};
const OF_FAILED_TRIES = ["disabled", "breaker-open", "poison-event", "events-discarded", "events-failing"];

/** `findings` are those that concern it. */
export function stateBadge({ state }, findings) {
  const isStopped = state === "active" && findings.some(isOutage);
  return isStopped ? badge("not delivering", "critical") : badge(state, STATE_TONES[state]);
}

/** A link to the view in which a finding is dealt with. */
export function nextStep({ code, subject }) {
  const link = (text, href) => h("a.next", { href }, text);
  if (code === "dead-letters" && may.consume(subject)) {
    return link("Open the dead letters", subscriptionAddress(subject, "dead-letters"));
  }
  if (["paused", "left-paused"].includes(code) && may.administer())
    return link("Who paused it?", address("audit", { subject }));
  return OF_FAILED_TRIES.includes(code) && link("See the attempts", subscriptionAddress(subject, "attempts"));
}

function figures(status, findings) {
  const { ledger, circuit_state: breaker } = status;
  const isCritical = status.seconds_until_loss !== null && findings.some((finding) => finding.severity === "critical");
  const gone = `${count(ledger.lost)} lost, ${count(ledger.discarded)} discarded`;
  return tiles([
    ["Lag", count(ledger.lag), `oldest ${span(status.lag_seconds)}, ${size(status.backlog_bytes)}`],
    ["Pending", count(ledger.pending), `${count(status.in_flight)} of ${count(status.concurrency)} in flight`],
    ["Dead letters", count(ledger.dead), gone, ledger.dead > 0 && "warning"],
    [
      "Finishing",
      rate(status.finish_rate),
      `${rate(status.publish_rate)} in, last ${ago(status.last_finished_at, status.as_of)}`,
    ],
    [
      "Breaker",
      breaker.replace("_", " "),
      breaker === "closed" ? "lets events through" : "holds events back",
      BREAKER_TONES[breaker],
    ],
    ["Until loss", untilLoss(status), "at the present rates", isCritical && "critical"],
  ]);
}

export function statusTab(name) {
  const [above, timeline, below] = [h("div.stack"), timelineSection(name), h("div.page")];
  const subject = (finding) =>
    (finding.subject_kind !== "subscription" || finding.subject !== name) && subjectLink(finding);
  return {
    element: h("div.page", above, timeline.element, below),
    show({ status, findings }) {
      const label = status.failing_since ? `Failing since ${stamp(status.failing_since)}` : "Last error";
      const error = status.last_error && h("p.last-error.card", h("strong", label), quoted(status.last_error));
      patch(above, findingList(findings, { subject, next: nextStep }), figures(status, findings), error);
      timeline.show(status);
      patch(below, lossesSection(status), h("div.columns", ledgerSection(status.ledger), settings(status)));
    },
    followQuery: timeline.followQuery,
  };
}
