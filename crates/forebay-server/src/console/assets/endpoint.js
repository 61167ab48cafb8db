// What is done about a push subscription's endpoint: a test delivery, a new URL or secret, and a link for its customer.

import { may } from "./access.js";
import { call, post, subscriptionPath } from "./api.js";
import { attemptTable } from "./attempts.js";
import { actionButton, ask, reveal } from "./dialogs.js";
import { h, patch } from "./dom.js";
import { moment } from "./format.js";
import { button, field, section } from "./parts.js";

const durationField = (label, name, value) => field(label, h("input", { name, value, required: true }));

function askForUrl(name, changed) {
  ask({
    title: `Push ${name} to another URL?`,
    text: "What is waiting goes there too.",
    fields: field("URL", h("input", { name: "target", type: "url", required: true })),
    verb: "Change it",
    async action({ target }) {
      await call("PATCH", subscriptionPath(name), { target });
      await changed();
      return "Changed the URL.";
    },
  });
}

function askToRotate(name) {
  ask({
    title: `Give ${name} a new signing secret?`,
    text: "Pushes are signed with the old one too for a while, so that the endpoint can change over. 0s ends it now.",
    fields: durationField("Keep the old one for", "overlap", "24h"),
    verb: "Make a new secret",
    async action({ overlap }) {
      const rotated = await post(`${subscriptionPath(name)}/rotate-secret`, { overlap });
      reveal("The new signing secret", "It is shown only now.", "Secret", rotated.signing_secret);
      return `The old secret signs until ${moment(rotated.overlap_ends_at)}.`;
    },
  });
}

function askForLink(name) {
  ask({
    title: `Make a link for the customer of ${name}?`,
    text: "Whoever has it can see this subscription and its dead letters, send a test, redrive and purge.",
    fields: durationField("Expires in", "expires_in", "1h"),
    verb: "Make the link",
    async action({ expires_in }) {
      const issued = await post("v1/tokens", { consume: [name], expires_in });
      const link = new URL(`.${issued.console_path}`, location.href).href;
      reveal("The customer's link", "It is shown only now, and cannot be taken back.", "Link", link);
      return `The link is good until ${moment(issued.expires_at)}.`;
    },
  });
}

/** `tools(status)` are the buttons, and `element` shows how the last test went. */
export function endpoint(name, changed) {
  const element = h("div", { role: "status", hidden: true });
  const test = async () => {
    const attempt = await post(`${subscriptionPath(name)}/test`);
    patch(element, section("Test delivery", null, h("div.card", attemptTable([attempt]))));
    element.hidden = false;
  };
  const tools = ({ mode, declared }) => {
    const mayChange = may.manage(name) && !declared;
    const ofPush = [
      may.read(name) && actionButton("Send a test", test, "test"),
      mayChange && [
        button("Change the URL…", () => askForUrl(name, changed)),
        button("New secret…", () => askToRotate(name)),
      ],
    ];
    return mode === "push" && [ofPush, may.issue() && button("Customer link…", () => askForLink(name))];
  };
  return { element, tools };
}
