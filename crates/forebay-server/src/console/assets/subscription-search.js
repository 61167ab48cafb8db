// Subscriptions a page at a time. The server searches them, so this is as quick among 100,000 as among ten.

import { may } from "./access.js";
import { address, currentQuery } from "./address.js";
import { get } from "./api.js";
import { h, patch } from "./dom.js";
import { filters } from "./filters.js";
import { judge, loadReport } from "./health.js";
import { keepLive } from "./live.js";
import { pager } from "./pager.js";
import { empty, failure, heading, outOfScope, some, table } from "./parts.js";
import { SUBSCRIPTION_COLUMNS, withFindings } from "./subscription-table.js";

export const PAGE_SUBSCRIPTIONS = 50;
const FIELDS = ["search", "label", "topic", "state"];

export const searchForm = () => filters(FIELDS, { destination: (query) => address("subscriptions", query) });
export const pageTable = (state) => table(SUBSCRIPTION_COLUMNS, withFindings(state), (row) => row.name);

async function load() {
  const query = { ...currentQuery([...FIELDS, "after"]), limit: PAGE_SUBSCRIPTIONS };
  try {
    const [page, report] = await Promise.all([get("v1/subscriptions", query), loadReport()]);
    return { unreachable: [], ...page, topics: [], findings: await judge(report, page.subscriptions) };
  } catch (error) {
    // A mistyped search leaves its form in place.
    if ([400, 404, 422].includes(error.status)) return { error };
    throw error;
  }
}

function view(state) {
  if (state.error) return failure(state.error);
  const { subscriptions, unreachable, next } = state;
  return [
    unreachable.length > 0 &&
      empty("Some are out of reach", "Their server did not answer: ", some(unreachable, String)),
    subscriptions.length > 0 ? pageTable(state) : empty("Nothing matches", next && "None so far; later ones may."),
    pager(next),
  ];
}

export function subscriptionsPage(page) {
  document.title = "Subscriptions · Forebay";
  if (!may.list()) return page.root.append(outOfScope("monitor or manage"));
  const [form, found] = [searchForm(), h("div.card")];
  const list = h("section.panel", { "aria-label": "Subscriptions" }, found);
  const content = h(
    "div.stack",
    heading(null, "Subscriptions", null, "In the order of their names."),
    form.element,
    list,
  );
  const refresh = keepLive(page, content, load, (state) => patch(found, view(state)));
  return () => {
    form.show();
    refresh();
  };
}
