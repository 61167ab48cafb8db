// What happened in a run of the lab.

import { COUNTS, chart, lagChart } from "./chart.js";
import { h } from "./dom.js";
import { findingList } from "./findings.js";
import { count, rate, span } from "./format.js";
import { ledgerSection } from "./ledger.js";
import { empty, section, tiles } from "./parts.js";

function figures(report) {
  const { first_loss_seconds: firstLoss, capacity, ledger } = report;
  // Rounding must not turn a few failures into 100%.
  const success = `${Math.floor(report.success_rate * 1000) / 10}%`;
  return tiles([
    ["Capacity", rate(capacity), `for ${rate(report.rate)} offered`, capacity < report.rate && "warning"],
    [
      "Busy consumers",
      `${count(report.busy_consumers)} of ${count(report.consumers)}`,
      `${rate(report.throughput)} acked`,
    ],
    [
      "Success",
      success,
      `${count(ledger.lost)} lost, ${count(ledger.dead)} dead`,
      report.success_rate < 1 && "warning",
    ],
    [
      "First loss",
      firstLoss === null ? "none" : `at ${span(firstLoss)}`,
      `greatest lag ${span(report.max_lag_seconds)}`,
      firstLoss === null ? "good" : "critical",
    ],
  ]);
}

function charts({ series: points, duration_seconds: to, retention_seconds: retention }) {
  const time = (seconds) => `${Math.floor(seconds / 60)}:${String(Math.floor(seconds % 60)).padStart(2, "0")}`;
  const axis = { points, from: 0, to, at: (point) => point.seconds, time: to < 10 || to > 7200 ? span : time };
  const lines = [
    { name: "backlog", value: (point) => point.backlog, format: count, tone: "info", isFilled: true },
    { name: "lost", value: (point) => point.lost, format: count, tone: "critical" },
  ];
  const backlog = () => chart({ ...axis, title: "Events", scale: COUNTS, lines });
  return (
    points.length > 0 &&
    h(
      "div.columns",
      lagChart(axis, (point) => point.lag_seconds, retention),
      backlog(),
    )
  );
}

export const runSummary = (report) => [figures(report), charts(report)];

export function runDetails({ findings, ledger }) {
  const when = ({ raised_seconds: raised, cleared_seconds: cleared }) =>
    cleared === null ? `from ${span(raised)}` : `${span(raised)} to ${span(cleared)}`;
  const list = findingList(findings, { when }) || h("div.card", empty("Nothing broke", "The run raised no finding."));
  return [section("Findings of the run", null, list), ledgerSection(ledger)];
}
