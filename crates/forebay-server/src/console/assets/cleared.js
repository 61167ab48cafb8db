// What broke earlier, and has since cleared.

import { may } from "./access.js";
import { changedAddress, currentQuery, subscriptionAddress } from "./address.js";
import { get, probe } from "./api.js";
import { h, patch } from "./dom.js";
import { filters } from "./filters.js";
import { byCause, causeList, subjectLink } from "./findings.js";
import { count, counted, span, stamp } from "./format.js";
import { keepLive } from "./live.js";
import { panel } from "./panel.js";
import { empty, heading, outOfScope, some } from "./parts.js";
import { iso } from "./time.js";

const RANGES = ["1h", "12h", "24h", "7d"];
const DEFAULT_RANGE = "12h";
const REFRESH_MS = 5000;
const CAUSES_SHOWN = 200;
/** A timeline starts this long before a finding was raised, to show what led to it. */
const LEAD_MS = 300_000;

const range = () => currentQuery(["since"]).since ?? DEFAULT_RANGE;
const when = ({ since, until }) =>
  `${stamp(since)} to ${stamp(until)} (${span((Date.parse(until) - Date.parse(since)) / 1000)})`;

function next(finding) {
  const query = { since: iso(Date.parse(finding.since) - LEAD_MS), until: iso(finding.until) };
  const href = subscriptionAddress(finding.subject, "", query);
  return finding.subject_kind === "subscription" && h("a.next", { href }, "See the timeline");
}

function view({ findings, unreachable = [], truncated_before: truncated }) {
  const { raised = [], cleared = [] } = Object.groupBy(findings, ({ until }) => (until ? "cleared" : "raised"));
  const groups = byCause(cleared);
  const rest = groups.length - CAUSES_SHOWN;
  return [
    raised.length > 0 && h("p", h("a.next", { href: "#/" }, `${counted(raised.length, "finding")} still raised`)),
    unreachable.length > 0 && h("p.warning", "The server that owns these did not answer: ", some(unreachable, String)),
    causeList(groups.slice(0, CAUSES_SHOWN), { subject: subjectLink, when, next }) ||
      h("div.card", empty("Nothing has cleared in that time")),
    rest > 0 && h("p.faint", `And ${count(rest)} earlier ones, which forebay doctor --since lists.`),
    truncated && h("p.faint", `Those that cleared before ${stamp(truncated)} are left out.`),
  ];
}

export function clearedPage(page) {
  document.title = "Earlier findings · Forebay";
  if (!may.monitor()) return page.root.append(outOfScope("monitor"));
  const list = panel({ load: () => get("v1/findings", { since: range() }), view, holdsStill: true, look: "stack" });
  const [form, ranges] = [filters(["since"]), h("nav.chips", { "aria-label": "Range" })];
  const link = (since) =>
    h("a.button.chip", { href: changedAddress({ since }), "aria-current": since === range() && "true" }, since);
  const showRange = () => {
    patch(ranges, RANGES.map(link));
    ranges.dataset.since = range();
  };
  const top = heading(null, "Earlier findings", null, "What was raised and has cleared, the latest first", ranges);
  showRange();
  keepLive(
    page,
    h("div.stack", top, form.element, list.element),
    () => probe("livez"),
    () => list.refresh(Math.floor(Date.now() / REFRESH_MS)),
  );
  return () => {
    showRange();
    form.show();
    list.reload();
  };
}
