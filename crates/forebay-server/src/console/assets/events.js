// Shows an event. Bodies come as base64 and are never parsed into values, so no digit of a number is lost.

import { h } from "./dom.js";
import { clock, moment, size } from "./format.js";

const PREVIEW_CHARACTERS = 200;
const INDENTED_CHARACTERS_MAX = 200_000;
const INDENT_DEPTH_MAX = 20;
const JSON_TOKEN = /"[^"\\]*(?:\\.[^"\\]*)*"|\{\s*\}|\[\s*\]|[{}[\],:]|\s+/g;

function decoded({ base64 }) {
  const bytes = Uint8Array.from(atob(base64), (character) => character.charCodeAt(0));
  try {
    return { length: bytes.length, text: new TextDecoder("utf-8", { fatal: true }).decode(bytes) };
  } catch {
    return { length: bytes.length, text: base64, isBinary: true };
  }
}

/** Changes only the white space between JSON's tokens. Other text stays as it is. */
function indented(text) {
  if (text.length > INDENTED_CHARACTERS_MAX) return text;
  try {
    JSON.parse(text);
  } catch {
    return text;
  }
  let depth = 0;
  const line = () => `\n${"  ".repeat(Math.min(depth, INDENT_DEPTH_MAX))}`;
  return text.replace(JSON_TOKEN, (token) => {
    if (token === "{" || token === "[") depth++;
    if (token === "}" || token === "]") depth--;
    if (token === "{" || token === "[" || token === ",") return token + line();
    if (token === "}" || token === "]") return line() + token;
    return token === ":" ? ": " : token.trim();
  });
}

/** `more` holds further pairs of a label and a value. */
export function eventDetail(event, more = []) {
  const { length, text, isBinary } = decoded(event);
  const facts = [
    ["Id", event.id],
    ["Key", event.key],
    ["Topic", `${event.topic}, partition ${event.partition}`],
    ["Published", moment(event.published_at)],
    [
      "Body",
      [event.content_type, size(length), isBinary && "not UTF-8, so shown as base64"].filter(Boolean).join(", "),
    ],
    ...more,
    ...Object.entries(event.attributes).map(([name, value]) => [h("code", name), value]),
  ];
  const pair = ([label, value]) => value !== null && [h("dt", label), h("dd", value)];
  const body = h("pre.body", { tabindex: 0, "aria-label": "Body" }, isBinary ? text : indented(text));
  return h("div.detail", h("dl.facts", facts.map(pair)), body);
}

export function bodyPreview(event) {
  const { length, text, isBinary } = decoded(event);
  return isBinary || length === 0 ? `(${size(length)})` : text.slice(0, PREVIEW_CHARACTERS);
}

/** A line that unfolds into `detail()`, which is not built until then. `key` must change whenever the content does. */
export function eventRow({ key, event, time, preview, detail }) {
  const ontoggle = ({ currentTarget: row }) => {
    if (row.children.length === 1) row.append(...detail());
  };
  const summary = h(
    "summary",
    h("time.faint", { title: moment(time) }, clock(time)),
    h("code.event-key", event.key ?? h("span.faint", "no key")),
    h("code.preview", preview),
  );
  return h("details.event", { "data-key": key, "data-fixed": true, ontoggle }, summary);
}
