// Asking before an action, and saying how it went.

import { form, h, patch } from "./dom.js";
import { sentence } from "./format.js";
import { button } from "./parts.js";

const TOAST_MS = 6000;
let toastTimer;

function toast(text, tone) {
  const place = document.getElementById("toast");
  patch(place, h("p", { class: tone }, text));
  clearTimeout(toastTimer);
  toastTimer = setTimeout(() => patch(place), tone ? 2 * TOAST_MS : TOAST_MS);
}

function explained(error) {
  return sentence(error.message) + (error.status === 0 ? " The action may or may not have happened." : "");
}

/** Runs `action`, which returns a sentence that says what it did. */
export async function attempt(action) {
  try {
    toast(await action());
  } catch (error) {
    toast(explained(error), "critical");
  }
}

/** Opens a dialog whose button runs `action(fields)`. A refusal keeps it open, with the cause. */
export function ask({ title, text, fields, verb, isDestructive, action }) {
  const refusal = h("p.refusal", { role: "alert" });
  const confirm = h("button", { class: isDestructive ? "danger" : "primary" }, verb);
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
    }
    confirm.ariaDisabled = null;
  };
  const content = [h("h2", title), h("p", text), fields, refusal, h("div.tools", cancel, confirm)];
  const dialog = h("dialog", { "aria-label": title }, form("form.stack", submit, content));
  dialog.addEventListener("close", () => dialog.remove());
  document.body.append(dialog);
  dialog.showModal();
}
