// The first screen: is anything wrong?

import { loadScopes, may, reachedNames, scopes } from "./access.js";
import { address, subscriptionAddress } from "./address.js";
import { get, subscriptionPath } from "./api.js";
import { h, patch } from "./dom.js";
import { causeList, subjectLink } from "./findings.js";
import { firstDelivery } from "./first-delivery.js";
import { ago, count, counted, rate, size } from "./format.js";
import { judge, loadReport } from "./health.js";
import { listing } from "./listing.js";
import { keepLive } from "./live.js";
import { button, empty, labelTexts, numeric, section, tally, topicLink } from "./parts.js";
import { askToPublish } from "./publish.js";
import { nextStep } from "./status.js";
import { PAGE_SUBSCRIPTIONS, pageTable, searchForm } from "./subscription-search.js";
import { SUBSCRIPTION_COLUMNS, withFindings } from "./subscription-table.js";
import { byOwner, foldedFindings } from "./unmonitored.js";
import { noVerdict, verdict } from "./verdict.js";

const FINDINGS_AT_FIRST = 4;
const FINDINGS_MORE = 50;
/** Up to so many subscriptions are fetched at once, and sorted and filtered here. */
const FEW_MAX = 1000;

const TOPIC_COLUMNS = [
  {
    label: "Name",
    cell: (row) => [topicLink(row.name), h("small", `${row.backend}, ${counted(row.partitions, "partition")}`)],
  },
  numeric(
    "Subscriptions",
    (row) => row.subscription_count,
    (row) => tally(row.subscription_count),
  ),
  numeric(
    "Rate",
    (row) => row.publish_rate,
    (row) => rate(row.publish_rate),
  ),
  numeric(
    "Events held",
    (row) => row.events,
    (row) => tally(row.events),
  ),
  numeric(
    "Size",
    (row) => row.bytes,
    (row) => size(row.bytes),
  ),
  numeric(
    "Last event",
    (row) => Date.parse(row.last_published_at) || 0,
    (row) => ago(row.last_published_at, row.as_of),
  ),
];

/** All that a token without `monitor` can do with a topic. */
const PUBLISHER_COLUMNS = [
  { label: "Name", cell: ({ name }) => topicLink(name) },
  { label: "Action", cell: ({ name }) => button("Publish a test event…", () => askToPublish(name)) },
];

/** It has a `next` if there are too many subscriptions to fetch them all. */
async function loadLists() {
  const limit = scopes.is_large || !may.monitor() ? PAGE_SUBSCRIPTIONS : FEW_MAX;
  const [page, topics] = await Promise.all([get("v1/subscriptions", { limit }), may.monitor() && get("v1/topics")]);
  scopes.is_large = Boolean(page.next);
  return { unreachable: [], topics: ownTopics(), ...page, ...topics };
}

const ownTopics = () => scopes.publish.map((name) => ({ name }));

/** Without `monitor`, each subscription is asked for by name, unless there are many and the token may list them. */
async function loadOwn() {
  await loadScopes();
  if (scopes.is_partial && may.list()) return loadLists();
  const names = reachedNames();
  const answers = await Promise.allSettled(names.map((name) => get(subscriptionPath(name))));
  return {
    subscriptions: answers.flatMap((answer) => answer.value ?? []),
    unreachable: names.filter((_, index) => answers[index].reason && answers[index].reason.status !== 404),
    topics: ownTopics(),
    isPartial: scopes.is_partial,
  };
}

async function load() {
  const [report, lists] = await Promise.all([loadReport(), may.monitor() ? loadLists() : loadOwn()]);
  const unreachable = [...new Set([...report.unreachable, ...lists.unreachable])];
  const findings = await judge(report, lists.subscriptions);
  return { isPartial: Boolean(lists.next), ...lists, unreachable, findings, leftOut: report.leftOut };
}

/** In place of the list of all subscriptions: the first of them, and a search. */
function firstPage() {
  const rows = h("div.card");
  return {
    element: section("Subscriptions", null, h("div.stack", searchForm().element, rows)),
    show(state) {
      const subscriptions = state.subscriptions.slice(0, PAGE_SUBSCRIPTIONS);
      const next = address("subscriptions", { after: subscriptions.at(-1)?.name });
      patch(rows, pageTable({ ...state, subscriptions }), h("footer", h("a.forth.button", { href: next }, "Next")));
    },
  };
}

export function overviewPage(page) {
  if (may.seeOnlyOne()) return location.replace(subscriptionAddress(reachedNames()[0]));
  const [headline, top] = [h("div"), h("div.stack")];
  const none = (noun, scope) => () =>
    may.monitor() ? empty(`No ${noun} yet`) : empty(`No ${noun}`, `This token has ${scope} for none that exists.`);
  const subscriptions = listing({
    title: "Subscriptions",
    columns: SUBSCRIPTION_COLUMNS,
    words: (row) => [row.name, ...row.topics, ...labelTexts(row)],
    rank: (row) => row.harm,
    shortcut: "/",
    whenEmpty: none("subscriptions", "consume"),
  });
  const topics = listing({
    title: "Topics",
    columns: may.monitor() ? TOPIC_COLUMNS : PUBLISHER_COLUMNS,
    words: (row) => [row.name],
    rank: () => 0,
    whenEmpty: none("topics", "publish"),
  });
  const [paged, place] = [firstPage(), h("div")];
  const guide = firstDelivery(() => refresh());
  let limit = FINDINGS_AT_FIRST;
  const show = (state) => {
    const more = () => {
      limit += FINDINGS_MORE;
      show(state);
    };
    const { own: causes, others } = byOwner(state.findings);
    const hidden = causes.length - limit;
    const shown = causeList(causes.slice(0, limit), { subject: subjectLink, next: nextStep });
    patch(headline, verdict(state));
    const rest = hidden > 0 && button(`More findings (${count(hidden)})`, more, "more");
    patch(top, shown, rest, foldedFindings(others, state.leftOut), guide(state));
    if (state.next) paged.show(state);
    else subscriptions.show(withFindings(state));
    const { element } = state.next ? paged : subscriptions;
    if (place.firstChild !== element) place.replaceChildren(element);
    topics.show(state.topics);
  };
  const content = h("div.page", h("div.stack", headline, top), place, topics.element);
  const refresh = keepLive(page, content, load, show, () => patch(headline, noVerdict()));
}
