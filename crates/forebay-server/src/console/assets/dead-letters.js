// A subscription's dead letters: grouped by cause, narrowed to a selection, and redriven or purged.

import { changedAddress, currentQuery, remember } from "./address.js";
import { get, lettersPath } from "./api.js";
import { causeText } from "./attempts.js";
import { actionButton } from "./dialogs.js";
import { h, patch } from "./dom.js";
import { filters } from "./filters.js";
import { count } from "./format.js";
import { letterRows } from "./letter.js";
import { pager } from "./pager.js";
import { panel } from "./panel.js";
import { badge, empty, section, table, timeOf } from "./parts.js";
import { askToRepair, currentSelection } from "./selection.js";
import { quoted } from "./text.js";

const PAGE_LETTERS = 20;
const GROUPS_AT_FIRST = 8;
const FIELDS = ["id", "key", "error", "cause", "since", "until", "filter"];

const selection = () => currentSelection([...FIELDS, "group"]);
const isNarrowed = () => Object.keys(selection()).length > 0;

/** A later page whose letters have all gone gives way to the first. */
async function loadLetters(name) {
  const { after } = currentQuery();
  const page = await get(lettersPath(name), { ...selection(), after, limit: PAGE_LETTERS, encoding: "base64" });
  if (page.events.length > 0 || !after || after !== currentQuery().after) return page;
  remember({ after: null });
  return loadLetters(name);
}

function groupLink({ group }) {
  const isChosen = group === currentQuery().group;
  const href = changedAddress({ group: isChosen ? null : group, after: null });
  return (
    group !== null &&
    h("a.button.small", { href, "aria-current": isChosen && "true" }, isChosen ? "Deselect" : "Select")
  );
}

const GROUP_COLUMNS = [
  { label: "Cause", cell: (group) => badge(causeText(group), "critical") },
  { label: "Error", isWide: true, cell: ({ error }) => quoted(error) },
  { label: "First", cell: (group) => timeOf(group.first_at) },
  { label: "Last", cell: (group) => timeOf(group.last_at) },
  { label: "Letters", number: true, cell: (group) => h("b", count(group.count)) },
  { label: "Selection", number: true, cell: groupLink },
];

function groupTable(groups) {
  const rows = (groups) => table(GROUP_COLUMNS, groups, (group) => group.group ?? causeText(group));
  const isFirst = (group, index) => index < GROUPS_AT_FIRST || group.group === currentQuery().group;
  const { true: first, false: rest } = Object.groupBy(groups, isFirst);
  return [rows(first), rest && h("details.fold", h("summary", `${count(rest.length)} smaller groups`), rows(rest))];
}

export function deadLettersTab(name, refreshPage) {
  let [groups, total] = [undefined, 0];
  const reload = () => Promise.all([summary.reload(), list.reload()]);
  const changed = () => Promise.all([refreshPage(), reload()]);
  const none = () =>
    isNarrowed()
      ? empty("Nothing matches", "No dead letter meets every condition.")
      : empty("No dead letters", "An event that fails its last attempt is kept here.");
  const tools = h("div.tools");

  function showTools() {
    const chosen = groups?.filter(({ group }) => [undefined, group].includes(currentQuery().group));
    const selected = chosen?.reduce((sum, group) => sum + group.count, 0);
    const repair = (kind, verb) => {
      const action = () => askToRepair(kind, name, selection(), changed, { group: chosen?.[0]?.error });
      return actionButton(`${verb} ${isNarrowed() ? "these" : "all"}…`, action, kind);
    };
    const tally = isNarrowed() ? chosen && `${count(selected)} selected` : `${count(total)} kept`;
    const actions = total > 0 && selected !== 0 && [repair("redrive", "Redrive"), repair("purge", "Purge")];
    patch(tools, h("span.tally.faint", tally), actions);
  }

  const summary = panel({
    load: () => get(`${lettersPath(name)}/summary`, currentSelection(FIELDS)),
    view(answer) {
      groups = answer.groups;
      showTools();
      return groups.length > 0 && groupTable(groups);
    },
  });
  const list = panel({
    load: () => loadLetters(name),
    view: ({ events, next }) => [events.length > 0 ? letterRows(name, events, changed) : none(), pager(next)],
  });
  const form = filters(FIELDS, { alsoCleared: ["group"] });
  const byCause = section("By cause", null, summary.element);
  byCause.className = "groups";
  return {
    element: h("div.stack", form.element, byCause, section("Dead letters", tools, list.element)),
    show({ status: { ledger } }) {
      total = ledger.dead;
      showTools();
      summary.refresh(total);
      list.refresh(total);
    },
    followQuery() {
      groups = undefined;
      showTools();
      form.show();
      reload();
    },
  };
}
