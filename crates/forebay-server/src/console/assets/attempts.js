// The recorded tries of a subscription.

import { may } from "./access.js";
import { currentQuery, subscriptionAddress, traceAddress } from "./address.js";
import { subscriptionPath } from "./api.js";
import { h, patch } from "./dom.js";
import { filters } from "./filters.js";
import { count, span } from "./format.js";
import { loadPage, pager } from "./pager.js";
import { panel } from "./panel.js";
import { badge, empty, section, table, timeOf } from "./parts.js";
import { quoted } from "./text.js";

const PAGE_ATTEMPTS = 50;
const FIELDS = ["id", "key", "outcome", "cause", "since", "until"];
const THEN = {
  retry: "then retried",
  dead: "then a dead letter",
  discarded: "then discarded",
  split: "its batch was split",
};
const RECORDED = {
  failures: "Every failed try is recorded, and the try that ends them",
  all: "Every try is recorded",
  none: "Nothing is being recorded: record_attempts is none",
};

export const causeText = ({ cause, status }) => [cause, status].filter(Boolean).join(" ") || "unknown";

const OF_A_TRY = [
  { label: "Attempt", number: true, cell: ({ attempt }) => count(attempt) },
  { label: "Took", number: true, cell: ({ seconds }) => span(seconds) },
  {
    label: "Outcome",
    cell: (it) => [
      it.outcome === "acked" ? badge("acked", "good") : badge(causeText(it), "critical"),
      h("small", THEN[it.then]),
    ],
  },
  {
    label: "Answer",
    isWide: true,
    cell: ({ error, answer, status }) => [
      h("p.faint", error ?? (status && `HTTP ${status}`)),
      answer && quoted(answer),
    ],
  },
];

/** `columns` go between the time and what is said of each try. */
export function attemptTable(attempts, columns = []) {
  const when = { label: "Ended", cell: ({ at }) => timeOf(at) };
  return h(
    "div.tries",
    table([when, ...columns, ...OF_A_TRY], attempts, (it) => `${it.id} ${it.attempt} ${it.at}`),
  );
}

function eventColumns(name) {
  const narrowed = (query) => subscriptionAddress(name, "attempts", query);
  const event = ({ topic, id }) =>
    h("a", { href: may.administer() ? traceAddress(topic, id) : narrowed({ id }) }, h("code.id", id));
  const key = ({ key }) => key !== null && h("a", { href: narrowed({ key }) }, quoted(key));
  return [{ label: "Event", cell: event }, may.read(name) && { label: "Key", cell: key }].filter(Boolean);
}

export function attemptsTab(name) {
  const load = () => {
    const { id: event, ...query } = currentQuery([...FIELDS, "after"]);
    return loadPage(`${subscriptionPath(name)}/attempts`, { event, ...query }, "attempts", PAGE_ATTEMPTS);
  };
  const view = ({ items, next }) => [
    items.length > 0
      ? attemptTable(items, eventColumns(name))
      : empty("No attempts", next ? "None so far; older ones may match." : "None on record matches."),
    pager(next, "Older"),
  ];
  const list = panel({ load, view, holdsStill: true });
  const form = filters(FIELDS.filter((field) => field !== "key" || may.read(name)));
  const note = h("span.faint");
  return {
    element: h("div.stack", form.element, section("Attempts", note, list.element)),
    show({ status: { settings, ledger, last_finished_at: lastFinished } }) {
      patch(note, RECORDED[settings.record_attempts]);
      list.refresh(`${lastFinished} ${ledger.pending}`);
    },
    followQuery() {
      form.show();
      list.reload();
    },
  };
}
