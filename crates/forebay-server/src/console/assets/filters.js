// The form that narrows a list. Its values live in the address.

import { changedAddress, currentQuery, go } from "./address.js";
import { form, h } from "./dom.js";
import { field } from "./parts.js";
import { fromTyped, toTyped } from "./time.js";

const CAUSES = "dns refused unreachable tls forbidden-address broken timeout status nack lease handler parked";
const ACTIONS = "change reload pause resume seek park replay redrive purge stop backup drain token rotate";
const STATES = "active paused disabled waiting expired orphaned";
const TIME = {
  isTime: true,
  look: "time",
  placeholder: "12h or 02:30",
  title: "12h (that long ago), 02:30, or 2026-03-01 02:30",
};
const FIELDS = {
  id: { label: "Event id" },
  key: { label: "Key", isExact: true },
  error: { label: "Error has", isExact: true },
  cause: { label: "Cause", choices: CAUSES.split(" ") },
  outcome: { label: "Outcome", choices: ["failed", "acked"] },
  subject: { label: "Subject", placeholder: "A topic or subscription" },
  action: { label: "Action", choices: ACTIONS.split(" ") },
  actor: { label: "Who", placeholder: "A token's name" },
  search: { label: "Name has" },
  label: { label: "Label", placeholder: "customer:42" },
  topic: { label: "Topic" },
  state: { label: "State", choices: STATES.split(" ") },
  since: { label: "Since", ...TIME },
  until: { label: "Until", ...TIME },
  filter: { label: "Filter (CEL)", placeholder: 'data.currency == "JPY"', look: "wide" },
};

function control(name, isFirst) {
  const { choices, placeholder, title } = FIELDS[name];
  if (!choices) return h("input", { name, placeholder, title, "aria-keyshortcuts": isFirst && "/" });
  const option = (value) => h("option", { value }, value || "any");
  return h(
    "select",
    { name, "aria-label": FIELDS[name].label, onchange: ({ target }) => target.form.requestSubmit() },
    ["", ...choices].map(option),
  );
}

/** What a field's text means. */
function entered(name, text) {
  const { isTime, isExact } = FIELDS[name];
  if (!isTime) return isExact ? text : text.trim();
  // The field does not show the fractions of a second that the address may have.
  const before = currentQuery()[name];
  return text === toTyped(before) ? before : fromTyped(text);
}

/**
 * A form of the fields with these `names`. `destination(values)` is where it leads, by default this page.
 * `alsoCleared` names what else in the address narrows the list.
 */
export function filters(names, { verb = "Search", destination = changedAddress, alsoCleared = [] } = {}) {
  const controls = names.map((name, index) => control(name, index === 0));
  const values = (typed) => Object.fromEntries(names.map((name) => [name, entered(name, typed[name])]));
  const submit = (typed) => go(destination({ ...values(typed), after: null }));
  const clear = h("a.button.quiet", "Clear");
  const fields = names.map((name, index) => field(FIELDS[name].label, controls[index], FIELDS[name].look));
  const element = form("form.filters.card", submit, fields, h("div.tools", h("button.primary", verb), clear));
  element.role = "search";
  const show = () => {
    const query = currentQuery([...names, ...alsoCleared]);
    for (const input of controls)
      input.value = FIELDS[input.name].isTime ? toTyped(query[input.name]) : (query[input.name] ?? "");
    clear.hidden = Object.keys(query).length === 0;
    clear.href = changedAddress(Object.fromEntries([...names, ...alsoCleared, "after"].map((name) => [name, null])));
  };
  show();
  return { element, show };
}
