// Findings in numbers: those of endpoints that are someone else's to mend, and those that the server left out.

import { h } from "./dom.js";
import { byCause } from "./findings.js";
import { count, counted } from "./format.js";
import { NAMES_LISTED, badge, joined, subscriptionLink, table } from "./parts.js";

/** Causes with their symptoms: `own` are the operator's to mend, and `others` their customers'. */
export function byOwner(findings) {
  const isOwn = ({ cause, symptoms }) => [cause, ...symptoms].some((finding) => finding.monitored !== false);
  const { own = [], others = [] } = Object.groupBy(byCause(findings), (group) => (isOwn(group) ? "own" : "others"));
  return { own, others };
}

/** One row for each code and severity. */
function tallied(findings, leftOut) {
  const groups = Map.groupBy([...findings, ...leftOut], ({ code, severity }) => `${code} ${severity}`);
  return [...groups].map(([key, all]) => ({
    ...all[0],
    key,
    total: all.reduce((sum, it) => sum + (it.subject ? 1 : it.causes + it.symptoms), 0),
    names: all.flatMap((it) => it.subject ?? []).slice(0, NAMES_LISTED),
  }));
}

const COLUMNS = [
  { label: "Finding", cell: ({ code, severity }) => badge(code, severity) },
  { label: "Count", number: true, cell: ({ total }) => count(total) },
  { label: "Such as", isWide: true, cell: ({ names }) => joined(names.map(subscriptionLink)) },
];

function fold(key, rows, summary, columns) {
  const total = rows.reduce((sum, row) => sum + row.total, 0);
  const content = [h("summary", summary(total)), table(columns, rows, (row) => row.key)];
  return total > 0 && h("details.fold.card", { "data-key": key }, content);
}

export function foldedFindings(others, leftOut) {
  const { own = [], theirs = [] } = Object.groupBy(leftOut, (it) => (it.monitored ? "own" : "theirs"));
  const unmonitored = tallied(
    others.flatMap(({ cause, symptoms }) => [cause, ...symptoms]),
    theirs,
  );
  const more = (total) => `${counted(total, "more finding")} of these kinds, each on its subscription's page`;
  return [
    fold("left-out", tallied([], own), more, COLUMNS.slice(0, 2)),
    fold("unmonitored", unmonitored, (total) => `${counted(total, "finding")} on unmonitored endpoints`, COLUMNS),
  ];
}
