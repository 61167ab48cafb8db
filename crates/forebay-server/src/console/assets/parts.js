// Small pieces that several pages share.

import { may } from "./access.js";
import { subscriptionAddress, topicAddress } from "./address.js";
import { h } from "./dom.js";
import { count, moment, sentence, stamp } from "./format.js";

export const NAMES_LISTED = 5;

/** Plain text where the token could not follow the link. */
export const linkIf = (isAllowed, href, content, look) =>
  isAllowed ? h("a", { href, class: look }, content) : h("span", { class: look }, content);
export const subscriptionLink = (name) =>
  linkIf(may.watch(name) || may.list(), subscriptionAddress(name), name, "name");
export const topicLink = (name) => linkIf(may.monitor(), topicAddress(name), name, "name");
export const joined = (items) => items.map((item, index) => [index > 0 && ", ", item]);
export const timeOf = (time) => h("time.faint", { datetime: time, title: moment(time) }, stamp(time));

export function some(names, link, most = NAMES_LISTED) {
  const rest = names.length - most;
  return [joined(names.slice(0, most).map(link)), rest > 0 && ` and ${count(rest)} more`];
}

/** A double click presses it once. */
export function button(text, press, look) {
  const onclick = (event) => {
    if (event.detail <= 1) press(event);
  };
  return h("button", { type: "button", onclick, class: look }, text);
}

/** `tone` is good, info, warning or critical. */
export const badge = (text, tone) => h("span.badge", { class: tone }, text);
export const field = (label, control, look) => h("label.field", { class: look }, h("span", label), control);
export const empty = (title, ...advice) => h("div.empty", h("strong", title), h("p", advice));

export function section(title, tools, ...content) {
  return h(
    "section",
    { "aria-label": title, "data-key": title },
    h("header", h("h2", title), h("div.tools", tools)),
    content,
  );
}

export function heading(kind, name, badges, about, tools) {
  const title = h("div", kind && h("p.kind", kind), h("div.title", h("h1", name), badges), h("p.about", about));
  return h("header.heading", title, h("div.tools", tools));
}

/** Each entry is a label, a value, and optionally a note and a tone. */
export function tiles(entries) {
  const tile = ([label, value, note, tone]) =>
    h("div", h("dt", label), h("dd.value", { class: tone }, value), h("dd.note", note));
  return h("dl.tiles", entries.map(tile));
}

/** Each column has a `label` and a `cell(item)`, and may be a `number` or, for long text, `isWide`. On a phone, rows become cards. */
export function table(columns, items, key, head = (column) => column.label) {
  const look = (column) => (column.number && "number") || (column.isWide && "wide");
  const th = (column) => h("th", { scope: "col", class: look(column), "aria-sort": column.sorted }, head(column));
  const td = (item) => (column) => h("td", { class: look(column), "data-label": column.label }, column.cell(item));
  const row = (item) => h("tr", { "data-key": key(item) }, columns.map(td(item)));
  return h("table.rows", h("thead", h("tr", columns.map(th))), h("tbody", items.map(row)));
}

export const BREAKER_TONES = { open: "critical", half_open: "warning" };

/** Those that someone chose come first; the rest are folded away. */
export function settings({ settings, origins, declared }) {
  const written = (value) => (value === null ? h("span.faint", "not set") : JSON.stringify(value));
  const origin = (key) => origins[key] ?? "built-in";
  const row = (key) =>
    h(
      "tr",
      h("th", { scope: "row" }, h("code", key)),
      h("td", h("code", written(settings[key]))),
      h("td.faint", origin(key)),
    );
  const list = (keys) => keys.length > 0 && h("table.pairs.settings", h("tbody", keys.map(row)));
  const { chosen = [], rest = [] } = Object.groupBy(Object.keys(settings), (key) =>
    origin(key) === "built-in" ? "rest" : "chosen",
  );
  const folded = h("details.fold", h("summary", `${rest.length} built-in defaults`), list(rest));
  const note = h("span.faint", declared ? "Declared in the server's file" : "Not in the server's file");
  return section("Settings", note, h("div.card", list(chosen), folded));
}

const FAILURES = {
  0: ["Forebay is not answering", "Check that it is running, and that this machine can reach it."],
  400: ["That was not understood"],
  422: ["That cannot be done"],
  403: ["This token does not reach that", "Sign out, and use a token with that scope."],
  404: ["Not found"],
};

export const outOfScope = (scope, what = "This view") =>
  h("div.card", empty("This token does not reach that", `${what} needs a token with ${scope}.`));

export function failure(error) {
  const [title, advice] = FAILURES[error.status] ?? ["That did not work"];
  return h("div", { role: "alert" }, empty(title, h("span.lines-kept", sentence(error.message)), " ", advice));
}

export const numeric = (label, rank, cell) => ({ label, rank, cell, number: true });
export const tally = (number, tone) => h("span", { class: number === 0 ? "faint" : tone }, count(number));

/** As the list's `label` takes them. */
export const labelTexts = ({ settings }) => Object.entries(settings.labels ?? {}).map((pair) => pair.join(":"));
