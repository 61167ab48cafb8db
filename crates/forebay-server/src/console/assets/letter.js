// One dead letter, and what can be done with it alone.

import { subscriptionAddress } from "./address.js";
import { lettersPath, post } from "./api.js";
import { actionButton } from "./dialogs.js";
import { h } from "./dom.js";
import { eventDetail, eventRow, traceButton } from "./events.js";
import { counted, moment } from "./format.js";
import { askToMend } from "./mend.js";
import { badge, button } from "./parts.js";
import { askToRepair } from "./selection.js";
import { quoted, readable, shortened } from "./text.js";

const PREVIEW_CHARACTERS = 300;

function actions(name, letter, changed) {
  const ids = [letter.id];
  const redrive = async () => {
    const { redriven } = await post(`${lettersPath(name)}/redrive`, { ids });
    await changed();
    return `Redrove ${counted(redriven, "dead letter")}.`;
  };
  return [
    actionButton("Redrive", redrive),
    button("Mend…", () => askToMend(name, letter, changed)),
    actionButton("Purge…", () => askToRepair("purge", name, { ids }, changed)),
    h("a.button", { href: subscriptionAddress(name, "attempts", { id: letter.id }) }, "Its attempts"),
    traceButton(letter),
  ];
}

/** An event that a seek delivered again can have died more than once. It still gets one row. */
export function letterRows(name, letters, changed) {
  const row = (deaths) => {
    const letter = deaths.at(-1);
    const facts = deaths.flatMap(({ failed_at: time, attempts, error }) => [
      ["Failed", `${moment(time)}, after ${counted(attempts, "attempt")}`],
      ["Error", quoted(error)],
    ]);
    return eventRow({
      key: `${letter.id} ${letter.failed_at} ${deaths.length}`,
      event: letter,
      time: letter.failed_at,
      preview: [
        deaths.length > 1 && [badge(`died ${deaths.length} times`, "warning"), " "],
        readable(shortened(letter.error, PREVIEW_CHARACTERS)),
      ],
      detail: () => [eventDetail(letter, facts), h("div.tools", actions(name, letter, changed))],
    });
  };
  return [...Map.groupBy(letters, (letter) => letter.id).values()].map(row);
}
