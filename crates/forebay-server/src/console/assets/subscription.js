// A subscription's page.

import { get, subscriptionPath } from "./api.js";
import { COUNTS, chart, lagChart } from "./chart.js";
import { deadLetters } from "./dead-letters.js";
import { h, patch } from "./dom.js";
import { findingList, findingsOf } from "./findings.js";
import { ago, clock, count, rate, size, span, untilLoss } from "./format.js";
import { record } from "./history.js";
import { ledgerSection, lossesSection } from "./ledger.js";
import { keepLive } from "./live.js";
import { BREAKER_TONES, STATE_TONES, badge, heading, joined, settings, tiles, topicLink } from "./parts.js";
import { steering } from "./steering.js";

const CHART_SECONDS_MIN = 30;

async function load(name) {
  // A token that only consumes reaches the status, but not the findings.
  const findings = get("v1/findings").catch((error) =>
    error.status === 403 ? { findings: [] } : Promise.reject(error),
  );
  const [status, all] = await Promise.all([get(subscriptionPath(name)), findings]);
  return { status, findings: findingsOf(all.findings, "subscription", name) };
}

function top(status, changed) {
  const { name, state, topics, mode } = status;
  const target = mode === "push" ? ["pushed to ", h("code", status.settings.target)] : `by ${mode}`;
  const about = ["From ", joined(topics.map(topicLink)), ", ", target];
  const toLab = h("a.button", { href: `#/lab/live/${name}` }, "Open in the lab");
  return heading("Subscription", name, badge(state, STATE_TONES[state]), about, [steering(status, changed), toLab]);
}

function figures(status, findings) {
  const { ledger, circuit_state: breaker, delivery_seconds: delivery } = status;
  const isCritical = status.seconds_until_loss !== null && findings.some((finding) => finding.severity === "critical");
  return tiles([
    ["Lag", count(ledger.lag), `oldest ${span(status.lag_seconds)}, ${size(status.backlog_bytes)}`],
    ["Pending", count(ledger.pending), `${count(status.in_flight)} of ${count(status.concurrency)} in flight`],
    ["Dead letters", count(ledger.dead), `${count(ledger.lost)} lost`, ledger.dead > 0 && "warning"],
    [
      "Delivery",
      delivery === null ? "–" : span(delivery),
      `last finished ${ago(status.last_finished_at, status.as_of)}`,
    ],
    [
      "Breaker",
      breaker.replace("_", " "),
      breaker === "closed" ? "lets events through" : "holds events back",
      BREAKER_TONES[breaker],
    ],
    ["Until loss", untilLoss(status.seconds_until_loss), "at the present rates", isCritical && "critical"],
  ]);
}

function charts(status) {
  const points = record(status);
  const to = points.at(-1).at;
  const from = Math.min(points[0].at, to - CHART_SECONDS_MIN);
  const axis = { points, from, to, at: (point) => point.at, time: (at) => clock(at * 1000) };
  const lines = [
    { name: "published", value: (point) => point.published, format: rate, tone: "info" },
    { name: "finished", value: (point) => point.finished, format: rate, tone: "good", isFilled: true },
  ];
  const rates = chart({ ...axis, title: "Events a second", scale: COUNTS, lines });
  return h(
    "div.columns",
    rates,
    lagChart(axis, (point) => point.lag, status.retention_seconds),
  );
}

export function subscriptionPage(page, name) {
  document.title = `${name} · Forebay`;
  const [above, below] = [h("div.stack"), h("div.page")];
  const changed = () => refresh();
  const letters = deadLetters(name, changed);
  const show = ({ status, findings }) => {
    const lastError =
      status.last_error && h("p.last-error.card", h("strong", "Last error"), h("code", status.last_error));
    patch(above, top(status, changed), findingList(findings), figures(status, findings), lastError, charts(status));
    letters.show(status);
    patch(below, lossesSection(status), h("div.columns", ledgerSection(status.ledger), settings(status)));
  };
  const refresh = keepLive(page, h("div.page", above, letters.element, below), () => load(name), show);
}
