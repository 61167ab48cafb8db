// The redrives and replays that go on in the background.

import { may } from "./access.js";
import { call, subscriptionPath } from "./api.js";
import { ask } from "./dialogs.js";
import { h } from "./dom.js";
import { count, rate, span } from "./format.js";
import { button } from "./parts.js";

const KINDS = {
  redrive: { doing: "Redriving", rest: "The rest stay dead letters." },
  replay: { doing: "Replaying", rest: "The rest are not sent again." },
};

export const repairText = ({ kind, done, selected }) => `${KINDS[kind].doing} ${count(done)} of ${count(selected)}`;

function askToStop(name, { id, kind }, changed) {
  ask({
    title: `Stop this ${kind}?`,
    text: `What it has already handed over is still delivered. ${KINDS[kind].rest}`,
    verb: "Stop",
    isDestructive: true,
    async action() {
      const { done, selected } = await call("DELETE", `${subscriptionPath(name)}/repairs/${encodeURIComponent(id)}`);
      await changed();
      return `Stopped the ${kind} at ${count(done)} of ${count(selected)}.`;
    },
  });
}

export function repairList({ name, repairs = [] }, changed) {
  const row = (repair) => {
    const { id, kind, done, selected, rate: pace } = repair;
    return h(
      "li.repair",
      { "data-key": id },
      h("strong", repairText(repair)),
      h("progress", { max: selected, value: done, "aria-label": `Progress of the ${kind}` }),
      pace && h("span.faint", `${rate(pace)}, about ${span(Math.ceil((selected - done) / pace))} left`),
      may.read(name) && button("Stop…", () => askToStop(name, repair, changed), "small"),
    );
  };
  return repairs.length > 0 && h("ul.repairs.card", { "aria-label": "Repairs" }, repairs.map(row));
}
