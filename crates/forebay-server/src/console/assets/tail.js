// A topic's newest events, and the trace of one.

import { get, post, subscriptionPath, topicPath } from "./api.js";
import { ask } from "./dialogs.js";
import { form, h, isSelected, patch } from "./dom.js";
import { bodyPreview, eventDetail, eventRow } from "./events.js";
import { count, moment } from "./format.js";
import { badge, button, empty, failure, section, subscriptionLink, table } from "./parts.js";

const TAIL_EVENTS = 15;
const TONES = { acked: "good", finished: "good", lag: "info", pending: "info", dead: "warning", lost: "critical" };

function refusal(error) {
  return error.status === 422 ? empty("This back end cannot show events", error.message) : failure(error);
}

/** `trace(id)` is called when the reader asks where an event stands. */
export function tail(topic, trace) {
  const [note, body] = [h("span.faint"), h("div.card")];
  let loadedFor;
  let loading = false;
  const isBeingRead = () => body.querySelector("[open], :focus-visible") || isSelected(body);
  const row = (event) => {
    const detail = () => [
      eventDetail(event),
      h(
        "div.tools",
        button("Trace", () => trace(event.id)),
      ),
    ];
    return eventRow({ key: event.id, event, time: event.published_at, preview: bodyPreview(event), detail });
  };
  async function load(version) {
    try {
      const { events } = await get(`${topicPath(topic)}/events?last=true&limit=${TAIL_EVENTS}&encoding=base64`);
      if (isBeingRead()) return;
      patch(
        body,
        events.length > 0
          ? events.reverse().map(row)
          : empty("No events", "New ones appear here as they are published."),
      );
      loadedFor = version;
    } catch (error) {
      if ([403, 422].includes(error.status)) loadedFor = version;
      if (!isBeingRead()) patch(body, refusal(error));
    }
  }
  return {
    element: section("Newest events", note, body),
    async show({ published, events }) {
      const version = `${published} ${events}`;
      patch(note, isBeingRead() ? "Held still while you read" : "Reading consumes nothing");
      if (loading || loadedFor === version || isBeingRead()) return;
      loading = true;
      await load(version);
      loading = false;
    },
  };
}

function whereabouts(event, changed) {
  const park = (name) => () =>
    ask({
      title: `Park this event in ${name}?`,
      text: "It becomes a dead letter, which lets the events behind it go on.",
      verb: "Park",
      isDestructive: true,
      async action() {
        await post(`${subscriptionPath(name)}/park`, { id: event.id });
        changed();
        return "Parked the event.";
      },
    });
  const columns = [
    { label: "Subscription", cell: ({ name }) => subscriptionLink(name) },
    { label: "State", cell: ({ state, in_flight: inFlight }) => badge(inFlight ? "in flight" : state, TONES[state]) },
    { label: "Attempts", cell: ({ attempts }) => count(attempts) },
    { label: "Next try", cell: ({ due_at: due }) => (due ? moment(due) : "–") },
    { label: "Last error", cell: ({ error }) => h("code", error ?? "–") },
    { label: "Action", cell: ({ name, state }) => state === "pending" && button("Park…", park(name)) },
  ];
  if (event.subscriptions.length === 0) return empty("No subscriptions", "Nothing subscribes to this topic.");
  return table(columns, event.subscriptions, ({ name }) => name);
}

export function tracer(topic) {
  const input = h("input", {
    name: "id",
    required: true,
    placeholder: "Event id",
    "aria-label": "Event id",
    "aria-keyshortcuts": "/",
  });
  const body = h(
    "div.card",
    { tabindex: -1 },
    empty("Where is my event?", "Give its id to see where it stands with each subscription."),
  );
  let traced, followed;
  let loading = false;
  async function load() {
    const id = traced;
    loading = true;
    try {
      const event = await get(`${topicPath(topic)}/events/${encodeURIComponent(id)}?encoding=base64`);
      if (id === traced) patch(body, eventDetail(event), whereabouts(event, load));
      followed = event.subscriptions.length > 0 ? id : undefined;
    } catch (error) {
      if (error.status === 404) followed = undefined;
      if (id === traced) patch(body, error.status === 404 ? empty("No such event", error.message) : refusal(error));
    }
    loading = false;
  }
  function trace(id) {
    input.value = traced = id.trim();
    if (!element.contains(document.activeElement)) body.focus({ preventScroll: true });
    element.scrollIntoView();
    load();
  }
  const element = section(
    "Trace",
    form("form.tools", ({ id }) => trace(id), input, h("button", "Trace")),
    body,
  );
  return { element, trace, show: () => traced && traced === followed && !loading && load() };
}
