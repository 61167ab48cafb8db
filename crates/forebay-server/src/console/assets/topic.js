// A topic's page.

import { may } from "./access.js";
import { address, changedAddress, go, traceAddress } from "./address.js";
import { get, topicPath } from "./api.js";
import { h, patch } from "./dom.js";
import { filters } from "./filters.js";
import { findingList, findingsOf, subjectLink } from "./findings.js";
import { ago, count, counted, rate, size } from "./format.js";
import { judge, loadReport } from "./health.js";
import { keepLive } from "./live.js";
import { badge, button, heading, joined, outOfScope, settings, subscriptionLink, tiles } from "./parts.js";
import { askToPublish } from "./publish.js";
import { SEARCH_FIELDS, isSearching, searchSection } from "./search.js";
import { loadSources, sourceSection } from "./sources.js";
import { tailSection } from "./tail.js";

const SUBSCRIPTIONS_LISTED = 20;

async function load(name) {
  const [status, report, sources] = await Promise.all([get(topicPath(name)), loadReport(), loadSources(name)]);
  const findings = findingsOf(await judge(report, []), { topic: [name], backend: [status.backend] });
  return { status, sources, findings };
}

function readers({ name, subscriptions, subscription_count: total }) {
  if (subscriptions.length === 0) return "Nothing subscribes to it";
  const all = h("a", { href: address("subscriptions", { topic: name }) }, counted(total, "subscription"));
  return ["Read by ", total > SUBSCRIPTIONS_LISTED ? all : joined(subscriptions.map(subscriptionLink))];
}

function figures(status) {
  const { retention } = status.settings;
  return tiles([
    ["Rate", rate(status.publish_rate), `last event ${ago(status.last_published_at, status.as_of)}`],
    ["Published", count(status.published), status.staged ? `ever; ${count(status.staged)} more staged` : "ever"],
    ["Held", count(status.events), `${size(status.bytes)} in ${counted(status.partitions, "partition")}`],
    ["Retention", retention, retention !== "forever" && "older events go, read or not"],
  ]);
}

/** The newest events, or those that the address asks for. An id leads to that event's own page. */
function topicEvents(page, name) {
  const destination = ({ id, ...query }) => (id ? traceAddress(name, id) : changedAddress(query));
  const [form, tail, found] = [
    filters(["id", ...SEARCH_FIELDS], { destination }),
    tailSection(name),
    searchSection(page, name),
  ];
  const followQuery = () => {
    form.show();
    tail.element.hidden = isSearching();
    found.element.hidden = !isSearching();
    found.search();
  };
  followQuery();
  return {
    element: h("div.stack", form.element, tail.element, found.element),
    show: (status) => (isSearching() ? found : tail).show(status),
    followQuery,
  };
}

export function topicPage(page, name) {
  document.title = `${name} · Forebay`;
  const [above, below] = [h("div.stack"), h("div")];
  const events = may.administer() ? topicEvents(page, name) : { element: outOfScope("admin", "Reading events") };
  const published = (id) => may.administer() && go(traceAddress(name, id));
  const show = ({ status, sources, findings }) => {
    const publish = may.publish(name) && button("Publish a test event…", () => askToPublish(name, published));
    patch(
      above,
      heading("Topic", name, badge(status.backend), readers(status), publish),
      findingList(findings, { subject: (finding) => finding.subject !== name && subjectLink(finding) }),
      figures(status),
      sourceSection(sources),
    );
    events.show?.(status);
    patch(below, settings(status));
  };
  keepLive(page, h("div.page", above, events.element, below), () => load(name), show);
  return events.followQuery;
}
