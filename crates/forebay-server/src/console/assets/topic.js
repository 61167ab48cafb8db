// A topic's page.

import { get, post, topicPath } from "./api.js";
import { ask } from "./dialogs.js";
import { h, patch } from "./dom.js";
import { findingList, findingsOf } from "./findings.js";
import { ago, count, counted, rate, size } from "./format.js";
import { keepLive } from "./live.js";
import { badge, button, field, heading, joined, settings, subscriptionLink, tiles } from "./parts.js";
import { tail, tracer } from "./tail.js";

const SUBSCRIPTIONS_LISTED = 20;

async function load(name) {
  const [status, { findings }] = await Promise.all([topicPath(name), "v1/findings"].map(get));
  return { status, findings: findingsOf(findings, "topic", name) };
}

function askToPublish(name, published) {
  ask({
    title: `Publish to ${name}`,
    text: "This is a real event: every subscription of the topic gets it.",
    fields: [
      field("Body", h("textarea", { name: "text", rows: 6 }, '{"test": true}')),
      field("Key (optional)", h("input", { name: "key" })),
      field("Content type", h("input", { name: "type", value: "application/json", required: true })),
    ],
    verb: "Publish",
    async action({ text, key, type }) {
      // This only catches a slip; the text goes as it was typed.
      if (/[/+]json\b/i.test(type)) JSON.parse(text);
      const event = { text, key: key || undefined, content_type: type.trim() };
      const { ids } = await post(`${topicPath(name)}/batch`, { events: [event] });
      published(ids[0]);
      return `Published ${ids[0]}.`;
    },
  });
}

function readers({ subscriptions }) {
  if (subscriptions.length === 0) return "Nothing subscribes to it";
  const rest = subscriptions.length - SUBSCRIPTIONS_LISTED;
  const links = joined(subscriptions.slice(0, SUBSCRIPTIONS_LISTED).map(subscriptionLink));
  return ["Read by ", links, rest > 0 && ` and ${count(rest)} more`];
}

function figures(status) {
  const { retention } = status.settings;
  return tiles([
    ["Rate", rate(status.publish_rate), `last event ${ago(status.last_published_at, status.as_of)}`],
    ["Published", count(status.published), "ever"],
    ["Held", count(status.events), `${size(status.bytes)} in ${counted(status.partitions, "partition")}`],
    ["Retention", retention, retention !== "forever" && "older events go, read or not"],
  ]);
}

export function topicPage(page, name) {
  document.title = `${name} · Forebay`;
  const [above, below] = [h("div.stack"), h("div")];
  const trace = tracer(name);
  const newest = tail(name, trace.trace);
  const published = (id) => {
    trace.trace(id);
    refresh();
  };
  const show = ({ status, findings }) => {
    const publish = button("Publish a test event…", () => askToPublish(name, published));
    patch(
      above,
      heading("Topic", name, badge(status.backend), readers(status), publish),
      findingList(findings),
      figures(status),
    );
    newest.show(status);
    trace.show();
    patch(below, settings(status));
  };
  const refresh = keepLive(page, h("div.page", above, newest.element, trace.element, below), () => load(name), show);
}
