// Pause, resume, seek, and an early try through an open breaker.

import { post, subscriptionPath } from "./api.js";
import { actionButton, ask } from "./dialogs.js";
import { h } from "./dom.js";
import { counted } from "./format.js";
import { button } from "./parts.js";
import { serverNow } from "./time.js";

function seekFields({ lag, pending, delayed }) {
  const time = h("input", {
    type: "datetime-local",
    name: "time",
    step: 1,
    required: true,
    "aria-label": "Local time",
  });
  const id = h("input", { name: "id", required: true, "aria-label": "Event id" });
  const choice = (value, label, note, input) => [
    h(
      "label.choice",
      h("input", { type: "radio", name: "to", value, required: true }),
      h("span", label, h("small", note)),
    ),
    input,
  ];
  const reveal = (chosen) => {
    for (const input of [time, id]) input.hidden = input.disabled = input.name !== chosen;
  };
  reveal();
  const backlog = counted(lag + pending + delayed, "event");
  return h(
    "div.stack",
    { onchange: ({ target }) => target.name === "to" && reveal(target.value) },
    choice("earliest", "Earliest", "Replays every event that its topics still hold."),
    choice("latest", "Latest", `Skips the whole backlog, undelivered: ${backlog}, and any that come meanwhile.`),
    choice("time", "A time", "The first event published at or after it comes next. In your time zone.", time),
    choice("id", "An event", "That event comes next.", id),
  );
}

function seekRequest({ to, time, id }) {
  if (to === "id") return { id: id.trim() };
  if (to !== "time") return { to };
  if (new Date(time) > serverNow()) throw new Error("that time is in the future; to skip everything, choose Latest");
  return { to: new Date(time).toISOString() };
}

/** `changed` is called after each action, and waited for. */
export function steering({ name, state, ledger, circuit_state: breaker }, changed) {
  const act = async (verb, body) => {
    const status = await post(`${subscriptionPath(name)}/${verb}`, body);
    await changed();
    return status;
  };
  const once = (label, verb, message, look) => actionButton(label, () => act(verb).then(() => message), look);
  const seek = () =>
    ask({
      title: `Move ${name}?`,
      text: "Moving back delivers events again; moving on skips them.",
      fields: seekFields(ledger),
      verb: "Seek",
      isDestructive: true,
      async action(fields) {
        const after = await act("seek", seekRequest(fields));
        return `Moved ${name}: ${counted(after.skipped, "event")} skipped, ${counted(after.ledger.lag, "event")} waiting.`;
      },
    });
  const toggle = ["paused", "disabled", "expired"].includes(state)
    ? once("Resume", "resume", `Resumed ${name}.`, "toggle")
    : once("Pause", "pause", `Paused ${name}. Its backlog builds up until you resume it.`, "toggle");
  // Resuming what is not paused ends the breaker's wait.
  const isHeldBack = state === "active" && breaker === "open";
  const tryNow = isHeldBack && once("Try now", "resume", "One event goes out now, to try the consumer.", "primary");
  return [tryNow, toggle, button("Seek…", seek)];
}
