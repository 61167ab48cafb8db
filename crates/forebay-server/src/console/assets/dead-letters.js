// A subscription's dead letters: read, redrive and purge.

import { call, get, post, subscriptionPath } from "./api.js";
import { ask, attempt } from "./dialogs.js";
import { h, patch } from "./dom.js";
import { eventDetail, eventRow } from "./events.js";
import { count, counted, moment } from "./format.js";
import { button, empty, failure, section } from "./parts.js";

const PAGE_LETTERS = 20;
/** The letters can change while their count does not. */
const RELOAD_MS = 10_000;

/** `changed` is called after each action. */
export function deadLetters(name, changed) {
  const path = `${subscriptionPath(name)}/dead-letters`;
  const [tools, body] = [h("div.tools"), h("div.card")];
  /** The cursor of each page after the first, up to the one shown. */
  const cursors = [];
  let total, loadedFor;
  let turn = 0;
  let loading = false;

  const done = (message) => {
    loadedFor = undefined;
    changed();
    return message;
  };
  const redrive = async (ids) =>
    done(`Redrove ${counted((await post(`${path}/redrive`, { ids })).redriven, "dead letter")}.`);
  const purge = async (ids) => done(`Purged ${counted((await call("DELETE", path, { ids })).purged, "dead letter")}.`);
  const askToPurge = (ids) =>
    ask({
      title: ids ? "Purge this dead letter?" : `Purge every dead letter of ${name}?`,
      text: `This cannot be undone. The ledger will count ${ids ? "it" : `them (${count(total)} now)`} as discarded.`,
      verb: "Purge",
      isDestructive: true,
      action: () => purge(ids),
    });
  const askToRedriveAll = () =>
    ask({
      title: `Redrive every dead letter of ${name}?`,
      text: `They (${count(total)} now) go to this subscription alone, with their attempts afresh.`,
      verb: "Redrive",
      action: () => redrive(),
    });

  function row(letter) {
    const { id, error, attempts, failed_at: time } = letter;
    const detail = () => [
      eventDetail(letter, [
        ["Failed", `${moment(time)}, after ${counted(attempts, "attempt")}`],
        ["Error", error],
      ]),
      h(
        "div.tools",
        button("Redrive", () => attempt(() => redrive([id]))),
        button("Purge…", () => askToPurge([id])),
      ),
    ];
    return eventRow({ key: `${id} ${time}`, event: letter, time, preview: error, detail });
  }

  function pager(next) {
    const turnPage = (move) => () => {
      move();
      load();
    };
    const back =
      cursors.length > 0 &&
      button(
        "Previous",
        turnPage(() => cursors.pop()),
        "previous",
      );
    const forth =
      next &&
      button(
        "Next",
        turnPage(() => cursors.at(-1) === next || cursors.push(next)),
        "next",
      );
    return (back || forth) && h("footer", `Page ${cursors.length + 1}`, back, forth);
  }

  async function load() {
    const mine = ++turn;
    const after = cursors.length > 0 ? `&after=${encodeURIComponent(cursors.at(-1))}` : "";
    try {
      const { events, next } = await get(`${path}?encoding=base64&limit=${PAGE_LETTERS}${after}`);
      if (mine !== turn) return;
      if (events.length === 0 && cursors.pop()) return load();
      patch(body, events.map(row), pager(next));
    } catch (error) {
      if (mine !== turn) return;
      if (error.status !== 403) loadedFor = undefined;
      patch(body, failure(error));
    }
  }

  return {
    element: section("Dead letters", tools, body),
    async show({ ledger }) {
      total = ledger.dead;
      const actions = [
        h("span.faint", `${count(total)} kept`),
        button("Redrive all…", askToRedriveAll),
        button("Purge all…", () => askToPurge()),
      ];
      patch(tools, total > 0 && actions);
      const version = `${total} ${Math.floor(Date.now() / RELOAD_MS)}`;
      if (loading || loadedFor === version) return;
      loadedFor = version;
      if (total === 0)
        return patch(body, empty("No dead letters", "An event that fails its last attempt is kept here."));
      loading = true;
      await load();
      loading = false;
    },
  };
}
