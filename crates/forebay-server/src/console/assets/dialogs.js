// Asking before an action, doing it once, and saying how it went.

import { form, h, patch } from "./dom.js";
import { sentence } from "./format.js";
import { button, field } from "./parts.js";

const TOAST_MS = 6000;
/** Pause becomes Resume under the same finger, so a button rests this long after it has acted. */
const REST_MS = 600;
let toastTimer;

export function toast(text, tone) {
  const place = document.getElementById("toast");
  patch(place, h("p", { class: tone }, text));
  clearTimeout(toastTimer);
  toastTimer = setTimeout(() => patch(place), tone ? 2 * TOAST_MS : TOAST_MS);
}

function explained(error) {
  const isUncertain = error.isOfWrite && [0, 500, 503].includes(error.status);
  return sentence(error.message) + (isUncertain ? " The action may or may not have happened." : "");
}

/** A button that runs `action` once at a time. The action may return a sentence that says what it did. */
export function actionButton(text, action, look) {
  const onclick = async ({ currentTarget: pressed }) => {
    if (pressed.ariaDisabled) return;
    pressed.ariaDisabled = "true";
    try {
      const done = await action();
      if (done) toast(done);
    } catch (error) {
      toast(explained(error), "critical");
    }
    setTimeout(() => (pressed.ariaDisabled = null), REST_MS);
  };
  return button(text, onclick, look);
}

function showOnce(dialog) {
  dialog.addEventListener("close", () => dialog.remove());
  document.body.append(dialog);
  dialog.showModal();
}

/** Opens a dialog whose button runs `action(fields)`. A refusal keeps it open, with the cause. */
export function ask({ title, text, fields, verb, isDestructive, action }) {
  const refusal = h("p.refusal", { role: "alert" });
  // The second click of the double click that opened the dialog must not confirm it.
  const onclick = (event) => event.detail <= 1;
  const confirm = h("button", { class: isDestructive ? "danger" : "primary", onclick }, verb);
  const cancel = button("Cancel", () => dialog.close());
  const submit = async (values) => {
    if (confirm.ariaDisabled) return;
    confirm.ariaDisabled = "true";
    try {
      toast(await action(values));
      dialog.close();
    } catch (error) {
      if (dialog.open) patch(refusal, explained(error));
      else toast(explained(error), "critical");
      confirm.ariaDisabled = null;
    }
  };
  const about = h("p", { id: "dialog-text" }, text);
  const content = [h("h2", title), about, fields, refusal, h("div.tools", cancel, confirm)];
  const names = { "aria-label": title, "aria-describedby": about.id };
  const dialog = h("dialog", names, form("form.stack", submit, content));
  showOnce(dialog);
}

/** Shows a secret, which is gone once the dialog closes. */
export function reveal(title, text, label, secret) {
  const value = h("input", { value: secret, readonly: true, onclick: ({ target }) => target.select() });
  // A page that is neither HTTPS nor local has no clipboard.
  const copy = () =>
    navigator.clipboard.writeText(secret).then(
      () => toast("Copied."),
      () => value.select(),
    );
  const tools = [navigator.clipboard && button("Copy", copy), button("Done", () => dialog.close(), "primary")];
  const content = [h("h2", title), h("p", text), field(label, value), h("div.tools", tools)];
  const dialog = h(
    "dialog",
    { "aria-label": title },
    form("form.stack", () => dialog.close(), content),
  );
  showOnce(dialog);
}
