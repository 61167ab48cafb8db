// Where every event that a subscription received has gone.

import { h, svg } from "./dom.js";
import { ago, count, moment } from "./format.js";
import { section, table } from "./parts.js";

const ENTRIES = [
  ["acked", "good", "finished by the consumer"],
  ["lag", "info", "due, and not yet tried"],
  ["pending", "violet", "in flight, or waiting for a retry"],
  ["delayed", "faint", "not yet due"],
  ["dead", "warning", "kept as dead letters"],
  ["lost", "critical", "gone undelivered"],
  ["filtered", "faint", "rejected by match or filter"],
  ["skipped", "faint", "passed over by a seek or a resume"],
  ["discarded", "faint", "dropped after the last attempt, or purged"],
];

function bar(ledger) {
  let before = 0;
  const segment = ([name, tone]) => {
    const width = (100 * ledger[name]) / Math.max(1, ledger.received);
    before += width;
    return svg("rect", { class: tone, x: `${before - width}%`, width: `${width}%`, height: "100%" });
  };
  return svg("svg.bar", { "aria-hidden": "true" }, ENTRIES.map(segment));
}

export function ledgerSection(ledger) {
  const row = ([name, tone, meaning]) =>
    h(
      "tr",
      { "data-key": name },
      h("th", { scope: "row" }, h("div.key", { class: tone }, h("span", name))),
      h("td.faint", meaning),
      h("td.number", { class: ledger[name] === 0 && "faint" }, count(ledger[name])),
    );
  const total = h("tr", h("th", { scope: "row", colspan: 2 }, "received"), h("td.number", count(ledger.received)));
  const note = !ledger.exact && h("span.warning", "The broker allows only an estimate");
  return section(
    "Ledger",
    note,
    h("div.card", bar(ledger), h("table.pairs", h("tbody", ENTRIES.map(row)), h("tfoot", total))),
  );
}

export function lossesSection({ losses, as_of: now }) {
  const columns = [
    { label: "Topic", cell: (loss) => loss.topic },
    { label: "Reason", cell: (loss) => loss.reason },
    { label: "First id", cell: (loss) => h("code", loss.first_id) },
    { label: "Last id", cell: (loss) => h("code", loss.last_id) },
    { label: "When", cell: (loss) => h("span", { title: moment(loss.at) }, ago(loss.at, now)) },
    { label: "Events", number: true, cell: (loss) => h("span.critical", count(loss.count)) },
  ];
  const key = (loss) => `${loss.topic} ${loss.reason} ${loss.first_id}`;
  return losses.length > 0 && section("Losses", null, h("div.card", table(columns, losses, key)));
}
