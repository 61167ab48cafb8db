// Keeps a page up to date, and says so when it cannot.

import { h, patch } from "./dom.js";
import { clock, sentence } from "./format.js";
import { failure } from "./parts.js";

const INTERVAL_MS = 1000;
const INTERVAL_MS_MAX = 10_000;
/** A slow answer, as for a thousand subscriptions, earns a rest this many times as long. */
const REST_FACTOR = 4;

/** `state` is "Live", "Offline", or "" on a page that does not refresh. */
export function showConnection(state, message) {
  document.body.dataset.connection = state;
  patch(document.getElementById("connection"), state);
  patch(document.getElementById("outage"), message && h("p", message));
}

/**
 * Calls `load` again and again while the tab is visible, and hands each result to `show`, which fills `content`.
 * Returns a function that refreshes at once.
 */
export function keepLive({ root, signal }, content, load, show) {
  let timer, shownAt;
  let turn = 0;
  const fail = (error) => {
    const isOutage = error.status === 0 || error.status >= 500;
    if (isOutage && shownAt) {
      return showConnection("Offline", `${sentence(error.message)} This page is from ${clock(shownAt)}. Trying again…`);
    }
    shownAt = undefined;
    showConnection(isOutage ? "Offline" : "");
    patch(root, failure(error));
  };
  const refresh = async () => {
    clearTimeout(timer);
    if (signal.aborted) return;
    const [mine, began] = [++turn, performance.now()];
    const [result] = await Promise.allSettled([load()]);
    if (signal.aborted || mine !== turn) return;
    const rest = Math.min(INTERVAL_MS_MAX, Math.max(INTERVAL_MS, REST_FACTOR * (performance.now() - began)));
    timer = setTimeout(() => document.hidden || refresh(), rest);
    if (result.status === "rejected") return fail(result.reason);
    shownAt = Date.now();
    showConnection("Live");
    if (!content.isConnected) root.replaceChildren(content);
    show(result.value);
  };
  document.addEventListener("visibilitychange", () => document.hidden || refresh(), { signal });
  patch(root, h("p.loading", "Loading…"));
  refresh();
  return refresh;
}
