// The sources whose webhooks go to a topic.

import { get } from "./api.js";
import { h } from "./dom.js";
import { ago, count } from "./format.js";
import { section, table } from "./parts.js";

const countColumn = (label, field) => ({ label, number: true, cell: (source) => count(source[field]) });

const COLUMNS = [
  { label: "Path", cell: ({ name }) => h("code", `/in/${name}`) },
  { label: "Signed as", cell: ({ settings }) => settings.verify },
  countColumn("Stored", "stored"),
  countColumn("Incomplete", "incomplete"),
  countColumn("Duplicates", "duplicates"),
  countColumn("Refused", "refused"),
  { label: "Last stored", cell: (source) => ago(source.last_stored_at) },
];

export const loadSources = async (topic) => (await get("v1/sources")).sources.filter((it) => it.topic === topic);

export function sourceSection(sources) {
  if (sources.length === 0) return false;
  const rows = table(COLUMNS, sources, ({ name }) => name);
  return section("Sources", h("span.faint", "On this server, since it started"), h("div.card", rows));
}
