// Redriving one dead letter with a corrected body.

import { lettersPath, post } from "./api.js";
import { base64Of, bodySize, bodyText } from "./body.js";
import { ask } from "./dialogs.js";
import { h } from "./dom.js";
import { field } from "./parts.js";
import { checkBody } from "./publish.js";

const EDITED_BYTES_MAX = 65_536;

/** Null for a body that a text field would spoil or choke on. A field turns every carriage return into a line feed. */
function editable(letter) {
  const text = bodySize(letter) <= EDITED_BYTES_MAX ? bodyText(letter) : null;
  return text?.includes("\r") ? null : text;
}

export function askToMend(name, letter, changed) {
  const before = editable(letter);
  const file = h("input", { name: "file", type: "file", required: before === null });
  ask({
    title: `Mend ${letter.id}`,
    text: `Only ${name} gets the new body, under the same id and key. The topic keeps the event as it was.`,
    fields: [
      before !== null && field("Body", h("textarea", { name: "text", rows: 10 }, before)),
      field(before === null ? "The new body, as a file (this one cannot be edited here)" : "Or a file", file),
      field("Content type", h("input", { name: "type", value: letter.content_type })),
    ],
    verb: "Redrive",
    async action({ text, file, type }) {
      if (!file.name) checkBody(text, type);
      const body = file.name ? { base64: base64Of(new Uint8Array(await file.arrayBuffer())) } : { text };
      const request = { ids: [letter.id], content_type: type.trim() || undefined, ...body };
      await post(`${lettersPath(name)}/redrive`, request);
      await changed();
      return `Redrove ${letter.id} with its new body.`;
    },
  });
}
