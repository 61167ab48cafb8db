// The overview's headline.

import { may } from "./access.js";
import { h } from "./dom.js";
import { counted } from "./format.js";
import { some } from "./parts.js";
import { byOwner } from "./unmonitored.js";

function headline(tone, text, ...lines) {
  document.title = `${text} · Forebay`;
  return h(
    "header.verdict",
    h("span.mark", { class: tone, "aria-hidden": "true" }, { good: "✓", faint: "?" }[tone] ?? "!"),
    h("div", h("h1", { "aria-live": "polite" }, text), lines),
  );
}

export const noVerdict = () => headline("critical", "Forebay is not answering", h("p.about", "What follows is old."));

function sizeOf({ subscriptions, total, isPartial }) {
  if (!isPartial) return counted(subscriptions.length, "subscription");
  return total ? counted(total, "subscription") : `the first ${counted(subscriptions.length, "subscription")} of more`;
}

export function verdict(state) {
  const { findings, leftOut, subscriptions, topics, unreachable, isPartial } = state;
  const causes = (severity) =>
    byOwner(findings).own.filter((group) => group.severity === severity).length +
    leftOut.reduce((sum, it) => sum + (it.monitored && it.severity === severity ? it.causes : 0), 0);
  const [critical, warning] = ["critical", "warning"].map(causes);
  const counts = [
    critical > 0 && counted(critical, "critical finding"),
    warning > 0 && counted(warning, "warning"),
    unreachable.length > 0 && `${counted(unreachable.length, "subscription")} out of reach`,
  ].filter(Boolean);
  const waiting = subscriptions.reduce((sum, { ledger }) => sum + ledger.lag + ledger.pending, 0);
  const facts = [
    sizeOf(state),
    may.monitor() && counted(topics.length, "topic"),
    !isPartial && `${counted(waiting, "event")} waiting`,
    !may.monitor() && "the server's findings need a monitor token",
  ];
  const lines = [
    h("p.about", facts.filter(Boolean).join(" · ")),
    unreachable.length > 0 && h("p.warning", "The server that owns these did not answer: ", some(unreachable, String)),
  ];
  if (counts.length > 0) return headline(critical > 0 ? "critical" : "warning", counts.join(", "), lines);
  return may.monitor()
    ? headline("good", "Nothing is wrong", lines)
    : headline("faint", "What this token reaches", lines);
}
