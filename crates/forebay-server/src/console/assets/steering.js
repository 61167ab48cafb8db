// Pause, resume and seek.

import { post, subscriptionPath } from "./api.js";
import { ask, attempt } from "./dialogs.js";
import { h } from "./dom.js";
import { button } from "./parts.js";

function seekFields() {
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
  return h(
    "div.stack",
    { onchange: ({ target }) => target.name === "to" && reveal(target.value) },
    choice("earliest", "Earliest", "Replays every event that its topics still hold."),
    choice("latest", "Latest", "Skips the whole backlog, undelivered."),
    choice("time", "A time", "The first event published at or after it comes next. In your time zone.", time),
    choice("id", "An event", "That event comes next.", id),
  );
}

function seekRequest({ to, time, id }) {
  if (to === "id") return { id: id.trim() };
  return { to: to === "time" ? new Date(time).toISOString() : to };
}

/** `changed` is called after each action. */
export function steering({ name, state }, changed) {
  const act = async (verb, message, body) => {
    await post(`${subscriptionPath(name)}/${verb}`, body);
    changed();
    return message;
  };
  const seek = () =>
    ask({
      title: `Move ${name}?`,
      text: "Moving back delivers events again; moving on skips them.",
      fields: seekFields(),
      verb: "Seek",
      isDestructive: true,
      action: (fields) => act("seek", `Moved ${name}.`, seekRequest(fields)),
    });
  const toggle = ["paused", "expired"].includes(state)
    ? button("Resume", () => attempt(() => act("resume", `Resumed ${name}.`)))
    : button("Pause", () => attempt(() => act("pause", `Paused ${name}. Its backlog builds up until you resume it.`)));
  return [toggle, button("Seek…", seek)];
}
